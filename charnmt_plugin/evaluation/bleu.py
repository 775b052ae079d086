"""sacrebleu's BLEU, with the tokenizer that a language needs."""

import shlex
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import regex

from charnmt_plugin.errors import InputError, build_install_command
from charnmt_plugin.tokenization.language_codes import get_script

if TYPE_CHECKING:
    from sacrebleu.metrics import BLEU

# By ISO 15924 code. Each of these scripts is written without spaces between words.
_CHARACTER_TOKENIZED_SCRIPTS = ("Khmr", "Lana", "Laoo", "Mymr", "Tale", "Talu", "Tavt", "Thai", "Tibt", "Yiii")
_TOKENIZER_BY_SCRIPT: dict[str | None, str] = {
    **dict.fromkeys(("Hani", "Hans", "Hant"), "zh"),
    **dict.fromkeys(("Hira", "Jpan", "Kana"), "ja-mecab"),
    **dict.fromkeys(("Hang", "Kore"), "ko-mecab"),
    **dict.fromkeys(_CHARACTER_TOKENIZED_SCRIPTS, "char"),
}
MAX_SAMPLE_LINES = 200
_MIN_KANA_FRACTION = 0.1  # A fraction of all letters. Chinese text may quote a Japanese name.


def build_bleu(
    language: str, references: Sequence[Sequence[str]] | None = None, *, cache_references: bool = True
) -> "BLEU":
    """Build the metric. Unless the code `language` implies a special tokenizer, the script of `references` decides."""
    from sacrebleu.metrics import BLEU

    tokenizer = _TOKENIZER_BY_SCRIPT.get(get_script(language)) or _infer_tokenizer(references or [])
    cached_references = mask_blank_references(references) if references and cache_references else None
    try:
        return BLEU(references=cached_references, tokenize=tokenizer)
    except RuntimeError:  # Japanese and Korean need an optional MeCab dependency.
        command = shlex.join(build_install_command([f"sacrebleu[{tokenizer.removesuffix('-mecab')}]"]))
        raise InputError(f"BLEU for this text needs sacrebleu's {tokenizer} tokenizer. Run: {command}") from None


def group_references(references: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return each segment's references. A blank one is missing; a segment with no other keeps one empty reference."""
    return [[line for line in segment if line.strip()] or [""] for segment in zip(*references, strict=True)]


def mask_blank_references(references: Sequence[Sequence[str]]) -> list[Any]:
    """Return `references` in sacrebleu's layout, where None (absent from its annotations) marks a missing one."""
    return list(zip_longest(*group_references(references)))


def _infer_tokenizer(references: Sequence[Sequence[str]]) -> str:
    """Return the name of the sacrebleu tokenizer for the dominant script of `references`."""
    lines = [line for reference in references for line in reference if line]
    sample = "".join(lines[:: len(lines) // MAX_SAMPLE_LINES + 1])

    def count_letters(*scripts: str) -> int:
        return len(regex.findall("|".join(rf"\p{{Script={script}}}" for script in scripts), sample))

    letter_count = len(regex.findall(r"[\p{L}\p{M}]", sample))
    if count_letters("Hani", "Hira", "Kana") > letter_count / 2:
        return "ja-mecab" if count_letters("Hira", "Kana") > letter_count * _MIN_KANA_FRACTION else "zh"
    return "char" if count_letters(*_CHARACTER_TOKENIZED_SCRIPTS) > letter_count / 2 else "13a"
