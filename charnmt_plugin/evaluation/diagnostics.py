"""Behavioral tests that need no reference: whether a model copies spans, and whether it loops on single words."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

import regex

from charnmt_plugin.data.augmentation.copy_spans import SPAN_GENERATORS
from charnmt_plugin.data.augmentation.lexicon import WORD
from charnmt_plugin.evaluation.robustness import SearchArguments, translate_distinct

if TYPE_CHECKING:
    from charnmt_plugin.translator import Translator

_MAX_WORD_COUNT = 200
_MAX_EXAMPLE_COUNT = 5
_MAX_TRANSLATION_WORDS = 3  # Of a single word.
# A word that occurs twice, or at least 6 consecutive characters that repeat one substring 3 or more times.
_REPETITION = regex.compile(r"(?i)\b(\w+)\b.*\b\1\b|(..+?)\2\2|(.)\3{5}")
_TITLES = {
    "numbers": "Numbers copied",
    "codes": "Codes copied",
    "urls": "URLs copied",
    "emoji": "Emoji copied",
    "no_loop": "Single words without a loop",
    "short": f"Single words translated in 1 to {_MAX_TRANSLATION_WORDS} words",
}

Outcome = tuple[str, str, bool]  # The source, its translation, and whether that passes the test.


class DiagnosticResult(TypedDict):
    passed: int
    total: int
    failures: list[dict[str, str]]  # The first few, each with `source` and `translation`.


def sample_words(lines: Sequence[str], seed: int) -> list[str]:
    """Return a uniform sample of the distinct words of `lines`, so that most are rare."""
    words = sorted({word for line in lines for word in WORD.findall(line)})
    return random.Random(seed).sample(words, min(len(words), _MAX_WORD_COUNT))


def run_diagnostics(
    translator: "Translator", lines: Sequence[str], words: Sequence[str], seed: int, search: SearchArguments
) -> dict[str, DiagnosticResult]:
    """Insert one span of each kind into each of `lines`, and translate each of `words` alone."""
    rng = random.Random(f"diagnostics {seed}")
    spans = {kind: [generate(line, rng) for line in lines] for kind, generate in SPAN_GENERATORS.items()}
    cases = {
        kind: [(_insert_span(line, span, rng), span) for line, span in zip(lines, spans[kind], strict=True)]
        for kind in spans
    }
    outputs = translate_distinct(translator, [source for pairs in cases.values() for source, _ in pairs], search)
    outcomes: dict[str, list[Outcome]] = {
        kind: [(source, outputs[source], is_span_intact(span, source, outputs[source])) for source, span in pairs]
        for kind, pairs in cases.items()
    }
    if words:
        nbest_lists = translator.translate_nbest(words, nbest=1, raw=True, **search)
        pairs = [(word, best) for word, (best,) in zip(words, nbest_lists, strict=True)]
        outcomes["no_loop"] = [
            (word, best.text, not (best.is_truncated or has_repetition(best.text))) for word, best in pairs
        ]
        outcomes["short"] = [
            (word, best.text, 0 < len(best.text.split()) <= _MAX_TRANSLATION_WORDS) for word, best in pairs
        ]
    return {name: _summarize_outcomes(values) for name, values in outcomes.items()}


def is_span_intact(span: str, source: str, translation: str) -> bool:
    """Return whether `span` occurs in `translation` as often as in `source`, not counting parts of a longer span."""
    continuation = r"[A-Za-z\d\p{Emoji_Presentation}]"
    pattern = regex.compile(
        rf"(?<!{continuation}|\d[.,]){regex.escape(span)}(?!{continuation}|/|[.,]\d|-[A-Z\d]+\b)", cache_pattern=False
    )
    return len(pattern.findall(translation)) == len(pattern.findall(source))


def has_repetition(translation: str) -> bool:
    return bool(_REPETITION.search(translation))


def format_diagnostics_column(results: dict[str, DiagnosticResult]) -> dict[str, str]:
    """Return the pass rate of each test, by its title."""
    return {
        _TITLES[name]: f"{result['passed'] / result['total']:.1%} ({result['passed']:,} of {result['total']:,})"
        for name, result in results.items()
    }


def _insert_span(line: str, span: str, rng: random.Random) -> str:
    """Insert `span` after a random space-separated token, so that a leading tag stays first."""
    tokens = line.split(" ")
    tokens.insert(rng.randint(1, len(tokens)), span)
    return " ".join(tokens)


def _summarize_outcomes(outcomes: list[Outcome]) -> DiagnosticResult:
    failures = [{"source": source, "translation": text} for source, text, has_passed in outcomes if not has_passed]
    return {"passed": len(outcomes) - len(failures), "total": len(outcomes), "failures": failures[:_MAX_EXAMPLE_COUNT]}
