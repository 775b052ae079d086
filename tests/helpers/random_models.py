"""Small randomly initialized models of every architecture, and inputs for them."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from charnmt_plugin.backends.cpu_int8.backend import Int8Backend
from charnmt_plugin.decoding.batch_decoder import load_kernels
from charnmt_plugin.models.config import resolve_model_config
from charnmt_plugin.models.factory import build_model
from charnmt_plugin.tokenization.tokenizer import EOS, PAD
from charnmt_plugin.tokenization.vocabulary import TokenHashTable

VOCAB_SIZE = 50
TRANSFORMER_SIZES = {
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_embed_dim": 32,
    "encoder_ffn_embed_dim": 72,
    "dropout": 0.0,
}
UPSTREAM_COMPATIBLE_MODELS = {
    "post-norm": ("char_transformer_base", {}),
    "pre-norm": ("char_transformer_small", {}),
    "untied": ("char_transformer_small", {"share_decoder_input_output_embed": False, "activation_fn": "gelu"}),
    "learned": ("char_transformer_small", {"encoder_learned_pos": True, "decoder_learned_pos": True}),
    "uneven": ("char_transformer_base", {"decoder_embed_dim": 160, "decoder_attention_heads": 2}),
}
FRONT_END_OPTIONS = {"conv_filters": "8,8,12,12,6", "char_embed_dim": 8}
WORD_OPTIONS = {"pool_words": True, "decoder_ngrams": True, "word_positions": True, "ngram_rows": 301}
HASH_TABLE = TokenHashTable(np.arange(VOCAB_SIZE) + 99, np.arange(VOCAB_SIZE) < 12)
TRANSFORMER_MODELS = {
    **UPSTREAM_COMPATIBLE_MODELS,
    "conv": ("conv_pool_highway_small", FRONT_END_OPTIONS),
    "words": ("char_transformer_small", WORD_OPTIONS),
}
RNN_SIZES = {"encoder_layers": 2, "encoder_hidden_size": 12, "decoder_hidden_size": 20, "decoder_embed_dim": 16}
ALL_MODELS = {**TRANSFORMER_MODELS, "rnn": ("char_rnn_small", FRONT_END_OPTIONS)}


def build_random_model(model_name, device="cpu", precision="fp32", **overrides):
    arch, flags = ALL_MODELS[model_name]
    torch.manual_seed(0)
    config = resolve_model_config(
        arch, (RNN_SIZES if model_name == "rnn" else TRANSFORMER_SIZES) | flags | overrides, can_tie=True
    )
    model = build_model(config, VOCAB_SIZE, VOCAB_SIZE, precision, (HASH_TABLE, HASH_TABLE))
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():  # Constant initial values would hide bugs.
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(device).eval()


def make_random_batch(lengths, *, left_pad=False, seed=0):
    rng = np.random.default_rng(seed)
    sequences = [torch.tensor([*rng.integers(4, VOCAB_SIZE, length - 1), EOS]) for length in lengths]
    return pad_sequence(sequences, batch_first=True, padding_value=PAD, padding_side="left" if left_pad else "right")


def start_random_decoding(backend, lengths):
    """Return a random padded batch, and the `run_random_beam_steps` generator of its decoder state."""
    source = make_random_batch(lengths)
    state = backend.encode_batch([row[row != PAD].numpy() for row in source], beam_size=3)
    return source, run_random_beam_steps(state, seed=lengths[0])


@torch.no_grad()
def compute_max_int8_error(model_name):
    """Return the largest relative error of the int8 backend's logits, over all steps."""
    load_kernels()
    model = build_random_model(model_name)
    source, steps = start_random_decoding(Int8Backend(model), [9, 140, 2])
    errors = []
    for batch_indices, prefixes, logits in steps:
        expected = model(source[batch_indices], prefixes)[:, -1]
        errors.append((logits[:, :VOCAB_SIZE] - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def run_random_beam_steps(decoder_state, seed):
    """Extend random hypotheses of 3 sentences for 70 steps. Yield each step's batch indices, prefixes and logits."""
    rng = np.random.default_rng(seed)
    batch_indices, prefixes = np.arange(3), np.zeros((3, 0), int)
    for position in range(70):
        active_indices = [0, 1, 2] if position < 20 else [1]
        choices = [
            rng.choice(np.flatnonzero(batch_indices == batch_index), rng.integers(1, 4))
            for batch_index in active_indices
        ]
        parent_indices = np.concatenate(choices)
        token_ids = rng.integers(4, VOCAB_SIZE, len(parent_indices))
        batch_indices, prefixes = batch_indices[parent_indices], np.column_stack([prefixes[parent_indices], token_ids])
        logits = torch.as_tensor(decoder_state.decode_step(token_ids, parent_indices))
        yield batch_indices, torch.from_numpy(prefixes), logits.clone()
