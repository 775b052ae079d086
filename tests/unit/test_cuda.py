"""The CUDA code against eager mode. Without a GPU, it runs on simulated graphs and Triton's interpreter."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.random_models import TRANSFORMER_MODELS, build_random_model, make_random_batch, start_random_decoding
from helpers.simulated_cuda import enable_fp32_varlen_attention, simulate_cuda
from helpers.toy_task import KERNEL_DEVICE, needs_cuda, read_text_lines
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import charnmt_plugin
from charnmt_plugin.backends.cuda import backend
from charnmt_plugin.backends.cuda.backend import CudaGraphBackend
from charnmt_plugin.backends.cuda.support import supports_varlen_layers
from charnmt_plugin.backends.eager import EagerBackend
from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.decoding.batch_decoder import BatchDecoder
from charnmt_plugin.fairseq_adapters import optimizer
from charnmt_plugin.models import embeddings
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.search.options import SearchOptions
from charnmt_plugin.tokenization.tokenizer import PAD
from charnmt_plugin.training import cuda_graphs
from charnmt_plugin.training.muon import mark_layer_matrices

HAS_GPU = KERNEL_DEVICE == "cuda"
FLASH_ATTENTION_MODELS = ["pre-norm", "untied", "conv", "words"]  # FlashAttention needs head_dim % 8 == 0.
# The interpreter's run time is proportional to the number of layers, and in search to the number of heads.
ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


@pytest.fixture(autouse=True)
def configure_graphs(monkeypatch):
    monkeypatch.setattr(backend, "_MIN_POSITIONS", 4)  # So that the slot table grows, as the KV cache does.
    monkeypatch.setattr(backend, "_MIN_ROWS", 2)
    if not HAS_GPU:
        simulate_cuda(monkeypatch.setattr)


@given(st.lists(st.tuples(st.integers(1, 700), st.integers(1, 700)), min_size=1, max_size=300))
def test_padding_sequences_fill_the_bucket_and_have_valid_lengths(pairs):
    shape, offsets = cuda_graphs.pad_to_bucket(np.array(pairs).T)
    lengths = np.diff(offsets)
    assert lengths.T[: len(pairs)].tolist() == [list(pair) for pair in pairs]
    assert (lengths.shape, lengths.sum(1).tolist()) == ((2, shape.batch_size), [shape.source_rows, shape.target_rows])
    assert 1 <= lengths.min() <= lengths.max() <= shape.max_length


def assert_steps_match_forward_pass(graph_backend, model, lengths, step_count, tolerance=1e-4):
    source, steps = start_random_decoding(graph_backend, lengths)
    for batch_indices, prefixes, logits in islice(steps, step_count):
        expected = model(source[batch_indices].to(KERNEL_DEVICE), prefixes.to(KERNEL_DEVICE))[:, -1]
        torch.testing.assert_close(logits.float(), expected, atol=tolerance, rtol=1e-4)
        embeddings._compute_sinusoid_table.cache_clear()  # A graph must not depend on this cache's references.


@needs_cuda
@pytest.mark.parametrize("model_name", TRANSFORMER_MODELS)
@torch.no_grad()
def test_graphed_steps_match_forward_pass(model_name):
    model = build_random_model(model_name, "cuda")
    graph_backend = CudaGraphBackend(model)
    for lengths in ([3, 4, 2], [9, 140, 2], [5, 5, 33]):
        assert_steps_match_forward_pass(graph_backend, model, lengths, step_count=70)


@torch.no_grad()
def test_graphed_steps_with_word_options_and_varlen_encoder_match_forward_pass(monkeypatch):
    enable_fp32_varlen_attention(monkeypatch.setattr)
    model = build_random_model("words", KERNEL_DEVICE, decoder_attention_heads=1, **ONE_LAYER)
    assert supports_varlen_layers(model)
    assert_steps_match_forward_pass(CudaGraphBackend(model), model, [3, 700, 2], step_count=7)


@needs_cuda
@pytest.mark.parametrize("model_name", FLASH_ATTENTION_MODELS)
@torch.no_grad()
def test_graphed_steps_in_bf16_are_close_to_fp32(model_name):
    model, reference = build_random_model(model_name, "cuda", "bf16").bfloat16(), build_random_model(model_name, "cuda")
    assert supports_varlen_layers(model)
    assert_steps_match_forward_pass(CudaGraphBackend(model), reference, [9, 140, 2], step_count=70, tolerance=0.2)


@torch.no_grad()
def test_failed_growth_leaves_no_graph_on_a_freed_kv_cache(monkeypatch):
    model = build_random_model("uneven", KERNEL_DEVICE, **ONE_LAYER)
    graph_backend, grow_tensor = CudaGraphBackend(model), backend._grow_tensor
    assert_steps_match_forward_pass(graph_backend, model, [3, 4, 2], step_count=1)
    assert graph_backend._graphs

    def fail_on_slot_table(tensor, *shape):
        if tensor.dtype == torch.int32:
            raise torch.OutOfMemoryError
        return grow_tensor(tensor, *shape)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(backend, "_grow_tensor", fail_on_slot_table)
        start_random_decoding(graph_backend, [40] * 64)
    assert not graph_backend._graphs
    assert_steps_match_forward_pass(graph_backend, model, [3, 4, 2], step_count=2)


def test_beam_search_on_the_graph_backend_matches_the_eager_backend(parent):
    checkpoint = Checkpoint.read(parent / "parent/checkpoint_last.pt")
    model, vocabularies = checkpoint.build_model("fp32").to(KERNEL_DEVICE), checkpoint.metadata.vocabularies
    graph_decoder, eager_decoder = (BatchDecoder([model], vocabularies, LengthStatistics()) for _ in range(2))
    assert graph_decoder.backend_class is CudaGraphBackend
    eager_decoder.backend_class = EagerBackend
    options = SearchOptions(beam=2, nbest=2, max_len_b=5, prune_margin=0)
    for lines in (["The tiger helps.", "Zebras?"], ["sailors help"]):  # The second batch reuses the KV cache.
        sources = vocabularies.source.encode(lines)
        results = graph_decoder.decode(sources, options), eager_decoder.decode(sources, options)
        for hypotheses, expected_hypotheses in zip(*results, strict=True):
            for actual, expected in zip(hypotheses, expected_hypotheses, strict=True):
                assert actual.tokens.tolist() == expected.tokens.tolist()
                assert actual.token_scores == pytest.approx(expected.token_scores, abs=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_translator_runs_on_a_gpu_other_than_the_current_one(child):
    first, second = (charnmt_plugin.load(child / "child/checkpoint_last.pt", device=f"cuda:{i}") for i in range(2))
    assert second.translate(["The tiger helps."]) == first.translate(["The tiger helps."]) == ["Gromu parna."]


@needs_cuda
def test_threads_can_share_a_translator(child):
    translator = charnmt_plugin.load(child / "child/checkpoint_last.pt", precision="fp32")
    sources = read_text_lines(child / "corpus/test.en")
    reference = charnmt_plugin.load(child / "child/checkpoint_last.pt", device="cpu", precision="fp32")
    expected = reference.translate(sources)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(translator.translate, [sources] * 3)) == [expected] * 3


def compute_loss(forward, lengths):
    source = make_random_batch(lengths, left_pad=True).to(KERNEL_DEVICE)
    prev_output_tokens = make_random_batch(lengths[::-1], seed=1).to(KERNEL_DEVICE)
    logits, targets = forward(source, prev_output_tokens).float(), prev_output_tokens.roll(1, 0)
    non_padding_mask = prev_output_tokens != PAD
    return functional.cross_entropy(logits[non_padding_mask], targets[non_padding_mask])


def assert_gradients_close(model, reference, tolerance):
    """Compare each parameter's gradient by its relative error in the L2 norm."""
    for (name, parameter), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (parameter.grad - expected.grad).norm() < tolerance * (expected.grad.norm() + 5e-3), name


