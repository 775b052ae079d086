"""Conversion between uppercase text and its true casing.

`charnmt export` copies this module, so it imports only other copied modules.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")
_MAX_CASED_WORDS = 4_000
_LANGUAGES_WITH_DOTLESS_I = ("tr", "az")


def is_uppercase(text: str) -> bool:
    """Return whether `text` is all uppercase. An acronym among the letters of a caseless script is not."""
    if not text.replace("ß", "").isupper():
        return False
    uppercase_count = sum(map(str.isupper, text))
    return uppercase_count > 1 and uppercase_count > 0.8 * sum(map(str.isalpha, text))


def convert_to_uppercase(text: str, language: str) -> str:
    """Uppercase `text`. ß becomes ẞ, not SS, which would lose the spelling."""
    if language in _LANGUAGES_WITH_DOTLESS_I:
        text = text.replace("i", "İ")
    return unicodedata.normalize("NFC", text.replace("ß", "ẞ").upper())


def find_cased_words(sentences: Iterable[str]) -> tuple[str, ...]:
    """Return the frequent words whose most common mid-sentence form differs from `word.upper().lower()`."""
    counts = Counter(word for sentence in sentences for word in _WORD.findall(sentence)[1:])
    truecased_forms: dict[str, str] = {}
    for word, _ in counts.most_common():
        truecased_forms.setdefault(word.casefold(), word)
    return tuple(word for word in truecased_forms.values() if word != word.upper().lower())[:_MAX_CASED_WORDS]


class Truecaser:
    """Restores the true casing of an uppercase sentence."""

    def __init__(self, cased_words: Iterable[str], language: str, *, capitalizes_sentences: bool) -> None:
        self._truecased_forms = {word.casefold(): word for word in cased_words}
        if language == "en" and capitalizes_sentences:
            self._truecased_forms.setdefault("i", "I")
        self._language = language
        self._capitalizes_sentences = capitalizes_sentences

    def restore_case(self, sentence: str) -> str:
        if self._language in _LANGUAGES_WITH_DOTLESS_I:
            sentence = sentence.replace("I", "ı").replace("İ", "i")
        sentence = _WORD.sub(lambda word: self._truecased_forms.get(word[0].casefold(), word[0]), sentence.lower())
        if self._capitalizes_sentences:
            sentence = regex.sub(
                r"(?<=^\W*)\p{Ll}", lambda letter: convert_to_uppercase(letter[0], self._language), sentence, count=1
            )
        return sentence
