"""Operands for the int8 GEMM, and its error against NumPy."""

import numpy as np

from charnmt_plugin.backends.cpu_int8.gemm import STORE, compute_gemm, quantize_matrix


def make_gemm_operands(kind, row_count, in_features, out_features, seed):
    """With `aligned`, each input is a multiple of each weight row, which maximizes the partial sums."""
    rng = np.random.default_rng(seed)
    row_scales = 10.0 ** rng.uniform(-4, 4, (row_count, 1))
    if kind == "aligned":
        direction = rng.choice([-1, 1], in_features) * (rng.random(in_features) < rng.uniform(0.2, 1.5))
        inputs, weight = row_scales * direction, rng.normal(size=(out_features, 1)) * direction
    else:
        inputs = row_scales * rng.normal(size=(row_count, in_features))
        weight = rng.normal(size=(out_features, in_features))
    return inputs.astype(np.float32), weight.astype(np.float32)


def multiply_in_int8(inputs, weight):
    output = np.empty((len(inputs), len(weight)), np.float32)
    compute_gemm(*quantize_matrix(weight, np.zeros(len(weight), np.float32)), inputs, output, STORE)
    return output


def compute_gemm_error(inputs, weight):
    """Return the largest relative error of any row."""
    expected = inputs.astype(np.float64) @ weight.T
    errors = np.linalg.norm(multiply_in_int8(inputs, weight) - expected, axis=1)
    return (errors / np.linalg.norm(expected, axis=1)).max()