def assert_training_matches_eager(model, updates, loss_tolerance, gradient_tolerance):
    """Train `model` on graphs and a copy eagerly. An update is a list of batches, each given by its lengths."""
    assert supports_varlen_layers(model)
    reference, graphed_forward = copy.deepcopy(model), cuda_graphs.GraphedForward(model)
    for batches in updates:
        for lengths in batches:
            actual, expected = compute_loss(graphed_forward, lengths), compute_loss(reference, lengths)
            assert actual.item() == pytest.approx(expected.item(), rel=loss_tolerance)
            (actual + expected).backward()
        assert_gradients_close(model, reference, gradient_tolerance)
        for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
            parameter.data.copy_(reference_parameter.data.sub_(reference_parameter.grad, alpha=0.1))
            parameter.grad = reference_parameter.grad = None


@pytest.mark.parametrize(
    ("model_name", "max_elements", "updates"),
    [
        # The bucket grows, shrinks and recurs.
        ("post-norm", 2**23, [[[40, 9]], [[290, 4, 1, 260], [30, 7]], [[35, 12]]]),
        ("conv", 2**23, [[[40, 9], [5, 33, 12]]]),
        ("untied", 0, [[[40, 9]]]),
    ],
    ids=["post-norm", "conv", "without-graph"],
)
def test_graphed_training_in_fp32_matches_eager(model_name, max_elements, updates, monkeypatch):
    enable_fp32_varlen_attention(monkeypatch.setattr)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHED_ELEMENTS", max_elements)
    model = build_random_model(model_name, KERNEL_DEVICE, encoder_attention_heads=2, decoder_attention_heads=2)
    assert_training_matches_eager(model.train(), updates, loss_tolerance=1e-5, gradient_tolerance=1e-4)


