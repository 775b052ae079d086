"""The models against reference implementations, and the eager and int8 backends against the models."""

import os
import subprocess
import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from fairseq import models
from fairseq.data import Dictionary
from helpers.random_models import (
    ALL_MODELS,
    TRANSFORMER_MODELS,
    UPSTREAM_COMPATIBLE_MODELS,
    VOCAB_SIZE,
    build_random_model,
    compute_max_int8_error,
    make_random_batch,
    start_random_decoding,
)
from helpers.toy_task import DEVICES, IS_THOROUGH
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from charnmt_plugin.backends.cpu_int8.llvm_emitter import has_cpu_feature
from charnmt_plugin.backends.eager import EagerBackend
from charnmt_plugin.backends.selection import select_backend
from charnmt_plugin.models.config import resolve_model_config
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.models.factory import build_model
from charnmt_plugin.models.packing import PackedLayout
from charnmt_plugin.tokenization.tokenizer import PAD

MAX_INT8_ERROR = 0.03


def build_upstream_copy(model):
    dictionary = Dictionary()
    for token_id in range(4, VOCAB_SIZE):
        dictionary.add_symbol(str(token_id))
    task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    upstream_model = models.build_model(Namespace(arch="transformer", **model.config.upstream_options), task)
    upstream_model.load_state_dict(upstream_model.state_dict() | model.state_dict())
    return upstream_model.to(model.device).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_name", UPSTREAM_COMPATIBLE_MODELS)
def test_logits_and_gradients_match_upstream_transformer(model_name, device):
    model = build_random_model(model_name, device)
    upstream_model = build_upstream_copy(model)
    source = make_random_batch([290, 4, 1], left_pad=True).to(device)
    prev_output_tokens = make_random_batch([3, 270, 6], seed=1).to(device)
    non_padding_mask = prev_output_tokens != PAD
    logits = model(source, prev_output_tokens)[non_padding_mask]
    expected = upstream_model(source, (source != PAD).sum(1), prev_output_tokens)[0][non_padding_mask]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    for output in (logits, expected):
        functional.cross_entropy(output, prev_output_tokens[non_padding_mask]).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, upstream_model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_name", ["post-norm", "conv", "words", "rnn"])
@given(lengths=st.lists(st.integers(1, 23), min_size=2, max_size=4), left_pad=st.booleans())
def test_logits_do_not_depend_on_batch_or_padding_side(model_name, device, lengths, left_pad):
    model = build_random_model(model_name, device)
    source = make_random_batch(lengths, left_pad=left_pad).to(device)
    prev_output_tokens = make_random_batch(lengths[::-1], seed=1).to(device)
    expected = model(source[-1:, source[-1] != PAD], prev_output_tokens[-1:, : lengths[0]])
    torch.testing.assert_close(model(source, prev_output_tokens)[-1:, : lengths[0]], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 5, 13])
