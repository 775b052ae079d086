"""The Python API: `load` and `Translator`."""

import copy
from itertools import count, islice

import numpy as np
import pytest
import torch
from helpers.search_oracle import (
    OUT_OF_DISTRIBUTION_LINES,
    ToyModel,
    compute_upstream_token_scores,
    generate_upstream,
    load_upstream_model,
)
from helpers.toy_task import DEVICES, read_text_lines

import charnmt_plugin
from charnmt_plugin import InputError, Translation
from charnmt_plugin import translator as translator_module
from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2
from charnmt_plugin.checkpoints.format import read_state

MODEL = "child/checkpoint_last.pt"


@pytest.fixture(scope="module")
def translator(child):
    return charnmt_plugin.load(child / MODEL)


def save_modified_checkpoint(path, output_path, modify):
    state = read_state(path)
    modify(state)
    torch.save(state, output_path)
    return output_path


@pytest.fixture(params=["single", "ensemble"])
def models(oracle, tmp_path, request):
    """Return checkpoint paths and the equivalent upstream models. An ensemble's second model has a rescaled layer."""
    upstream_model, _ = load_upstream_model(oracle)
    if request.param == "single":
        return [oracle / MODEL], [upstream_model]
    second_model = copy.deepcopy(upstream_model)
    weight = second_model.decoder.layers[0].fc2.weight.data.mul_(0.3)
    weights = {"network.decoder.layers.0.fc2.weight": weight}
    path = save_modified_checkpoint(oracle / MODEL, tmp_path / "other.pt", lambda state: state["model"].update(weights))
    return [oracle / MODEL, str(path)], [upstream_model, second_model]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"beam": 3}, {"beam": 6, "lenpen": 0.5, "temperature": 1.5}], ids=str)
def test_nbest_lists_match_the_upstream_generator(oracle, models, options, device):
    (paths, upstream_models), toy_model = models, ToyModel(oracle)
    translator = charnmt_plugin.load(paths, precision="fp32", device=device)
    results = translator.translate_nbest(toy_model.lines, nbest=3, max_len_b=70, raw=True, **options)
    _, dictionary = load_upstream_model(oracle)
    expected_results = generate_upstream(upstream_models, dictionary, toy_model, max_len_b=70, **options)
    for translations, hypotheses in zip(results, expected_results, strict=True):
        for translation, expected in zip(translations, hypotheses[:3], strict=True):
            assert translation.text == toy_model.vocabularies.target.decode(expected["tokens"].tolist())
            assert translation.score == pytest.approx(expected["score"].item(), abs=1e-3)
            assert translation.is_truncated is (len(expected["tokens"]) > 70)


@pytest.mark.parametrize("device", DEVICES)
def test_forced_scores_match_upstream_fairseq(oracle, models, device):
    (paths, upstream_models), vocabulary = models, ToyModel(oracle).vocabularies.source
    pairs = [(source, target) for target in ("Gromu parna.", "Zaban", "") for source in OUT_OF_DISTRIBUTION_LINES]
    scores = charnmt_plugin.load(paths, precision="fp32", device=device).score(pairs)
    for pair, score in zip(pairs, scores, strict=True):
        token_scores = [compute_upstream_token_scores(model, *vocabulary.encode(pair)) for model in upstream_models]
        assert score == pytest.approx(np.log(np.exp(token_scores).mean(0)).mean(), abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"sampling": True}], ids=str)
def test_ensemble_of_identical_models_equals_one_model(child, translator, options):
    ensemble, lines = charnmt_plugin.load([child / MODEL] * 2), read_text_lines(child / "corpus/test.en")
    assert ensemble.translate(lines, **options) == translator.translate(lines, **options)
    assert (ensemble.backend_name, ensemble.parameters) == (translator.backend_name, 2 * translator.parameters)


def test_nbest_list_of_a_document_line_joins_its_sentences(translator):
    sentences = ["The tiger helps.", "The sailors help."]
    lines = [*sentences, " ".join(sentences), "", "123"]
    first, second, joined, blank, copied = translator.translate_nbest(lines, nbest=3, lenpen=0)
    assert [translation.text for translation in joined] == [
        f"{a.text} {b.text}" for a, b in zip(first, second, strict=True)
    ]
    expected_scores = [a.score + b.score for a, b in zip(first, second, strict=True)]
    assert [translation.score for translation in joined] == pytest.approx(expected_scores, abs=1e-3)
    assert (blank, copied) == ([Translation("", 0.0, False)], [Translation("123", 0.0, False)])


def test_truncated_translation_is_flagged_and_logged(translator, caplog):
    _, (translation,) = translator.translate_nbest(["", "The tiger helps."], nbest=1, min_len=4, max_len_b=4)
    assert translation.is_truncated is True
    assert "truncated for line 2." in caplog.text


def test_long_line_is_translated_sentence_by_sentence(child, translator):
    sources = read_text_lines(child / "corpus/test.en")
    assert translator.translate([" ".join(sources * 30)]) == [" ".join(translator.translate(sources) * 30)]


def test_stream_consumes_its_input_lazily(translator, monkeypatch):
    monkeypatch.setattr(translator_module, "_CHUNK_CHARACTERS", {"cpu": 100})
    infinite_lines = ("The tiger helps." for _ in count())
    assert list(islice(translator.stream(infinite_lines, beam=12, lenpen=0.4), 20)) == ["Gromu parna."] * 20


