"""Sampling, against the distributions that upstream fairseq's layers compute."""

import numpy as np
import pytest
import torch
from helpers.search_oracle import (
    OUT_OF_DISTRIBUTION_LINES,
    ToyModel,
    compute_upstream_log_probs,
    compute_upstream_token_scores,
    load_upstream_model,
)
from helpers.toy_task import DEVICES

import charnmt_plugin
from charnmt_plugin import translator as translator_module
from charnmt_plugin.decoding import batch_decoder
from charnmt_plugin.search.hypothesis import Candidates
from charnmt_plugin.search.options import SamplingOptions, SearchOptions
from charnmt_plugin.search.sampling import SamplingState
from charnmt_plugin.tokenization.tokenizer import EOS

UNRESTRICTED = SamplingOptions(None, None, 1)


@pytest.fixture(scope="module")
def translator(child):
    return charnmt_plugin.load(child / "child/checkpoint_last.pt", device="cpu")


def assert_frequencies_match(token_ids, probabilities):
    """Assert that each token's count is within 5 standard deviations, and 0 outside the support."""
    counts, expected = np.bincount(token_ids, minlength=len(probabilities)), len(token_ids) * probabilities
    assert not counts[probabilities == 0].any()
    assert (abs(counts - expected) <= 5 * np.sqrt(expected * (1 - probabilities)) + 1).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (4, None), (10_000, None), (None, 0.3), (None, 1.0)])
def test_first_token_frequencies_match_the_model_distribution(oracle, top_k, top_p, device):
    toy_model, (upstream_model, _), temperature = ToyModel(oracle, device=device), load_upstream_model(oracle), 3.0
    source = toy_model.sources[-4]
    probabilities = np.exp(compute_upstream_log_probs(upstream_model, source, [EOS], temperature)[0])
    probabilities[[EOS, *toy_model.vocabularies.target.suppressed_token_ids]] = 0  # min_len excludes EOS.
    support, mass = [], 0.0
    for token_id in np.argsort(-probabilities)[:top_k]:
        if top_p and mass >= top_p * probabilities.sum():
            break
        support.append(token_id)
        mass += probabilities[token_id]
    expected = np.zeros_like(probabilities)
    expected[support] = probabilities[support] / mass

    sampling = SamplingOptions(top_k, top_p, 1)
    results = toy_model.decode([source] * 8, nbest=500, temperature=temperature, max_len_b=1, sampling_options=sampling)
    assert_frequencies_match([sample.tokens[0] for samples in results for sample in samples], expected)


@pytest.mark.parametrize("has_shared_token_ids", [True, False])
@pytest.mark.parametrize(
    ("top_k", "top_p", "expected_weights"),
    [
        (None, None, [3, 0, 10, 1, 6]),
        (1, None, [0, 0, 10, 0, 0]),
        (3, None, [3, 0, 10, 0, 6]),
        (None, 1e-9, [0, 0, 10, 0, 0]),
        (None, 0.49, [0, 0, 10, 0, 0]),
        (None, 0.51, [0, 0, 10, 0, 6]),
        (None, 0.81, [3, 0, 10, 0, 6]),
        (None, 1.0, [3, 0, 10, 1, 6]),
    ],
)
def test_top_k_and_nucleus_have_the_exact_support(top_k, top_p, expected_weights, has_shared_token_ids):
    sampling, sample_count = SamplingOptions(top_k, top_p, 1), 1_000
    options = SearchOptions(nbest=sample_count, sampling_options=sampling)
    scores = torch.tensor([0.15, 0.0, 0.5, 0.05, 0.3]).log().repeat(sample_count, 1).numpy()
    token_ids = np.tile(np.arange(4, 9, dtype=np.int32), (1 if has_shared_token_ids else sample_count, 1))
    state = SamplingState(np.array([9]), np.ones(9, np.int64), options, sampling, [0])
    state.extend_hypotheses(Candidates(scores, token_ids))
    assert_frequencies_match(state.token_ids - 4, np.array(expected_weights) / sum(expected_weights))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.05)])
