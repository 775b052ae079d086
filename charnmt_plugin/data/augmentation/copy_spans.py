"""Random spans that a translation must copy: numbers, codes, URLs and emoji."""

import random
import re
from collections.abc import Callable
from string import ascii_lowercase, ascii_uppercase, digits

_DIGIT_COUNTS = (2, 2, 3, 3, 4, 4, 4, 5, 5, 6, 7)  # Translators often spell out a single digit.
_URL_PREFIXES = ("https://", "http://", "https://www.", "www.")
_TOP_LEVEL_DOMAINS = ("com", "com", "org", "net", "edu", "io", "de", "fr", "co.uk")
_EMOJI_RANGES = (range(0x1F345, 0x1F37D), range(0x1F400, 0x1F43F), range(0x1F600, 0x1F650), range(0x1F680, 0x1F6A5))
_EMOJI = [chr(code_point) for code_points in _EMOJI_RANGES for code_point in code_points]
_ASCII_WORD = re.compile(r"\b[a-z]{3,10}\b")


def _generate_number(line: str, rng: random.Random) -> str:
    digit_count = rng.choice(_DIGIT_COUNTS)
    return str(rng.randrange(10 ** (digit_count - 1), 10**digit_count))


def _generate_code(line: str, rng: random.Random) -> str:
    """Return alternating groups of letters and digits, such as `B52` or `7-XK-0419`."""
    letters = ascii_uppercase if rng.random() < 0.8 else ascii_lowercase
    group_types = rng.sample([(letters, 3), (digits, 4)], 2) * 2  # Each has an alphabet and a maximum length.
    groups = (
        "".join(rng.choices(alphabet, k=rng.randint(1, max_length)))
        for alphabet, max_length in group_types[: rng.randint(2, 4)]
    )
    return rng.choice(("", "-")).join(groups)


def _generate_url(line: str, rng: random.Random) -> str:
    """Return a URL whose parts are random letters, or words of `line`, which must stay untranslated there."""
    words = _ASCII_WORD.findall(line.lower())

    def generate_name() -> str:
        is_word = words and rng.random() < 0.5
        return rng.choice(words) if is_word else "".join(rng.choices(ascii_lowercase, k=rng.randint(3, 7)))

    path = [generate_name() if rng.random() < 0.7 else _generate_number(line, rng) for _ in range(rng.randrange(3))]
    return "/".join([f"{rng.choice(_URL_PREFIXES)}{generate_name()}.{rng.choice(_TOP_LEVEL_DOMAINS)}", *path])


def _generate_emoji(line: str, rng: random.Random) -> str:
    return "".join(rng.choices(_EMOJI, k=rng.choice((1, 1, 1, 2))))


# Each generator takes the source line that will contain its span.
SPAN_GENERATORS: dict[str, Callable[[str, random.Random], str]] = {
    "numbers": _generate_number,
    "codes": _generate_code,
    "urls": _generate_url,
    "emoji": _generate_emoji,
}