def test_front_end_matches_reference_convolution_pooling_and_highway(length):
    front_end, token_ids = build_random_model("conv").encoder.front, make_random_batch([length])
    embeddings = (front_end.embed_tokens(token_ids) * 8**0.5).transpose(1, 2)
    features = []
    for kernel_size, linear in enumerate(front_end.convolutions, 1):
        kernel = linear.weight.unflatten(1, (kernel_size, -1)).transpose(1, 2)
        padded = functional.pad(embeddings, (kernel_size // 2, (kernel_size - 1) // 2))
        features.append(functional.conv1d(padded, kernel, linear.bias))
    hidden_states = functional.max_pool1d(torch.cat(features, 1).relu(), 5, ceil_mode=True)[0].T
    for highway in front_end.highways:
        transformed, gate = highway.transform_and_gate(hidden_states).chunk(2, 1)
        hidden_states = gate.sigmoid() * transformed.relu() + (1 - gate.sigmoid()) * hidden_states
    expected = front_end.projection(hidden_states)
    actual, pooled_layout = front_end(*PackedLayout.from_padded(token_ids), torch.float32)
    assert pooled_layout.lengths.tolist() == [-(-length // 5)]
    torch.testing.assert_close(actual[: len(expected)], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_name", ["pre-norm", "conv", "words", "rnn"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_are_close_to_fp32(model_name, dtype, device):
    source, prev_output_tokens = make_random_batch([9, 4]).to(device), make_random_batch([7, 7]).to(device)
    if dtype == torch.bfloat16:
        half_model = build_random_model(model_name, device, "bf16")
    else:
        half_model = build_random_model(model_name, device, "auto").half()  # As fairseq's --fp16 does.
    logits = half_model(source, prev_output_tokens)
    assert logits.dtype == dtype
    torch.testing.assert_close(
        logits.float(), build_random_model(model_name, device)(source, prev_output_tokens), atol=0.15, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_name", ALL_MODELS)
@torch.no_grad()
def test_eager_steps_match_forward_pass(model_name, device):
    model = build_random_model(model_name, device)
    source, steps = start_random_decoding(EagerBackend(model), [9, 14, 2])
    for batch_indices, prefixes, logits in steps:
        expected = model(source[batch_indices].to(device), prefixes.to(device))[:, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_name", ["post-norm", "conv", "words", "rnn"])
@torch.no_grad()
def test_fp16_steps_on_the_cpu_are_close_to_fp32(model_name):
    model = build_random_model(model_name, precision="fp16")
    assert select_backend([model.config], "cpu", "fp16") is EagerBackend
    _, steps = start_random_decoding(EagerBackend(model), [9, 14, 2])
    _, reference_steps = start_random_decoding(EagerBackend(build_random_model(model_name)), [9, 14, 2])
    for (*_, logits), (*_, expected) in zip(steps, reference_steps, strict=True):
        assert logits.dtype == torch.float16
        torch.testing.assert_close(logits.float(), expected, atol=0.03, rtol=0)
    assert model.weight_dtype == torch.float32


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="the kernels need AVX2")
@pytest.mark.parametrize("model_name", TRANSFORMER_MODELS)
def test_int8_steps_are_close_to_forward_pass(model_name):
    assert compute_max_int8_error(model_name) < MAX_INT8_ERROR


@pytest.mark.skipif(
    not has_cpu_feature("avx2" if IS_THOROUGH else "avx512vnni"), reason="without VNNI, the other tests use AVX2"
)
def test_int8_steps_with_forced_avx2_are_close_to_forward_pass():
    program = (
        "from charnmt_plugin.backends.cpu_int8.integer_simd import HAS_VNNI;"
        "from helpers.random_models import compute_max_int8_error;"
        "print(HAS_VNNI, *map(compute_max_int8_error, ['conv', 'words', 'uneven']))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    has_vnni, *errors = output.split()
    assert has_vnni == "False"
    assert [float(error) < MAX_INT8_ERROR for error in errors] == [True] * 3


def test_rnn_encoder_matches_torch_bidirectional_gru():
    encoder, source = build_random_model("rnn").encoder, make_random_batch([23])
    gru = torch.nn.GRU(46, 12, num_layers=2, bidirectional=True)
    for suffix, layers in (("", encoder.forwards), ("_reverse", encoder.backwards)):
        for layer_index, layer in enumerate(layers):
            for name, linear in (("ih", layer.from_input), ("hh", layer.from_state)):
                for tensor_name in ("weight", "bias"):
                    getattr(gru, f"{tensor_name}_{name}_l{layer_index}{suffix}").data.copy_(
                        getattr(linear, tensor_name)
                    )
    expected, _ = gru(encoder.front.compute_pooled_features(*PackedLayout.from_padded(source), torch.float32)[0][:5])
    torch.testing.assert_close(encoder(source, torch.float32).hidden_states[:5], expected)


def test_dropout_zeroes_the_expected_fraction_and_rescales():
    torch.manual_seed(0)
    outputs = Dropout(0.3)(torch.ones(1001, 333))
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7])
    for offset in range(4):  # Each offset uses a different 16 bits of a random int64.
        assert (outputs.flatten()[offset::4] == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("arch", "expected_millions"), [("char_transformer_base", 44.1), ("char_transformer_base_wide", 44.1 + 7.4)]
)
def test_base_parameter_counts_match_the_paper(arch, expected_millions):
    with torch.device("meta"):
        model = build_model(resolve_model_config(arch, {}, can_tie=True), 4, 4)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(
        expected_millions, abs=0.06
    )
