"""Finds the kinds of augmentation that would contradict a corpus, such as copying digits in a number normalizer."""

from collections.abc import Iterator, Sequence

import regex

from charnmt_plugin.data.augmentation.pair_editor import FINAL_PUNCTUATION
from charnmt_plugin.tokenization.casing import is_uppercase

_MIN_EVIDENCE_COUNT = 10  # A corpus with fewer instances of a feature does not contradict it.
_MIN_PRESERVED_FRACTION = 0.5
# The name of each type of span, its pattern, and the kinds whose spans can contain it.
_NATURAL_SPANS = (
    ("numbers", regex.compile(r"\d{2,}"), ("numbers", "codes", "urls")),
    ("codes", regex.compile(r"\b(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z\d]+\b"), ("codes",)),
    ("URLs", regex.compile(r"(?:https?://|www\.)[a-z\d.-]*[a-z]"), ("urls",)),
    ("emoji", regex.compile(r"\p{Emoji_Presentation}"), ("emoji",)),
)


def find_contradicted_kinds(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the reason against each kind that a sample of training `pairs` contradicts."""
    reasons: dict[str, str] = {}
    for kinds, description, is_preserved in _collect_evidence(pairs):
        if len(is_preserved) >= _MIN_EVIDENCE_COUNT and sum(is_preserved) < _MIN_PRESERVED_FRACTION * len(is_preserved):
            reasons = dict.fromkeys(kinds, f"{sum(is_preserved):,} of {len(is_preserved):,} {description}") | reasons
    return reasons


def _collect_evidence(pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[Sequence[str], str, list[bool]]]:
    """Yield the kinds that need a property, its description, and whether each instance in `pairs` has it."""
    yield ("uppercase", "title_case"), "sources have a capital", [source != source.lower() for source, _ in pairs]
    # A target in a script without case is unchanged by `upper`, and needs no capital.
    yield (
        ("uppercase",),
        "targets have a capital",
        [target != target.lower() for _, target in pairs if target != target.upper()],
    )
    yield (
        ("uppercase",),
        "uppercase sources have an uppercase target",
        [not any(map(str.islower, target.replace("ß", ""))) for source, target in pairs if is_uppercase(source)],
    )
    yield (
        ("punctuation",),
        "sources without final punctuation have a target without it",
        [not FINAL_PUNCTUATION.search(target) for source, target in pairs if source[-1:].isalnum()],
    )
    for name, pattern, kinds in _NATURAL_SPANS:
        is_copied = [span in target for source, target in pairs for span in pattern.findall(source)]
        yield kinds, f"{name} are copied to the target", is_copied
