"""Lee, Cho and Hofmann's CharRNN: a convolutional front-end, a bidirectional GRU encoder and an attentional decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.conv_pool_highway import ConvPoolHighway
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.models.embeddings import Embedding
from charnmt_plugin.models.layers import Linear, ModuleList, build_attention_bias
from charnmt_plugin.models.linear import linear
from charnmt_plugin.models.packing import PackedLayout
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import EncoderOutput, Seq2SeqModel


class Gru(nn.Module):
    """torch's GRU equations on charnmt's linear layers, so that mixed precision and Muon apply."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.from_input = Linear(input_size, 3 * hidden_size, gain=2**0.5)
        self.from_state = Linear(hidden_size, 3 * hidden_size, gain=2**0.5)

    def forward(self, projected_input: Tensor, state: Tensor) -> Tensor:
        """Return the next state. `projected_input` is the output of `from_input`."""
        sizes = [2 * self.hidden_size, self.hidden_size]
        input_gates, input_candidate = projected_input.split(sizes, 1)
        state_gates, state_candidate = self.from_state(state).split(sizes, 1)
        reset_gate, update_gate = (input_gates + state_gates).sigmoid().chunk(2, dim=1)
        return torch.lerp(torch.addcmul(input_candidate, reset_gate, state_candidate).tanh(), state, update_gate)

    def scan_sequences(self, inputs: Tensor, layout: PackedLayout, *, reverse: bool = False) -> Tensor:
        """Map packed [rows, input_size] inputs to packed [rows, hidden_size] states."""
        projected = layout.split_heads(self.from_input(inputs), 1)[0].unbind(1)
        state = inputs.new_zeros(len(layout.lengths), self.hidden_size)
        states = [state] * len(projected)
        for position in range(int(layout.host_lengths.max()))[:: -1 if reverse else 1]:
            # Padding keeps the state at zero, so a reverse scan starts at each sentence's last token.
            states[position] = state = self(projected[position], state) * layout.mask[:, position, None]
        return layout.merge_heads(torch.stack(states, dim=1)[None])


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.front = ConvPoolHighway(config, vocab_size)
        self.dropout = Dropout(config.dropout)
        hidden_size = config.encoder_hidden_size
        input_sizes = [sum(config.filters), *[2 * hidden_size] * (config.encoder_layers - 1)]
        self.forwards = ModuleList(Gru(input_size, hidden_size) for input_size in input_sizes)
        self.backwards = ModuleList(Gru(input_size, hidden_size) for input_size in input_sizes)

    def forward(self, source: Tensor, dtype: torch.dtype) -> EncoderOutput:
        token_ids, char_layout = PackedLayout.from_padded(source, self.front.embed_tokens.weight.device)
        hidden_states, layout = self.front.compute_pooled_features(token_ids, char_layout, dtype)
        for forward_gru, backward_gru in zip(self.forwards, self.backwards, strict=True):
            inputs = self.dropout(hidden_states)
            forward_states = forward_gru.scan_sequences(inputs, layout)
            backward_states = backward_gru.scan_sequences(inputs, layout, reverse=True)
            hidden_states = torch.cat([forward_states, backward_states], dim=1)
        return EncoderOutput(self.dropout(hidden_states), layout, build_attention_bias(layout.mask[:, None], dtype))


class AttentionMemory(NamedTuple):
    keys: Tensor  # [rows, source_length, embed_dim]
    values: Tensor  # [rows, source_length, context_size]
    attention_bias: Tensor  # [rows, source_length]


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        embed_dim, hidden_size = config.decoder_embed_dim, config.decoder_hidden_size
        context_size = 2 * config.encoder_hidden_size
        self.embed_tokens = Embedding(vocab_size, embed_dim)
        self.dropout = Dropout(config.dropout)
        self.first_states = Linear(context_size, config.decoder_layers * hidden_size)
        self.keys, self.query = Linear(context_size, embed_dim), Linear(embed_dim + hidden_size, embed_dim)
        self.energy = nn.Parameter(torch.randn(embed_dim) * embed_dim**-0.5)
        input_sizes = [embed_dim + context_size, *[hidden_size] * (config.decoder_layers - 1)]
        self.layers = ModuleList(Gru(input_size, hidden_size) for input_size in input_sizes)
        self.readout = Linear(embed_dim + context_size + hidden_size, embed_dim)
        is_tied = config.share_decoder_input_output_embed
        self.output_projection = self.embed_tokens if is_tied else Embedding(vocab_size, embed_dim)

    def forward(
        self, prev_output_tokens: Tensor, encoder_output: EncoderOutput, alignments: list[Tensor] | None = None
    ) -> Tensor:
        """Return [batch_size, length, vocab_size] logits, and append the attention weights to `alignments`."""
        memory, states = self.initialize_states(encoder_output)
        features, attention_weights = [], []
        token_ids = prev_output_tokens.to(memory.keys.device, non_blocking=prev_output_tokens.is_cpu)
        for embeddings in self.embed_inputs(token_ids, encoder_output.hidden_states.dtype).unbind(1):
            states, step_features, step_weights = self.compute_step(embeddings, states, memory)
            features.append(step_features)
            attention_weights.append(step_weights)
        if alignments is not None:
            alignments.append(torch.stack(attention_weights, dim=1).float())
        return self.compute_logits(torch.stack(features, dim=1))

    def initialize_states(self, encoder_output: EncoderOutput) -> tuple[AttentionMemory, list[Tensor]]:
        """Return the attention's keys and values, and each layer's initial state."""
        hidden_states, layout, attention_bias = encoder_output
        max_length = int(layout.host_lengths.max())
        keys = layout.split_heads(self.keys(hidden_states), 1)[0, :, :max_length]
        values = layout.split_heads(hidden_states, 1)[0, :, :max_length]
        mean = values.sum(1) / layout.lengths[:, None]
        states = self.first_states(mean).tanh().chunk(len(self.layers), dim=1)
        return AttentionMemory(keys.contiguous(), values.contiguous(), attention_bias[:, 0, :max_length]), list(states)

    def embed_inputs(self, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self.dropout((self.embed_tokens(token_ids) * self.embed_tokens.scale).to(dtype))

    def compute_step(
        self, embeddings: Tensor, states: list[Tensor], memory: AttentionMemory
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the next states, the readout layer's input, and the [rows, source_length] attention weights."""
        query = self.query(torch.cat([embeddings, states[-1]], dim=1))
        energies = ((memory.keys + query[:, None]).tanh() * self.energy.to(query.dtype)).sum(2)
        weights = (energies + memory.attention_bias).softmax(1)
        inputs = torch.cat([embeddings, (weights[..., None] * memory.values).sum(1)], dim=1)
        next_states: list[Tensor] = []
        for gru, state in zip(self.layers, states, strict=True):
            next_states.append(gru(gru.from_input(next_states[-1] if next_states else inputs), state))
        return next_states, torch.cat([inputs, next_states[-1]], dim=1), weights

    def compute_logits(self, features: Tensor) -> Tensor:
        return linear(self.readout(self.dropout(features)).tanh(), self.output_projection.weight)


class CharRnn(Seq2SeqModel):
    def __init__(
        self, config: ModelConfig, source_vocab_size: int, target_vocab_size: int, precision: Precision = "auto"
    ) -> None:
        super().__init__(config, precision)
        self.encoder = Encoder(config, source_vocab_size)
        self.decoder = Decoder(config, target_vocab_size)