@needs_cuda
@pytest.mark.parametrize("max_elements", [2**23, 0], ids=["graphed", "without-graph"])
@pytest.mark.parametrize("model_name", FLASH_ATTENTION_MODELS)
def test_graphed_training_in_bf16_is_close_to_eager(model_name, max_elements, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHED_ELEMENTS", max_elements)
    updates = [[40, 9]], [[290, 4, 1, 260], [30, 7]], [[35, 12], [41, 5, 8]], [[280, 270, 590]]
    model = build_random_model(model_name, "cuda", "bf16").train()
    assert_training_matches_eager(model, updates, loss_tolerance=0.01, gradient_tolerance=0.2)


def test_two_forward_passes_can_share_one_backward_pass(monkeypatch):
    enable_fp32_varlen_attention(monkeypatch.setattr)
    model, reference = (build_random_model("pre-norm", KERNEL_DEVICE, **ONE_LAYER).train() for _ in range(2))
    for forward in (cuda_graphs.GraphedForward(model), reference):
        (compute_loss(forward, [40, 9]) + compute_loss(forward, [21, 30])).backward()
    assert_gradients_close(model, reference, tolerance=1e-4)


def test_each_replay_samples_dropout_from_the_current_seed(monkeypatch):
    if not HAS_GPU:
        enable_fp32_varlen_attention(monkeypatch.setattr)
    model = build_random_model("pre-norm", KERNEL_DEVICE, "bf16" if HAS_GPU else "fp32", **ONE_LAYER).train()
    for module in model.modules():
        if isinstance(module, Dropout):
            module.rate = 0.3
    graphed_forward, losses = cuda_graphs.GraphedForward(model), []
    for seed in (0, 1, 2, 1):
        torch.manual_seed(seed)
        losses.append(compute_loss(graphed_forward, [40, 9]).item())
    assert losses[1] == losses[3] != losses[2]


@needs_cuda
def test_graphed_muon_matches_torch_muon():
    model = build_random_model("post-norm", "cuda")
    mark_layer_matrices(model)
    reference = copy.deepcopy(model.decoder.layers[0].fc1.weight)
    options = {"adam_betas": "(0.9, 0.98)", "adam_eps": 1e-8, "muon_momentum": 0.95, "weight_decay": 0.1}
    graphed_optimizer = optimizer.MuonWithAdam(
        SimpleNamespace(lr=[0.0], memory_efficient_fp16=False, **options), model.parameters()
    )
    reference_optimizer = torch.optim.Muon([reference], weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for learning_rate in (0.01, 0.03, 0.02, 0.05):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        reference.grad, reference_optimizer.param_groups[0]["lr"] = (
            model.decoder.layers[0].fc1.weight.grad.clone(),
            learning_rate,
        )
        graphed_optimizer.set_lr(learning_rate)
        graphed_optimizer.step()
        reference_optimizer.step()
        torch.testing.assert_close(model.decoder.layers[0].fc1.weight, reference, atol=1e-4, rtol=0)
