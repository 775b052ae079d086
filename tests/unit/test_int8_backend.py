"""The int8 backend's GEMM and its compiled search loop. test_models.py compares its logits with torch's."""

import os
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from dataclasses import astuple

import numpy as np
import pytest
import torch
from helpers.int8_gemm import compute_gemm_error, make_gemm_operands, multiply_in_int8
from helpers.random_models import TRANSFORMER_MODELS, VOCAB_SIZE, build_random_model, make_random_batch
from hypothesis import given, settings
from hypothesis import strategies as st

from charnmt_plugin.backends.cpu_int8.backend import Int8Backend
from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2
from charnmt_plugin.backends.threads import map_in_threads
from charnmt_plugin.decoding.batch_decoder import load_kernels
from charnmt_plugin.decoding.step_search import search_step_by_step
from charnmt_plugin.search.options import SearchOptions, SearchSettings
from charnmt_plugin.tokenization.tokenizer import EOS, PAD

pytestmark = pytest.mark.skipif(not HAS_AVX2, reason="the kernels need AVX2")
FEATURE_COUNTS = st.sampled_from([64, 128, 320])


@pytest.fixture(scope="module", autouse=True)
def kernels():
    load_kernels()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(["normal", "aligned"]), st.integers(1, 200), FEATURE_COUNTS, FEATURE_COUNTS, st.integers(0, 999))
def test_gemm_is_close_to_numpy_and_each_row_is_independent(kind, row_count, in_features, out_features, seed):
    inputs, weight = make_gemm_operands(kind, row_count, in_features, out_features, seed)
    assert compute_gemm_error(inputs, weight) < 0.04
    assert np.array_equal(multiply_in_int8(inputs, weight)[-1:], multiply_in_int8(inputs[-1:], weight))


def test_gemm_with_emulated_vnni_is_close_to_numpy(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-m", "helpers.emulated_vnni"], env=environment, text=True)
    assert [float(error) < 0.013 for error in output.split()] == [True, True]  # AVX2's 7-bit weights exceed this.


def make_sources(lengths):
    return [row[row != PAD].numpy() for row in make_random_batch(lengths)]


def make_settings(**options):
    options = SearchOptions(**options)
    return SearchSettings(options, options.get_margin(0), np.zeros(VOCAB_SIZE, np.float32), np.ones(VOCAB_SIZE, int))


def convert_to_lists(results):
    return [[[np.asarray(field).tolist() for field in astuple(hypothesis)] for hypothesis in line] for line in results]


@pytest.mark.parametrize("model_name", TRANSFORMER_MODELS)
@pytest.mark.parametrize(
    ("options", "batch_size", "thread_count"),
    [({}, 3, 1), ({"beam": 1, "min_len": 9}, 1, 1), ({"beam": 3, "nbest": 3, "temperature": 3}, 4, 3)],
)
def test_compiled_search_equals_the_step_by_step_search(model_name, options, batch_size, thread_count):
    """The inputs are long enough that the KV cache grows, its slots are reused, and the loop resumes."""
    rng, search_settings = np.random.default_rng(0), make_settings(**options)
    sources, max_lengths = make_sources([1100, *rng.integers(2, 60, 19)]), np.append(300, rng.integers(9, 90, 19))
    model = build_random_model(model_name)
    actual = Int8Backend(model).search(sources, max_lengths, search_settings, batch_size, thread_count)
    expected = search_step_by_step([Int8Backend(model)], sources, max_lengths, list(range(20)), search_settings)
    assert convert_to_lists(actual) == convert_to_lists(expected)


@torch.no_grad()
def test_attention_to_a_long_source_is_close_to_torch():
    model, sources = build_random_model("pre-norm"), make_sources([2000])
    logits = Int8Backend(model).encode_batch(sources, 1).decode_step(np.array([EOS]), np.array([0]))
    expected = model(torch.from_numpy(sources[0])[None], torch.tensor([[EOS]]))[0].numpy()
    assert np.linalg.norm(logits[:, :VOCAB_SIZE] - expected) < 0.04 * np.linalg.norm(expected)


def test_failure_in_one_thread_cancels_the_search_of_another():
    backend, errors = Int8Backend(build_random_model("pre-norm")), []
    has_started = threading.Event()

    def run_task(is_failing):
        if is_failing:
            has_started.wait()
            raise KeyboardInterrupt
        has_started.set()
        try:
            backend.search(make_sources([5]), np.array([50_000]), make_settings(min_len=50_000), 1, 1)
        except CancelledError as error:
            errors.append(error)

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(run_task, [True, False], 2)
    assert len(errors) == 1
