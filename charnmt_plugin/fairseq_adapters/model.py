"""Adapters from charnmt's models to fairseq's model interfaces."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, TypedDict

import numpy as np
import torch
from fairseq.models import (
    BaseFairseqModel,
    FairseqEncoder,
    FairseqIncrementalDecoder,
    register_model,
    register_model_architecture,
)
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import Tensor

from charnmt_plugin.backends.cuda.support import supports_varlen_layers
from charnmt_plugin.backends.eager import create_eager_state
from charnmt_plugin.backends.interface import DecoderState
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.config import FairseqModelConfig
from charnmt_plugin.models.config import ARCHITECTURES, ModelConfig, extract_model_options, resolve_model_config
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.models.factory import build_model
from charnmt_plugin.models.seq2seq import EncoderOutput, Seq2SeqModel
from charnmt_plugin.tokenization.tokenizer import PAD

MODEL_NAME = "char_transformer"
_UNLIMITED_POSITIONS = 2**31  # Sinusoidal positions have no maximum.


@register_model(MODEL_NAME, dataclass=FairseqModelConfig)
class CharTransformer(BaseFairseqModel):
    full_context_alignment = True  # Makes --print-alignment take its attention from a whole forward pass.
    _returns_alignment = False

    def __init__(self, model: Seq2SeqModel) -> None:
        super().__init__()
        self.network = model  # The attribute name is the prefix of the stored weights.

    @classmethod
    def add_args(cls, parser: argparse._ActionsContainer) -> None:
        for option in fields(ModelConfig):
            parsing_options: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction} if option.type is bool else {"type": option.type}
            )
            parser.add_argument("--" + option.name.replace("_", "-"), help=option.metadata["help"], **parsing_options)
        parser.add_argument("--relu-dropout", dest="activation_dropout", type=float, help=argparse.SUPPRESS)

    @classmethod
    def build_model(cls, cfg: DictConfig, task: FairseqTask) -> "CharTransformer":
        """Build the model for another task, such as `translation`. charnmt's task does not call this method."""
        if cfg.has_own_vocabulary:
            raise InputError("This model needs --user-dir charnmt_plugin --task bpe_truncation. Add them.")
        if getattr(task.cfg, "left_pad_target", False):
            raise InputError(f"--left-pad-target is not supported by {get_architecture(cfg)}. Remove it.")
        source, target = task.source_dictionary, task.target_dictionary
        config = resolve_fairseq_model_config(cfg, can_tie=source == target, parent=None)
        return cls(build_model(config, len(source), len(target)))

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        host_tokens: Sequence[np.ndarray] | None = None,
        **_: object,
    ) -> tuple[Tensor, dict[str, list[Tensor] | None]]:
        """`host_tokens` has the collater's copies of `src_tokens` and `prev_output_tokens`, which training packs."""
        if self.training and host_tokens:
            src_tokens, prev_output_tokens = map(torch.from_numpy, host_tokens)
        if self.training and torch.is_grad_enabled() and supports_varlen_layers(self.network):
            return self._graphed_forward(src_tokens, prev_output_tokens), {"attn": None}
        if not self._returns_alignment:
            return self.network(src_tokens, prev_output_tokens), {"attn": None}
        layer_attentions: list[Tensor] = []
        logits = self.network.decoder(prev_output_tokens, self.network.encode(src_tokens), layer_attentions)
        return logits, {"attn": [self._unpool_attention(layer_attentions[-1], src_tokens, logits.shape[1])]}

    @cached_property
    def _graphed_forward(self) -> Callable[[Tensor, Tensor], Tensor]:
        from charnmt_plugin.training.cuda_graphs import GraphedForward  # It imports Triton.

        return GraphedForward(self.network)

    # fairseq calls these two at every update, and each would visit every module.
    def train(self, mode: bool = True) -> "CharTransformer":
        return self if self.training == self.network.training == mode else super().train(mode)

    def set_num_updates(self, num_updates: int) -> None:
        pass

    def _unpool_attention(self, attention: Tensor, source: Tensor, target_length: int) -> Tensor:
        """Map attention [batch_size, target_length, encoder_length] to [batch_size, target_length, source_length].

        The weight of a pooling window is divided equally among its tokens.
        """
        config, non_padding_mask = self.network.config, source != PAD
        window_indices = (non_padding_mask.cumsum(1) - 1).clamp(min=0) // (config.pool_stride if config.filters else 1)
        if config.pool_words:
            is_word_end = self.network.encoder.front.hasher.is_word_end[source] & non_padding_mask
            window_indices = (is_word_end.cumsum(1) - is_word_end.long()) * non_padding_mask
        window_sizes = (
            torch.zeros_like(source).scatter_add_(1, window_indices, non_padding_mask.long()).gather(1, window_indices)
        )
        attention = torch.nn.functional.pad(attention, (0, 0, 0, target_length - attention.shape[1]))
        return (
            attention.gather(2, window_indices[:, None].expand(-1, target_length, -1))
            * (non_padding_mask / window_sizes)[:, None]
        )

    def get_normalized_probs(self, net_output: tuple[Tensor, object], log_probs: bool, sample: object = None) -> Tensor:
        return (torch.log_softmax if log_probs else torch.softmax)(net_output[0], -1, dtype=torch.float32)

    def prepare_for_inference_(self, cfg: DictConfig) -> None:
        if cfg.generation.retain_dropout_modules:
            raise InputError("--retain-dropout-modules is not supported. --retain-dropout keeps all dropout.")
        self._returns_alignment = bool(cfg.generation.print_alignment)
        for module in self.modules():
            if isinstance(module, Dropout):
                module.is_retained = cfg.generation.retain_dropout
        super().prepare_for_inference_(cfg)

    def max_positions(self) -> tuple[int, int]:
        return _UNLIMITED_POSITIONS, _UNLIMITED_POSITIONS

    def max_decoder_positions(self) -> int:
        return _UNLIMITED_POSITIONS

    # Created on demand, so that the model's parameters are registered and saved once.
    @property
    def encoder(self) -> "_Encoder":
        return _Encoder(self.network)

    @property
    def decoder(self) -> "_Decoder":
        return _Decoder(self.network)


