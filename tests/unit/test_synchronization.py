"""How often the host waits for the GPU. Without one, the device is simulated."""

import numpy as np
import pytest
import torch
from helpers.random_models import VOCAB_SIZE, build_random_model, make_random_batch
from helpers.simulated_cuda import enable_fp32_varlen_attention, simulate_cuda
from helpers.synchronization import record_synchronizations
from helpers.toy_task import KERNEL_DEVICE

from charnmt_plugin.backends.cuda import backend
from charnmt_plugin.backends.cuda.support import supports_varlen_layers
from charnmt_plugin.decoding import step_search
from charnmt_plugin.decoding.batch_decoder import load_kernels
from charnmt_plugin.fairseq_adapters.model import CharTransformer
from charnmt_plugin.models.packing import copy_to_device
from charnmt_plugin.search.options import SearchOptions, SearchSettings

HAS_GPU = KERNEL_DEVICE == "cuda"
ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


@pytest.fixture(autouse=True)
def configure_device(monkeypatch):
    if not HAS_GPU:
        simulate_cuda(monkeypatch.setattr)


OPERATIONS = {
    "int": (lambda tensor: int(tensor.max()), 1),
    "cpu": (lambda tensor: tensor.cpu().tolist(), 1),
    "nonzero": (lambda tensor: tensor.nonzero(), 1),
    "boolean_index": (lambda tensor: tensor[tensor > 0], 1),
    "host_index": (lambda tensor: tensor[np.array([1, 0])], 1),
    "blocking_copy": (lambda tensor: torch.from_numpy(np.ones(2)).to(tensor.device), 1),
    "non_blocking_copy": (lambda tensor: tensor + copy_to_device(np.ones(2), tensor.device), 0),
    "host_only": (lambda tensor: int(torch.from_numpy(np.ones(2)).nonzero().max()), 0),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_detector_counts_known_synchronizations(name):
    (operation, expected_count), tensor = OPERATIONS[name], torch.ones(2, device=KERNEL_DEVICE)
    with record_synchronizations() as synchronizations:
        operation(tensor)
    assert len(synchronizations) == expected_count, synchronizations


@pytest.mark.parametrize(
    ("model_name", "is_graphed"),
    [("words", True), ("conv", True), ("words", False), ("rnn", False)],
)
def test_training_pass_does_not_synchronize(model_name, is_graphed, monkeypatch):
    if is_graphed and not HAS_GPU:
        enable_fp32_varlen_attention(monkeypatch.setattr)
    precision = "bf16" if is_graphed and HAS_GPU else "fp32"
    model = CharTransformer(build_random_model(model_name, KERNEL_DEVICE, precision, **ONE_LAYER)).train()
    assert supports_varlen_layers(model.network) == is_graphed
    tokens = make_random_batch([40, 9], left_pad=True), make_random_batch([7, 30])
    source, target = (tensor.to(KERNEL_DEVICE, copy=True) for tensor in tokens)

    def run_pass():
        logits, _ = model(source, None, target, host_tokens=[tensor.numpy() for tensor in tokens])
        logits.sum().backward()

    run_pass()  # Captures the graphs.
    with record_synchronizations() as synchronizations:
        run_pass()
    assert synchronizations == []


def test_search_synchronizes_once_per_step(monkeypatch):
    load_kernels()
    monkeypatch.setattr(backend, "_MIN_ROWS", 1)
    model = build_random_model("words", KERNEL_DEVICE, decoder_attention_heads=1, **ONE_LAYER)
    graph_backend, sources = backend.CudaGraphBackend(model), list(make_random_batch([5, 5]).numpy())
    penalties, character_counts = np.zeros(VOCAB_SIZE, np.float32), np.zeros(VOCAB_SIZE, np.int64)
    settings = SearchSettings(SearchOptions(beam=1), np.inf, penalties, character_counts)
    arguments = [graph_backend], sources, np.array([1, 1]), [0, 1], settings  # One token and EOS take two steps.
    step_search.search_step_by_step(*arguments)  # Captures the graphs.
    with record_synchronizations() as synchronizations:
        step_search.search_step_by_step(*arguments)
    assert len(synchronizations) == 2, synchronizations
