"""Upstream fairseq's sinusoidal position embeddings. This module does not import torch."""

import math

import numpy as np

from charnmt_plugin.tokenization.tokenizer import PAD

FIRST_POSITION = PAD + 1  # fairseq's index of position 0.


def compute_sinusoids(position_count: int, embed_dim: int) -> np.ndarray:
    """Return the [position_count, embed_dim] float32 embeddings."""
    half_dim = embed_dim // 2
    frequencies = np.exp(np.arange(half_dim, dtype=np.float32) * -(math.log(10_000) / (half_dim - 1)))
    angles = np.arange(FIRST_POSITION, FIRST_POSITION + position_count, dtype=np.float32)[:, None] * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
