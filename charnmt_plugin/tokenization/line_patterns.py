"""Recognizers for the parts of a line that are not ordinary words: tags, URLs, spacing.

`charnmt export` copies this module, so it imports only other copied modules.
"""

from collections.abc import Collection, Sequence

import regex

from .sentence_splitting import CJK_CHARACTERS

# Soft hyphen, zero-width space, word joiner, BOM and bidirectional controls. ZWJ and ZWNJ are part of spelling.
INVISIBLE_CHARACTERS = r"\xad\u200b\u2060\ufeff\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
IRREGULAR_SPACING = regex.compile(rf"[^\S ]|[{INVISIBLE_CHARACTERS}]|  ")

_LANGUAGE_CODE = r"[a-z]{2,3}(?:[-_][A-Za-z]{2,4}){0,2}"
_LANGUAGE_TAG = regex.compile(rf"<2{_LANGUAGE_CODE}>|>>{_LANGUAGE_CODE}<<|__{_LANGUAGE_CODE}__")
_TAG = regex.compile(r"(<[^\s<>]++>|>>[^\s<>]++<<|__\w+?(?:-\w+?)?__|\[[^\s\[\]]++\]|[a-z]{2,3}_[A-Z][A-Za-z]+\b)\s*")

_LETTER = regex.compile(r"(?!\p{Extended_Pictographic})\p{L}")
_NON_WORD = regex.compile(
    r"""
      (?<! [\w.+-] ) (?:
          (?i: [a-z][a-z\d+.-]*+ :// | www\. | mailto: ) [^\s，。！？]++   # URL
        | [a-zA-Z\d_.+-]*+ @ [a-zA-Z\d_.-]++                            # E-mail address or user name
        | (?! [a-zA-Z] \. [a-z]{2} \.? (?! [\w/] ) )                     # Domain name, but not "p.ex"
          (?: [a-zA-Z\d-]++ \. (?= \w ) )++ (?: com|org|net|edu|gov|info|[a-z]{2} ) \b (?: / \S*+ )?
        | (?: ~ | \.\.? | / [\w.-]++ ) (?: / [\w.-]++ )++               # POSIX path
        | [A-Z] : \\ \S*+                                               # Windows path
        | \d{4}-\d\d-\d\d T [\d:.+-]++ Z?                               # ISO 8601 time
    )
    | \b \d{1,2} (?: (?: [:.] \d\d ){0,2} \s? (?i: [ap] \.? m ) | h (?: \d\d )? ) \b  # "10:30 PM", "12h30"
    | </? [a-zA-Z][a-zA-Z\d]*+ \s? /?>                                  # Markup
    | """
    + _LANGUAGE_TAG.pattern,
    regex.VERBOSE,
)
_CJK_CHARACTER = regex.compile(f"[{CJK_CHARACTERS}]")
_SPACE_AFTER_CJK = regex.compile(f"[{CJK_CHARACTERS}] ")


def has_words(text: str) -> bool:
    """Return whether `text` has a letter outside URLs, addresses, paths, times, markup and language tags."""
    return bool(_LETTER.search(_NON_WORD.sub("", text)))


def is_language_tag(tag: str) -> bool:
    return bool(_LANGUAGE_TAG.fullmatch(tag))


def find_leading_tags(line: str) -> list[str]:
    return [match[1] for match in iter(_TAG.scanner(line).match, None)]


def split_tags(line: str, known_tags: Collection[str] | None) -> tuple[str, str]:
    """Split `line` into its leading control tags, with their whitespace, and the remaining text.

    A tag in a conventional form (`<2de>`, `>>de<<`, `__de__`) need not be in `known_tags`, which comes from a sample,
    unless that is empty: then the model has no tags. `None` means that the training text is unknown.
    """
    end = 0
    if known_tags is None or known_tags:
        while (match := _TAG.match(line, end)) and (match[1] in (known_tags or ()) or is_language_tag(match[1])):
            end = match.end()
    return line[:end], line[end:]


def infer_sentence_separator(sentences: Sequence[str]) -> str:
    """Return no separator for Chinese or Japanese that is not word-segmented, and otherwise a space."""
    text = "".join(sentences)
    cjk_count = len(_CJK_CHARACTER.findall(text))
    # A CJK character carries about as much information as three letters of an alphabet.
    is_cjk = cjk_count > 0 and 4 * cjk_count > len(_LETTER.findall(text))
    return "" if is_cjk and len(_SPACE_AFTER_CJK.findall(text)) < 0.2 * cjk_count else " "