def test_sample_score_equals_its_forced_score(oracle, precision, tolerance, device):
    toy_model, (upstream_model, _) = ToyModel(oracle, precision, device), load_upstream_model(oracle)
    results = toy_model.decode(nbest=4, temperature=1.5, lenpen=0.5, min_len=5, sampling_options=UNRESTRICTED)
    for source, samples in zip(toy_model.sources, results, strict=True):
        assert len(samples) == 4
        for sample in samples:
            expected = compute_upstream_token_scores(upstream_model, source, sample.tokens, temperature=1.5)
            assert sample.tokens.tolist().index(EOS) == len(sample.tokens) - 1 >= 5
            assert sample.token_scores.mean() == pytest.approx(expected.mean(), abs=tolerance)
            assert sample.score == pytest.approx(sample.token_scores.sum() / len(expected) ** 0.5)


@pytest.mark.parametrize("options", [{"sampling_topk": 1}, {"sampling_topp": 1e-6}, {"temperature": 1e-4}], ids=str)
def test_degenerate_sampling_equals_greedy_search(translator, options):
    expected = translator.translate(OUT_OF_DISTRIBUTION_LINES, beam=1)
    assert translator.translate(OUT_OF_DISTRIBUTION_LINES, sampling=True, **options) == expected


@pytest.mark.parametrize("raw", [False, True])
def test_samples_depend_on_the_seed_but_not_on_chunks_batches_or_threads(translator, monkeypatch, raw):
    lines = [*OUT_OF_DISTRIBUTION_LINES, "", "123", "The tiger helps. " * 9, *OUT_OF_DISTRIBUTION_LINES]

    def draw_samples(seed=7):
        results = translator.translate_nbest(lines, nbest=3, sampling=True, temperature=2.0, seed=seed, raw=raw)
        return [[sample.text for sample in samples] for samples in results]

    expected = draw_samples()
    assert draw_samples(seed=8) != expected
    with monkeypatch.context() as patch:
        patch.setitem(translator_module._CHUNK_CHARACTERS, "cpu", 20)
        assert draw_samples() == expected
    with monkeypatch.context() as patch:
        patch.setattr(batch_decoder, "_MAX_SAMPLING_SCORES", 1)  # One source per batch.
        assert draw_samples() == expected
    torch.set_num_threads(3)
    try:
        assert draw_samples() == expected
    finally:
        torch.set_num_threads(1)


def test_repeated_lines_get_different_samples(translator):
    lines, options = ["The tgier"] * 20, {"sampling": True, "temperature": 2.0}
    samples = translator.translate(lines, **options)
    assert len(set(samples)) >= 18
    assert list(translator.stream(lines, **options)) == samples


def test_samples_are_sorted_and_may_outnumber_the_beam(translator):
    (samples,) = translator.translate_nbest(["The tgier"], nbest=20, beam=1, sampling=True, temperature=2.0)
    scores = [sample.score for sample in samples]
    assert len(set(scores)) >= 18 and scores == sorted(scores, reverse=True)


def test_sentences_of_a_line_are_sampled_independently(translator):
    sentence = "The tiger helps."
    options = {"nbest": 200, "sampling": True, "sampling_topk": 2, "temperature": 100.0, "max_len_b": 2}
    single, double = translator.translate_nbest([sentence, f"{sentence} {sentence}"], **options)
    texts = {sample.text for sample in single}
    assert len(texts) > 1
    assert {sample.text for sample in double} == {f"{first} {second}" for first in texts for second in texts}


def test_sampling_from_a_diverged_model_is_rejected(child):
    toy_model = ToyModel(child)
    toy_model.model.decoder.layer_norm.bias.data.fill_(torch.nan)
    with pytest.raises(charnmt_plugin.InputError, match="not finite"):
        toy_model.decode(sampling_options=SamplingOptions(None, 0.9, 1))