def test_empty_input_gives_empty_output(translator):
    assert translator.translate([]) == translator.translate_nbest([], nbest=2) == translator.score([]) == []


@pytest.mark.parametrize("device", DEVICES)
def test_first_call_in_inference_mode_does_not_break_later_calls(child, device):
    translator = charnmt_plugin.load(child / MODEL, device=device)
    with torch.inference_mode():
        expected = translator.translate(OUT_OF_DISTRIBUTION_LINES)
    assert translator.translate(OUT_OF_DISTRIBUTION_LINES) == expected


@pytest.mark.parametrize(
    ("precision", "expected_backend"),
    [
        ("auto", "cpu_int8" if HAS_AVX2 else "eager"),
        pytest.param("int8", "cpu_int8", marks=pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")),
        ("fp16", "eager"),
        ("bf16", "eager"),
        ("fp32", "eager"),
    ],
)
def test_precision_selects_the_cpu_backend_and_the_arithmetic(child, precision, expected_backend):
    translator, reference = (
        charnmt_plugin.load(child / MODEL, device="cpu", precision=name) for name in (precision, "fp32")
    )
    assert translator.backend_name == expected_backend
    ((actual,),), ((expected,),) = (
        instance.translate_nbest(["The tiger helps."], nbest=1) for instance in (translator, reference)
    )
    assert actual.text == "Gromu parna." and actual.score == pytest.approx(expected.score, abs=0.05)
    if precision != "auto":
        assert (actual.score == expected.score) == (precision == "fp32")
    assert translator.score([("The tiger helps.", actual.text)]) == pytest.approx([expected.score], abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nbest": 0}, "--nbest 0 must be at least 1"),
        ({"nbest": 6}, "--nbest 6 exceeds --beam 5"),
        ({"nbest": 1_001, "sampling": True}, "at most 1,000"),
        ({"beam": 1_001}, "--beam 1001 must be from 1"),
        ({"lenpen": 400}, "--lenpen 400 must be from -50 to 50"),
        ({"lenpen": float("nan")}, "--lenpen nan"),
        ({"unkpen": float("nan")}, "--unkpen nan"),
        ({"max_len_a": float("inf")}, "--max-len-a inf"),
        ({"prune_margin": -1}, "--prune-margin -1 must be at least 0"),
        ({"temperature": 0}, "--temperature 0 must be above 0"),
        ({"sampling_topk": 5}, "need --sampling"),
        ({"sampling_topp": 0.5}, "need --sampling"),
        ({"sampling": True, "sampling_topk": 5, "sampling_topp": 0.5}, "mutually exclusive"),
        ({"sampling": True, "sampling_topk": 0}, "--sampling-topk 0 must be at least 1"),
        ({"sampling": True, "sampling_topp": 0}, "--sampling-topp 0 must be above 0"),
        ({"sampling": True, "sampling_topp": 1.5}, "--sampling-topp 1.5 must be"),
        ({"sampling": True, "sampling_topp": float("nan")}, "--sampling-topp nan must be"),
    ],
)
def test_invalid_search_option_is_rejected_by_name(translator, options, message):
    with pytest.raises(InputError, match=message):
        translator.translate_nbest(["The tiger helps."], **{"nbest": 1, **options})


def test_invalid_lines_are_rejected(translator):
    with pytest.raises(InputError, match="Line 2 is longer than 100,000"):
        translator.translate(["a", "a" * 100_001])
    with pytest.raises(TypeError, match="list of lines"):
        translator.translate("one string")
    with pytest.raises(InputError, match="scoring takes at most 5,000"):
        translator.score([("a", "a" * 5_001)])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "The list of models is empty"),
        (["child", "parent"], {}, "parent/checkpoint_last.pt and .* have different vocabularies"),
        (["child", "missing"], {}, "missing/checkpoint_last.pt"),
        (["child"], {"precision": "int4"}, "'int4' is not one of auto, int8, fp16"),
        (["child"], {"precision": "int8", "device": "meta"}, "--precision int8 .* the device meta"),
    ],
)
def test_invalid_load_arguments_are_rejected(child, names, options, message):
    with pytest.raises(InputError, match=message):
        charnmt_plugin.load([child / name / "checkpoint_last.pt" for name in names], **options)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda state: state["task_state"]["charnmt"].update(format=4), "format 4, newer than 3"),
        (lambda state: state.update(hook=print), "could run code"),
        (lambda state: state["model"].popitem(), "corrupted"),
        (lambda state: state["model"]["network.decoder.layer_norm.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_invalid_checkpoint_is_rejected(child, tmp_path, modify, message):
    with pytest.raises(InputError, match=message):
        charnmt_plugin.load(save_modified_checkpoint(child / MODEL, tmp_path / "model.pt", modify))


def test_truncated_checkpoint_is_rejected(child, tmp_path):
    (tmp_path / "model.pt").write_bytes((child / MODEL).read_bytes()[:100_000])
    with pytest.raises(InputError, match="corrupted"):
        charnmt_plugin.load(tmp_path / "model.pt")
