"""Matching of column names, JSON keys and TMX language tags to the requested languages."""

from collections.abc import Sequence
from functools import cache

import babel
import langcodes
import regex

from charnmt_plugin.tokenization.language_codes import get_script, normalize_language_code

_TEXT_WORDS = {"text", "texts", "sentence", "sentences", "segment", "words", "phrase"}
_SOURCE_WORDS = {"source", "src", "input", "original"}
_TARGET_WORDS = {"target", "tgt", "trg", "output", "translation", "translated", "reference"}
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_PARENTHESIS = regex.compile(r"\(.*\)")
_MAX_LABEL_CHARS = 50
_SENTENCE_ENDINGS = ".", "!", "?"


def find_language_labels(labels: Sequence[str], language: str) -> list[int]:
    """Return the indices of the labels equal to `language`, or else of those such as eng, en-US, text_en or English."""
    words = _split_words(language)
    labels = ["" if label.endswith(_SENTENCE_ENDINGS) else label for label in labels]  # "Hi." is not Hindi's code.
    exact_indices = [index for index, label in enumerate(labels) if _split_words(label) == words]
    return exact_indices or [index for index, label in enumerate(labels) if _matches_language(label, language)]


def find_role_labels(labels: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of labels such as source and target, if each role has exactly one."""
    roles = [set(_split_words(label)) - _TEXT_WORDS if label else None for label in labels]
    source_indices, target_indices = (
        [index for index, role in enumerate(roles) if role and role <= words]
        for words in (_SOURCE_WORDS, _TARGET_WORDS)
    )
    if not source_indices:  # For "text" and "translation".
        source_indices = [index for index, label in enumerate(labels) if label.casefold() in _TEXT_WORDS]
    return (source_indices[0], target_indices[0]) if len(source_indices) == len(target_indices) == 1 else None


def is_language_label(label: str) -> bool:
    """Return whether `label` is the code or the English name of a common language."""
    names = babel.Locale("en").languages
    return label.lower() in names or label.title() in names.values()


def _split_words(label: str) -> list[str]:
    return _WORD.findall(label.casefold())


def _matches_language(label: str, language: str) -> bool:
    if len(label) > _MAX_LABEL_CHARS:
        return False
    generic_words = _TEXT_WORDS | _SOURCE_WORDS | _TARGET_WORDS
    for variant in (label, _PARENTHESIS.sub("", label)):
        words = tuple(word for word in _split_words(variant) if word not in generic_words)
        if words and (words in _list_language_names(language) or _are_compatible_tags("-".join(words), language)):
            return True
    return False


@cache
def _list_language_names(language: str) -> set[tuple[str, ...]]:
    """Return the words of the code `language`, and of the language's name in English and in itself."""
    code = normalize_language_code(language)
    locales = [babel.Locale(locale) for locale in ("en", code) if babel.localedata.exists(locale)]
    names = [language, *(locale.languages.get(code, language) for locale in locales)]
    return {tuple(_split_words(name)) for name in names}


def _are_compatible_tags(first: str, second: str) -> bool:
    """Return whether two BCP 47 tags name one language, with no conflicting script or region."""
    if not all(tag.isascii() and langcodes.tag_is_valid(tag) for tag in (first, second)):
        return False
    if normalize_language_code(first) != normalize_language_code(second):
        return False
    tags = langcodes.Language.get(first), langcodes.Language.get(second)
    if all(tag.territory for tag in tags) and tags[0].territory != tags[1].territory:
        return False
    return not all(tag.script or tag.territory for tag in tags) or get_script(first) == get_script(second)