def get_architecture(cfg: DictConfig) -> str:
    return cfg._name if cfg._name in ARCHITECTURES else "char_transformer_base"


def resolve_fairseq_model_config(
    cfg: DictConfig, *, can_tie: bool, parent: ModelConfig | None, target_merges: int = 0
) -> ModelConfig:
    """Resolve the model config, and write it into `cfg`, so that the saved checkpoint depends on no preset."""
    config = resolve_model_config(
        get_architecture(cfg), extract_model_options(cfg), can_tie=can_tie, parent=parent, target_merges=target_merges
    )
    for name, value in vars(config).items():
        cfg[name] = value
    return config


for _name in ARCHITECTURES:
    register_model_architecture(MODEL_NAME, _name)(lambda _: None)


@dataclass
class ReorderedEncoderOutput:
    """The encoder output and an index into it, so that fairseq's generator can reorder it without a copy."""

    encoder_output: EncoderOutput
    batch_indices: np.ndarray  # [num_hypotheses]: the source of each hypothesis.


class _Encoder(FairseqEncoder):
    def __init__(self, model: Seq2SeqModel) -> None:
        super().__init__(None)
        self._encode = model.encode

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None, **_: object) -> ReorderedEncoderOutput:
        return ReorderedEncoderOutput(self._encode(src_tokens), np.arange(len(src_tokens)))

    def reorder_encoder_out(self, encoder_out: ReorderedEncoderOutput, new_order: Tensor) -> ReorderedEncoderOutput:
        return replace(encoder_out, batch_indices=encoder_out.batch_indices[new_order.cpu().numpy()])


class _IncrementalState(TypedDict, total=False):
    decoder_state: DecoderState
    parent_indices: np.ndarray


class _Decoder(FairseqIncrementalDecoder):
    def __init__(self, model: Seq2SeqModel) -> None:
        super().__init__(None)
        self._create_state = partial(create_eager_state, model)

    def forward(
        self, tokens: Tensor, encoder_out: ReorderedEncoderOutput, incremental_state: _IncrementalState
    ) -> tuple[Tensor, None]:
        if "decoder_state" not in incremental_state:
            beam_size = int(np.bincount(encoder_out.batch_indices).max())
            incremental_state["decoder_state"] = self._create_state(encoder_out.encoder_output, beam_size)
            incremental_state["parent_indices"] = encoder_out.batch_indices
        parent_indices = incremental_state.pop("parent_indices", np.arange(len(tokens)))
        logits = incremental_state["decoder_state"].decode_step(tokens[:, -1].cpu().numpy(), parent_indices)
        return logits[:, None].float(), None

    def reorder_incremental_state(self, incremental_state: _IncrementalState, new_order: Tensor) -> None:
        incremental_state["parent_indices"] = new_order.cpu().numpy()

    reorder_incremental_state_scripting = reorder_incremental_state
