"""A synthetic language pair that a tiny model learns in seconds.

The source is a subset of English. The target puts adjectives after nouns, makes them agree, and ends on the verb.
"""

import random
from pathlib import Path

SOURCE, TARGET = "en", "toy"

_NOUNS = {
    "farmer": "bodu",
    "teacher": "lirna",
    "rabbit": "kupi",
    "doctor": "sälo",
    "tiger": "gromu",
    "painter": "tevi",
    "monkey": "zaba",
    "sailor": "noke",
}
_ADJECTIVES = {"small": "miko", "hungry": "rasha", "clever": "vüne", "yellow": "jolu", "sleepy": "dampa"}
_VERBS = {"follow": "hest", "greet": "falk", "visit": "wend", "help": "parn", "admire": "yalt"}


def generate_sentence_pairs(pair_count: int, seed: int, *, with_objects: bool = True) -> list[tuple[str, str]]:
    """Generate `pair_count` distinct pairs. The language has 46,080 sentences with an object, and 480 without."""
    rng = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < pair_count:
        (subject, toy_subject, is_plural), (patient, toy_patient, _) = (
            _generate_noun_phrase(rng),
            _generate_noun_phrase(rng),
        )
        verb, toy_verb = rng.choice(list(_VERBS.items()))
        source_object, target_object = (f" {patient}", f" {toy_patient}") if with_objects else ("", "")
        source = f"{subject.capitalize()} {verb}{'' if is_plural else 's'}{source_object}."
        pairs[source] = f"{toy_subject.capitalize()}{target_object} {toy_verb}{'in' if is_plural else 'a'}."
    return list(pairs.items())


def _generate_noun_phrase(rng: random.Random) -> tuple[str, str, bool]:
    """Return a random noun phrase in the source and target languages, and whether it is plural."""
    noun, adjective, is_plural = rng.choice(list(_NOUNS)), rng.choice([None, *_ADJECTIVES]), rng.random() < 0.5
    toy_words = [_NOUNS[noun], *([_ADJECTIVES[adjective]] if adjective else [])]
    source = " ".join(filter(None, ["some" if is_plural else "the", adjective, f"{noun}s" if is_plural else noun]))
    return source, " ".join(f"{word}n" if is_plural else word for word in toy_words), is_plural


def write_corpus(directory: Path, sizes: dict[str, int], *, with_objects: bool = True) -> None:
    """Write SPLIT.en and SPLIT.toy for each split in `sizes`. The splits are disjoint."""
    directory.mkdir(parents=True, exist_ok=True)
    pairs = generate_sentence_pairs(sum(sizes.values()), seed=0, with_objects=with_objects)
    for split, size in sizes.items():
        split_pairs, pairs = pairs[:size], pairs[size:]
        for side, language in enumerate((SOURCE, TARGET)):
            text = "".join(f"{pair[side]}\n" for pair in split_pairs)
            (directory / f"{split}.{language}").write_text(text, encoding="utf-8")


def add_swap_typo(line: str, rng: random.Random) -> str:
    """Swap two different adjacent letters inside a word."""
    indices = [
        index
        for index in range(1, len(line) - 2)
        if line[index - 1 : index + 3].isalpha() and line[index] != line[index + 1]
    ]
    index = rng.choice(indices)
    return line[:index] + line[index + 1] + line[index] + line[index + 2 :]
