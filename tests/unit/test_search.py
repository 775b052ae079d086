"""Beam search, against upstream fairseq's generator."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers.search_oracle import (
    ToyModel,
    compute_upstream_token_scores,
    generate_upstream,
    load_upstream_model,
)
from helpers.toy_task import DEVICES, read_text_lines

from charnmt_plugin import InputError
from charnmt_plugin.backends import candidates
from charnmt_plugin.backends.eager import EagerBackend
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.decoding import batch_decoder
from charnmt_plugin.search.beam_search import BeamSearchState
from charnmt_plugin.search.hypothesis import Candidates
from charnmt_plugin.search.options import SamplingOptions, SearchOptions
from charnmt_plugin.tokenization.tokenizer import EOS


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"beam": 5},
        {"beam": 12, "lenpen": 0.4},
        {"beam": 3, "lenpen": 0.0, "temperature": 2.0},
        {"beam": 4, "min_len": 40},
        {"beam": 4, "max_len_b": 9},
    ],
    ids=str,
)
def test_unpruned_search_matches_the_upstream_generator(oracle, options, device):
    toy_model, options = ToyModel(oracle, device=device), {"max_len_b": 70, **options}
    upstream_model, dictionary = load_upstream_model(oracle)
    results = toy_model.decode(**options, nbest=options["beam"], prune_margin=0)
    expected_results = generate_upstream([upstream_model], dictionary, toy_model, **options)
    for hypotheses, expected_hypotheses in zip(results, expected_results, strict=True):
        for hypothesis, expected in zip(hypotheses, expected_hypotheses, strict=True):
            assert hypothesis.tokens.tolist() == expected["tokens"].tolist()
            assert hypothesis.score == pytest.approx(expected["score"].item(), abs=1e-3)
            assert hypothesis.token_scores == pytest.approx(expected["positional_scores"].numpy(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.01), ("auto", 0.05)])
def test_hypothesis_score_equals_its_forced_score(oracle, precision, tolerance, device):
    toy_model, (upstream_model, _) = ToyModel(oracle, precision, device), load_upstream_model(oracle)
    for source, (best,) in zip(toy_model.sources, toy_model.decode(), strict=True):
        expected = compute_upstream_token_scores(upstream_model, source, best.tokens).mean()
        assert best.score == pytest.approx(expected, abs=tolerance)


def compute_best_scores(toy_model, lines, **options):
    return np.array(
        [best.score for (best,) in toy_model.decode(toy_model.vocabularies.source.encode(lines), **options)]
    )


def test_default_search_scores_as_well_as_exact_search_on_in_distribution_lines(child):
    lines = read_text_lines(child / "corpus/test.en")
    exact_scores = compute_best_scores(ToyModel(child), lines, prune_margin=0)
    assert (compute_best_scores(ToyModel(child, "auto"), lines) > exact_scores - 0.01).all()


@pytest.mark.parametrize(
    ("name", "options", "min_greedy_error_count"),
    [("parent", {}, 4), ("parent", {"lenpen": 0, "temperature": 2.0}, 20), ("child", {}, 0)],
    ids=str,
)
def test_pruning_causes_few_search_errors_on_scrambled_words(child, name, options, min_greedy_error_count):
    toy_model, rng = ToyModel(child, name=name), random.Random(0)
    lines = [
        " ".join("".join(rng.sample(word, len(word))) for word in line.split())
        for line in read_text_lines(child / "corpus/test.en") * 2
    ]
    thresholds = compute_best_scores(toy_model, lines, prune_margin=0, **options) - 0.01
    greedy_error_count = (compute_best_scores(toy_model, lines, beam=1, **options) < thresholds).sum()
    pruned_error_count = (compute_best_scores(toy_model, lines, **options) < thresholds).sum()
    assert greedy_error_count >= min_greedy_error_count  # The subword model needs a beam on these lines.
    assert pruned_error_count <= max(greedy_error_count / 4, 1)


@pytest.fixture
def count_decoded_rows(monkeypatch):
    """Return a function that decodes, and returns the number of hypotheses summed over all steps."""
    row_counts, combine_logits = [], candidates.combine_logits

    def record_row_count(logits, temperature):
        row_counts.append(len(logits[0]))
        return combine_logits(logits, temperature)

    def count_rows(toy_model, **options):
        row_counts.clear()
        toy_model.decode(**options)
        return sum(row_counts)

    monkeypatch.setattr(candidates, "combine_logits", record_row_count)
    return count_rows


def test_pruning_decodes_fewer_rows(child, count_decoded_rows):
    toy_model = ToyModel(child)
    assert count_decoded_rows(toy_model) < count_decoded_rows(toy_model, prune_margin=0) / 2


@pytest.mark.parametrize(("name", "expected_margin", "other_margin"), [("child", 2, 3), ("parent", 3, 2)])
def test_default_margin_is_wider_for_subword_output(child, name, expected_margin, other_margin, count_decoded_rows):
    toy_model = ToyModel(child, name=name)
    default_count = count_decoded_rows(toy_model)
    assert default_count == count_decoded_rows(toy_model, prune_margin=expected_margin)
    assert default_count != count_decoded_rows(toy_model, prune_margin=other_margin)


def test_cpu_result_is_bitwise_independent_of_batches_and_threads(child):
    toy_model = ToyModel(child, "auto")
    torch.set_num_threads(3)
    try:
        batched_results = toy_model.decode(toy_model.sources * 5)[-len(toy_model.sources) :]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    for source, (expected,) in zip(toy_model.sources, batched_results, strict=True):
        ((actual,),) = toy_model.decode([source])
        assert (actual.tokens.tolist(), actual.score) == (expected.tokens.tolist(), expected.score)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "with beam=5 on cpu. Reduce --beam"),
        ({"nbest": 2, "sampling_options": SamplingOptions(None, None, 1)}, "with nbest=2 on cpu. Reduce --nbest"),
    ],
)
def test_out_of_memory_error_halves_the_batch(child, monkeypatch, caplog, options, message):
    toy_model, encode_batch, max_batch_size = ToyModel(child), EagerBackend.encode_batch, 2
    expected_results = toy_model.decode(**options)

    def encode_with_memory_limit(backend, sources, beam_size):
        if len(sources) > max_batch_size:
            torch.empty(2**60, dtype=torch.uint8)
        return encode_batch(backend, sources, beam_size)

    monkeypatch.setattr(EagerBackend, "encode_batch", encode_with_memory_limit)
    for hypotheses, expected in zip(toy_model.decode(**options), expected_results, strict=True):
        assert [hypothesis.tokens.tolist() for hypothesis in hypotheses] == [
            reference.tokens.tolist() for reference in expected
        ]
    assert "Out of memory with a batch of 12 lines" in caplog.text
    max_batch_size = 0
    with pytest.raises(InputError, match=f"Out of memory .* {message}"):
        toy_model.decode(**options)


def set_constant_logits(toy_model, weights_by_token_id):
    """Make the logits independent of the input: each listed token's is its weight × embed_dim."""
    decoder = toy_model.model.decoder
    decoder.layer_norm.weight.data.zero_()
    decoder.layer_norm.bias.data.fill_(1)
    for token_id, weight in weights_by_token_id.items():
        decoder.output_projection.weight.data[token_id] = weight


