"""Language codes in the forms that corpora use, such as zh_CN, zh-TW, zho and zho_Hans."""

import re
from pathlib import Path

import langcodes


def normalize_language_code(code: str) -> str:
    """Return the shortest ISO 639 code of the language. Anything else, such as `target`, is returned unchanged."""
    if not langcodes.tag_is_valid(code):
        return code
    return langcodes.Language.get(code).prefer_macrolanguage().language or code


def get_script(code: str) -> str | None:
    """Return the ISO 15924 script that `code` names or implies, or None if it is not a language code."""
    return langcodes.Language.get(code).maximize().script if langcodes.tag_is_valid(code) else None


def infer_language_code(path: str) -> str | None:
    """Return the suffix of `path`, after any compression suffix, if it is a language code."""
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path)).suffix[1:]
    if re.fullmatch(r"[a-z]{2}-[a-z]{2}", suffix):  # A language pair, such as ja-de.
        return None
    # Most three-letter file extensions, such as txt and tgt, are also the ISO 639-3 code of some language.
    return suffix if len(normalize_language_code(suffix)) == 2 else None
