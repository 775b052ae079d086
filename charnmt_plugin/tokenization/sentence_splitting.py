"""Sentence splitting: sentencex proposes boundaries, and script-specific rules add and remove some.

`charnmt export` copies this module, so it imports only other copied modules.
"""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise

import regex
import sentencex

CJK_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}"
_TERMINATORS = r"\p{Sentence_Terminal}…។៕།༎፡"
_LANGUAGE_TERMINATORS = {"el": ";", "hy": ":"}  # ASCII substitutes for the Greek question mark and Armenian full stop.
_QUOTES = "\"'“”„‟‘’‚«»‹›「」『』"
_CLOSER = rf"[{_QUOTES})\]]"

# sentencex never splits inside a quotation, but a sentence-level model needs that too, so quotes are masked.
_QUOTE = regex.compile(rf"(?!(?<=\w)['’]\w)[{_QUOTES}]")
# Khmer (except ។ល។, "etc."), Ethiopic and Tibetan terminators, which sentencex misses.
_SCRIPT_TERMINATOR = regex.compile(r"(?<!។ល)[។៕](?!ល។)|[።፧]|፡፡|[།༎]++(?:\s*+[།༎])*+")
# The text between a terminator and the next sentence. CJK has no space, so only unambiguous closing marks count.
_SENTENCE_GAP = regex.compile(rf"(?<=[。！？])[”’」』）)]*+\s*|{_CLOSER}*+(?:\s[»›”\"](?=\s|$))?\s*")
# Forms that cannot be ordinary words: "н.э.", or a Cyrillic unit after a number, as in "15 шек."
_ABBREVIATION = r"\b (?: \p{L} \. \p{L} | \d+ \s \p{Cyrillic}{1,3} ) \."
# Matches at the start of a proposed sentence that continues the previous one.
_CONTINUATION = rf"""
      (?<= [.;:] {_CLOSER}* )                                    # No space: "End.A", "<b>Hi.</b>"
    | (?<= [!?…] {_CLOSER}* ) (?! [{CJK_CHARACTERS}] )
    | (?= [-–—]? \s? \p{{Ll}} )                                  # Lower case, in cased text, that follows
      (?<= \p{{Lu}} .{{0,300}} (?: {_CLOSER} | \.\. | … | {_ABBREVIATION} ) \s+ )  # a quote or an abbreviation
    | (?<= [」』] ) [とっ]                                       # The Japanese quotative particle
    | (?<= \p{{Thai}} \. \s+ )                                   # Thai uses periods only in abbreviations.
    | (?<= \p{{Myanmar}} (?<! ။ ) \s* )                          # Burmese commas and particles
    | [,;:\p{{Sentence_Terminal}}] (?! \w )
"""
# A missed boundary can make the model omit a sentence, so each language-specific rule also matches the context.
# sentencex recognizes English initials. Elsewhere the next word must have 4 or more letters, unlike most articles.
_AFTER_INITIAL = r"(?<= (?: ^ | [\s(.-] ) \p{Lu} \. \s+ ) \p{Lu} (?: \. | \p{L}{3} )"
_AFTER_ENGLISH_ABBREVIATION = r"(?<= \b Ft \. \s+ )"
_LOWERCASE_AFTER_ORDINAL = r"(?<= \s \d{1,2} \. \s+ ) \p{Ll}"
# German capitalizes nouns, so an ordinal needs a determiner or preposition before it, or a month after it.
_AFTER_GERMAN_ORDINAL = r"""
    (?<= \b (?i: d(?:e[mnrs]|ie|as) | am|im|an|ins|vom|zum|zur|beim | (?:[dms]?ein|ihr|unser|jed|dies)e[mnrs]? )
         \s (?: \d{1,2} \. \s (?: und|bis|oder ) \s )? \d{1,2} \. \s+ )
    | (?<= \s \d{1,2} \. \s+ )
      (?: Januar|Februar|März|April|Mai|Ju[nl]i|August|September|Oktober|November|Dezember ) \b
"""
_LANGUAGES_WITH_ORDINAL_PERIOD = frozenset(
    ("bs", "cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "nb", "nn", "no", "pl", "sk", "sl", "sr", "tr")
)
# A capitalized English article between lowercase words, except where "A" is a label, as in "from A to B".
_MISSING_PERIOD = regex.compile(
    r"""
    (?<= [ ] [a-z]{2,} [ ] )
    (?<! \b (?: an|the|of|from|in|between|vitamin|type|grade|class|plan|triple|letter ) [ ] )
    (?= (?: An?|The ) [ ] (?! (?: and|or|to|in|is|was|that|for ) \b ) [a-z]{2} )
    """,
    regex.VERBOSE,
)


def get_terminator_class(language: str) -> str:
    """Return the body of a `regex` character class with every character that can end a sentence."""
    return _TERMINATORS + _LANGUAGE_TERMINATORS.get(language, "")


def split_sentences(line: str, language: str) -> list[str]:
    """Split `line` into sentences that keep their trailing whitespace, so their concatenation is `line`.

    `language` is an ISO 639-1 code. sentencex applies English abbreviations to a code that it does not know.
    """
    gaps = (_SENTENCE_GAP.match(line, offset) for offset in _find_terminator_ends(line, language))
    starts = sorted({gap.end() for gap in gaps if gap})
    continuation = _compile_continuation_pattern(language)
    boundaries = [start for start in starts if 0 < start < len(line) and not continuation.match(line, start)]
    return [line[start:end] for start, end in pairwise([0, *boundaries, len(line)])]


def split_at_missing_periods(sentence: str, language: str) -> list[str]:
    """Split where a sentence seems to lack its final period, as a caption or headline does. Only English has a rule."""
    return _MISSING_PERIOD.split(sentence) if language == "en" else [sentence]


@cache
def _compile_continuation_pattern(language: str) -> regex.Pattern[str]:
    patterns = [_CONTINUATION, _AFTER_ENGLISH_ABBREVIATION if language == "en" else _AFTER_INITIAL]
    if language in _LANGUAGES_WITH_ORDINAL_PERIOD:
        patterns.append(_LOWERCASE_AFTER_ORDINAL)
    if language == "de":
        patterns.append(_AFTER_GERMAN_ORDINAL)
    return regex.compile("|".join(patterns), regex.VERBOSE)


@cache
def _compile_terminator_lookbehind(language: str) -> regex.Pattern[str]:
    return regex.compile(rf"(?<=[{get_terminator_class(language)}]{_CLOSER}*)")


def _find_terminator_ends(line: str, language: str) -> Iterator[int]:
    sentences = sentencex.segment(language, _QUOTE.sub(" ", line))[:-1]
    for sentence, end in zip(sentences, accumulate(map(len, sentences)), strict=True):
        offset = end - len(sentence) + len(sentence.rstrip())
        if _compile_terminator_lookbehind(language).match(line, offset):  # sentencex has a few more, such as ";".
            yield offset
    for terminator in _SCRIPT_TERMINATOR.finditer(line):
        yield terminator.end()