@pytest.fixture(params=["fp32", "auto"])
def repeating_model(child, request):
    """A model whose most probable token is always a newline, followed by "a". It never predicts EOS."""
    toy_model = ToyModel(child, request.param)
    token_ids = toy_model.vocabularies.target.token_to_id
    set_constant_logits(toy_model, {token_ids["<0x0A>"]: 2.0, token_ids["a"]: 1.0, EOS: -1.0})
    return toy_model


@pytest.mark.parametrize("sampling_options", [None, SamplingOptions(None, None, 1)])
def test_search_suppresses_newline_tokens(repeating_model, sampling_options):
    ((best,),) = repeating_model.decode(repeating_model.sources[:1], beam=1, sampling_options=sampling_options)
    assert set(best.tokens[:-1]) == {repeating_model.vocabularies.target.token_to_id["a"]}
    assert best.is_truncated


def test_max_output_length_scales_with_source_length(repeating_model):
    sources = repeating_model.sources[:2] + repeating_model.sources[-2:]
    lengths = [len(best.tokens) for (best,) in repeating_model.decode(sources, beam=1)]
    assert lengths[2] < lengths[3] < min(lengths[:2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling_options", [None, SamplingOptions(None, None, 1)])
def test_default_output_limit_counts_characters_and_an_explicit_one_counts_tokens(parent, sampling_options, device):
    toy_model, line = ToyModel(parent, device=device, name="parent"), "The tiger helps."
    character_counts = toy_model.vocabularies.target.character_counts
    longest_token_id = int(character_counts[4:].argmax()) + 4
    token_length = int(character_counts[longest_token_id])
    assert token_length >= 5
    set_constant_logits(toy_model, {longest_token_id: 1.0})
    sources, limit = toy_model.vocabularies.source.encode([line]), LengthStatistics().get_max_output_length(len(line))
    ((default,),) = toy_model.decode(sources, sampling_options=sampling_options)
    ((explicit,),) = toy_model.decode(sources, sampling_options=sampling_options, max_len_b=limit)
    assert default.is_truncated and limit <= token_length * (len(default.tokens) - 1) < limit + token_length
    assert explicit.is_truncated and len(explicit.tokens) - 1 == limit


@pytest.mark.parametrize(("options", "expected_length"), [({}, 2), ({"max_len_b": 20}, 21)])
def test_finished_hypothesis_outranks_a_truncated_one_under_the_default_limit(options, expected_length):
    batch_decoder.load_kernels()
    state = BeamSearchState(np.array([20]), np.array([0, 0, 0, 1, 1]), SearchOptions(beam=2, **options), margin=2)
    for step in range(21):
        eos_score = {1: -1.0, 20: -0.1}.get(step, -np.inf)  # Token 4 repeats at almost no cost.
        state.extend_hypotheses(Candidates(np.array([[eos_score, -0.01]], np.float32), np.array([[EOS, 4]], np.int32)))
    ((best,),) = state.get_results()
    assert (len(best.tokens), best.is_truncated) == (expected_length, bool(options))


@pytest.mark.parametrize("lenpen", [-50, 50])
def test_extreme_accepted_length_penalty_gives_a_translation(child, lenpen):
    assert all(np.isfinite(best.score) and len(best.tokens) > 1 for (best,) in ToyModel(child).decode(lenpen=lenpen))


@pytest.mark.parametrize(
    ("options", "equivalent_options"),
    [
        ({"min_len": -1, "max_len_b": -1}, {"min_len": 0, "max_len_b": 0}),
        ({"min_len": 30.0}, {"min_len": 30}),
        ({"temperature": 1e-39}, {"beam": 1}),
    ],
)
def test_extreme_option_equals_its_ordinary_equivalent(child, options, equivalent_options):
    actual, expected = (ToyModel(child, "auto").decode(**kwargs) for kwargs in (options, equivalent_options))
    assert [best.tokens.tolist() for (best,) in actual] == [best.tokens.tolist() for (best,) in expected]


def test_nbest_list_is_sorted_and_distinct(child):
    for hypotheses in ToyModel(child, "auto").decode(beam=4, nbest=4):
        assert len({hypothesis.tokens.tobytes() for hypothesis in hypotheses}) == 4
        assert all(first.score >= second.score for first, second in pairwise(hypotheses))
