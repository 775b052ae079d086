"""The pass criteria of `charnmt diagnose`, on translators whose behaviour is known."""

import re
from types import SimpleNamespace

import pytest

from charnmt_plugin import Translation
from charnmt_plugin.evaluation.diagnostics import has_repetition, is_span_intact, run_diagnostics


@pytest.mark.parametrize(
    ("span", "translation", "expected"),
    [
        ("48", "Nummer 48.", True),
        ("48", "ein 48-Jähriger", True),
        ("48", "号码48在", True),
        ("48", "481", False),
        ("48", "1,48", False),
        ("48", "48 und 48", False),
        ("B-52", "B-52-52", False),
        ("www.a.io", "www.a.io/b", False),
        ("🙂", "🙂🙂", False),
    ],
)
def test_span_is_intact_only_as_a_whole(span, translation, expected):
    assert is_span_intact(span, f"A {span} b", translation) == expected


@pytest.mark.parametrize("translation", ["Hund Hund", "Ein Hund und ein Ball", "Bananananen", "Haaaaaaa"])
def test_repetition_is_detected(translation):
    assert has_repetition(translation)


@pytest.mark.parametrize("translation", ["Bananen", "Schifffahrt", "ein kleiner Hund"])
def test_ordinary_translation_has_no_repetition(translation):
    assert not has_repetition(translation)


def test_pass_counts_of_a_translator_that_drops_digits():
    outputs = {
        "dog": ("Hund", False),
        "cat": ("Kat", True),
        "run": ("er läuft sehr schnell", False),
        "a": ("a a", False),
    }
    translator = SimpleNamespace(
        stream=lambda lines, **_: (re.sub(r"\d", "", line) for line in lines),
        translate_nbest=lambda words, **_: [[Translation(outputs[word][0], 0, outputs[word][1])] for word in words],
    )
    results = run_diagnostics(translator, ["A dog runs."] * 30, list(outputs), 1, {})
    passed_counts = {name: result["passed"] for name, result in results.items()}
    assert 15 < passed_counts.pop("urls") < 30  # Some have a number in their path.
    assert passed_counts == {"numbers": 0, "codes": 0, "emoji": 30, "no_loop": 2, "short": 3}
    assert [failure["source"] for failure in results["no_loop"]["failures"]] == ["cat", "a"]
