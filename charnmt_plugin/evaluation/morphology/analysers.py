"""The German and Czech morphological analysers, with their tags mapped to a common feature set."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from charnmt_plugin.errors import InputError, import_extra, make_missing_extra_error


@dataclass(frozen=True)
class Analysis:
    word_class: str  # noun, adjective, verb, pronoun, relative, preposition or other
    features: Mapping[str, set[str]]  # An ambiguous form has several values for one feature.
    parts: tuple[str, ...] = ()  # The constituents of a compound.


Analyser = Callable[[str], list[Analysis]]

LANGUAGES = ("de", "cs")


def load_analyser(language: str, path: str | None) -> Analyser:
    """Return a cached analyser for `language`. `path` is its automaton or dictionary; German has a default."""
    if language not in LANGUAGES:
        raise InputError(f"MorphEval scores translations into {' and '.join(LANGUAGES)}, not '{language}'.")
    if path and not Path(path).is_file():
        raise InputError(f"The analyser {path} is not a file. Check the path.")
    return cache(_load_smor(path) if language == "de" else _load_morphodita(path))


# German: SMOR's tags, as in Haus<NN>Arzt<+NN><Masc><Nom><Sg>, or DWDSmor's, as in Haus<#>arzt<NN><Masc><Nom><Sg>.

_SMOR_CLASSES = {"NN": "noun", "ADJ": "adjective", "V": "verb", "PPRO": "pronoun", "REL": "relative"}
_SMOR_FEATURES = {
    "gender": {"Masc": "masculine", "Fem": "feminine", "Neut": "neuter", "Pl": "plural"},  # Plurals mark no gender.
    "number": {"Sg": "singular", "Pl": "plural"},
    "case": {case: case for case in ("Nom", "Acc", "Dat", "Gen")},
    "person": {person: person for person in "123"},
    "tense": {"Pres": "present", "Past": "past", "Imp": "imperative"},
    "participle": {"Perf": "past", "PPast": "past"},
    "mood": {"Subj": "subjunctive"},
    "degree": {"Comp": "comparative", "Sup": "superlative"},
    "declension": {"St": "strong", "St/Mix": "strong"},
}
_COMPACT_MAGIC = b"c"


def _load_smor(path: str | None) -> Analyser:
    library = import_extra("sfst_transduce", "morpheval", "German MorphEval")
    if not path:
        package = find_spec("dwdsmor")  # Only its automaton is used.
        if not package or not package.origin:
            raise make_missing_extra_error("morpheval", "German MorphEval")
        path = str(Path(package.origin).with_name("automata") / "lemma.ca")
    with open(path, "rb") as file:
        if file.read(1) != _COMPACT_MAGIC or not path.endswith(".ca"):  # Other input crashes SFST.
            raise InputError(f"{path} is not a compact SFST automaton (.ca). Create one with fst-compact.")
    transducer = library.CompactTransducer(path)

    def analyse_word(word: str) -> list[Analysis]:
        readings: list[str] = next(filter(None, map(transducer.analyse, (word, word.lower(), word.capitalize()))), [])
        analyses = [parse_smor_analysis(reading) for reading in readings]
        # "es" could be the plural of the letter e, and "einen" a verb, but almost never is. "sein" often is one.
        is_function_word = word != "sein" and any(
            re.search(r"<\+?(ART|PPRO|POSS|DEM|REL)>", reading) or (len(word) <= 3 and "PREP" in reading)
            for reading in readings
        )
        return [
            analysis
            for analysis in analyses
            if not is_function_word or analysis.word_class not in ("noun", "verb", "adjective")
        ]

    return analyse_word


def parse_smor_analysis(reading: str) -> Analysis:
    """Parse one reading in the notation of SMOR or DWDSmor."""
    # The inflection tags start at the tag with a plus sign, or else are the trailing sequence of tags.
    stem, inflection = re.split(r"(?=<\+)" if "<+" in reading else r"(?=(?:<[^<>]*>)*$)", reading, maxsplit=1)
    word_class, *tags = re.findall(r"<\+?([^<>]*)>", inflection) or [""]
    if "UnmPers" in tags:  # DWDSmor tags a separated particle, such as "nach", as a verb.
        word_class = ""
    features = {name: {values[tag] for tag in tags if tag in values} for name, values in _SMOR_FEATURES.items()}
    parts = (re.sub(r"<~>.*|<[^<>]*>", "", part).lower() for part in re.split(r"<(?:#|NN|ADJ|V)>", stem))
    return Analysis(_SMOR_CLASSES.get(word_class, "other"), features, tuple(filter(None, parts)))


# Czech: the Prague positional tags, as in NNFS1-----A----. X is a wildcard.

_PRAGUE_CLASSES = {"N": "noun", "A": "adjective", "V": "verb", "R": "preposition", "P": "pronoun"}
_PRAGUE_RELATIVES = "149EJKQY"
_PRAGUE_PERSONAL = "5DHP"
_PRAGUE_FEATURES = {
    "gender": (2, {"masculine": "MIYTZX", "feminine": "FHQTX", "neuter": "NHQZX"}),
    "number": (3, {"singular": "SWX", "plural": "PDWX"}),
    "case": (4, {case: f"{case}X" for case in "1234567"}),
    "person": (7, {person: f"{person}X" for person in "123"}),
    "tense": (8, {"future": "FX", "present": "PHX", "past": "RHX"}),
    "degree": (9, {"comparative": "2", "superlative": "3"}),
    "polarity": (10, {"affirmative": "A", "negative": "N"}),
    "mood": (1, {"conditional": "c"}),
}


def _load_morphodita(path: str | None) -> Analyser:
    library = import_extra("ufal.morphodita", "morpheval", "Czech MorphEval")
    dictionary = path and library.Morpho.load(path)
    if not dictionary:
        cause = f"{path} is not one" if path else "the argument is missing"
        raise InputError(
            f"Czech MorphEval needs a MorphoDiTa dictionary (czech-morfflex-*.dict) as --analyser: {cause}."
        )

    def analyse_word(word: str) -> list[Analysis]:
        lemmas = library.TaggedLemmas()
        dictionary.analyze(word, dictionary.GUESSER, lemmas)
        return [_parse_prague_tag(lemma.tag.ljust(15, "-")) for lemma in lemmas]

    return analyse_word


def _parse_prague_tag(tag: str) -> Analysis:
    word_class = _PRAGUE_CLASSES.get(tag[0], "other")
    if word_class == "pronoun" and tag[1] not in _PRAGUE_PERSONAL:
        word_class = "relative" if tag[1] in _PRAGUE_RELATIVES else "other"
    features = {
        name: {value for value, letters in values.items() if tag[index] in letters}
        for name, (index, values) in _PRAGUE_FEATURES.items()
    }
    if tag[:2] != "Vc":
        features["mood"] = set()
    return Analysis(word_class, features)
