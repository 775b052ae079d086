"""The rule that each MorphEval category applies to the translations of a base sentence and its variant."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from charnmt_plugin.evaluation.morphology.analysers import Analysis


@dataclass(frozen=True)
class Word:
    form: str  # In lower case.
    analyses: list[Analysis]
    is_new: bool  # More frequent here than in another translation of the group.


Sentence = list[Word]
# A rule returns None if the analyser found no word of the required class.
Rule = Callable[[Sentence, Sentence], bool | None]


def _get_analyses(words: Iterable[Word], word_class: str) -> list[Analysis]:
    return [analysis for word in words for analysis in word.analyses if analysis.word_class == word_class]


def _get_new_words(sentence: Sentence) -> Sentence:
    return [word for word in sentence if word.is_new]


def _get_feature_values(analyses: Iterable[Analysis], feature: str) -> set[str]:
    return {value for analysis in analyses for value in analysis.features.get(feature, ())}


def _check_agreement(left: list[Analysis], right: list[Analysis], feature: str) -> bool | None:
    """Return whether both sides share a value of `feature`. A side without the feature matches any value."""
    if not left or not right:
        return None
    left_values, right_values = _get_feature_values(left, feature), _get_feature_values(right, feature)
    return bool(left_values & right_values) or not left_values or not right_values


def _build_feature_rule(word_class: str, *readings: dict[str, str]) -> Rule:
    """Return a rule that passes if a new word of `word_class` has all the features of one of `readings`."""

    def check_features(_: Sentence, variant: Sentence) -> bool | None:
        analyses = _get_analyses(_get_new_words(variant), word_class)
        matches = (
            all(value in analysis.features[feature] for feature, value in reading.items())
            for analysis in analyses
            for reading in readings
        )
        return any(matches) if analyses else None

    return check_features


def _check_forward_agreement(
    first_class: str, later_class: str, feature: str, _: Sentence, variant: Sentence
) -> bool | None:
    """Check agreement between the new words of `first_class` and the subsequent words of `later_class`."""
    indices = (index for index, word in enumerate(variant) if word.is_new and _get_analyses([word], first_class))
    start = next(indices, len(variant))
    # With equal classes, only the first word is a controller, so that no word is compared with itself.
    controllers = variant[start : start + 1] if first_class == later_class else _get_new_words(variant)
    return _check_agreement(
        _get_analyses(controllers, first_class), _get_analyses(variant[start + 1 :], later_class), feature
    )


def _check_adjective_agreement(feature: str, _: Sentence, variant: Sentence) -> bool | None:
    return _check_agreement(
        _get_analyses(_get_new_words(variant), "adjective"), _get_analyses(_get_new_words(variant), "noun"), feature
    )


def _check_german_past(base: Sentence, variant: Sentence) -> bool | None:
    """Check for past tense. A participle counts only with an auxiliary: "besucht" alone is present tense."""
    readings = [{"tense": "past"}]
    auxiliaries = ("hab",), ("haben",), ("sei",), ("sein",)
    if any(analysis.parts in auxiliaries for analysis in _get_analyses(variant, "verb")):
        readings.append({"participle": "past"})
    return _build_feature_rule("verb", *readings)(base, variant)


def _check_german_future(_: Sentence, variant: Sentence) -> bool | None:
    if not _get_analyses(_get_new_words(variant), "verb"):
        return None
    return any(word.form.startswith("werd") or word.form == "wird" for word in _get_new_words(variant))


def _check_german_negation(_: Sentence, variant: Sentence) -> bool:
    return any(word.form.startswith("kein") or word.form == "nicht" for word in _get_new_words(variant))


def _check_compound_overlap(*sentences: Sentence) -> bool | None:
    base, variant = (
        {
            part
            for word in _get_new_words(sentence)
            for analysis in word.analyses
            if len(analysis.parts) > 1
            for part in analysis.parts
        }
        for sentence in sentences
    )
    return bool(base & variant) if base and variant else None


def _check_verb_position(*sentences: Sentence) -> bool | None:
    """Check that a verb is closer to the sentence end in the base than in the variant.

    Identical verbs are compared if there are any. Otherwise a sentence with two verbs would pass against itself.
    """
    base, variant = map(_get_verb_distances_to_end, sentences)
    if not base or not variant:
        return None
    if common_verbs := base.keys() & variant.keys():
        return any(base[verb] < variant[verb] for verb in common_verbs)
    return min(base.values()) < max(variant.values())


def _get_verb_distances_to_end(sentence: Sentence) -> dict[str, int]:
    words = [word for word in sentence if word.form.isalpha()]
    return {word.form: len(words) - index for index, word in enumerate(words) if _get_analyses([word], "verb")}


def _build_rule_per_feature(category: str, features: str, rule: Callable[..., bool | None]) -> dict[str, Rule]:
    return {f"{category}:{feature}": partial(rule, feature) for feature in features.split()}


_COMMON_RULES: dict[str, Rule] = {
    "past": _build_feature_rule("verb", {"tense": "past"}),
    "noun_number": _build_feature_rule("noun", {"number": "plural"}),
    "pron_plur": _build_feature_rule("pronoun", {"number": "plural"}),
    "comparative": _build_feature_rule("adjective", {"degree": "comparative"}),
    "superlative": _build_feature_rule("adjective", {"degree": "superlative"}),
    **_build_rule_per_feature("coordverb", "number person tense", partial(_check_forward_agreement, "verb", "verb")),
    **_build_rule_per_feature("coref", "gender", partial(_check_forward_agreement, "noun", "pronoun")),
    **_build_rule_per_feature("pron_relative", "gender number", partial(_check_forward_agreement, "noun", "relative")),
}
RULES: dict[str, dict[str, Rule]] = {
    "de": {
        **_COMMON_RULES,
        "past": _check_german_past,
        "future": _check_german_future,
        "negation": _check_german_negation,
        "conditional": _build_feature_rule("verb", {"tense": "past", "mood": "subjunctive"}),
        "adj_strong": _build_feature_rule("adjective", {"declension": "strong"}),
        "compounds_syns": _check_compound_overlap,
        "verb_position": _check_verb_position,
        **_build_rule_per_feature("pron2nouns", "gender number", _check_adjective_agreement),
    },
    "cs": {
        **_COMMON_RULES,
        # The present form of a perfective verb expresses the future.
        "future": _build_feature_rule("verb", {"tense": "future"}, {"tense": "present"}),
        "negation": _build_feature_rule("verb", {"polarity": "negative"}),
        "conditional": _build_feature_rule("verb", {"mood": "conditional"}),
        "pron_fem": _build_feature_rule("pronoun", {"gender": "feminine"}),
        "preposition": partial(_check_forward_agreement, "preposition", "noun", "case"),
        "pron2coord": partial(_check_forward_agreement, "noun", "noun", "case"),
        **_build_rule_per_feature("pron2nouns", "gender number case", _check_adjective_agreement),
    },
}
BIDIRECTIONAL_CATEGORIES = ("coref", "pron_relative", "preposition")  # The base is scored too.
REORDERING_CATEGORIES = ("verb_position",)  # The variant may differ only in word order.

# Each category's word class, and the features whose entropy is measured.
_COMMON_SYNONYM_CATEGORIES = {"syns_noun": ("noun", "case"), "syns_adj": ("adjective", "gender number")}
SYNONYM_CATEGORIES = {
    "de": {**_COMMON_SYNONYM_CATEGORIES, "syns_verb": ("verb", "number person tense")},
    "cs": {
        **_COMMON_SYNONYM_CATEGORIES,
        "syns_adj": ("adjective", "gender number case"),
        "syns_verb": ("verb", "number person tense polarity"),
    },
}


def compute_entropy(sentences: Sequence[Sentence], word_class: str, feature: str) -> float:
    """Return the normalized entropy of `feature` over the new words: 0 if all agree, and 1 if all differ.

    A sentence without a new word of `word_class` counts as a distinct value.
    """
    sentence_analyses = [_get_analyses(_get_new_words(sentence), word_class) for sentence in sentences]
    candidates = [_get_feature_values(analyses, feature) for analyses in sentence_analyses if analyses]
    frequencies = Counter(value for values in candidates for value in values)
    # An ambiguous word takes its most frequent value, and an unmarked word the most frequent value overall.
    selected_values = (
        max(sorted(values or frequencies), key=frequencies.__getitem__, default="") for values in candidates
    )
    sentence_count = len(sentences)
    counts = [*Counter(selected_values).values(), *[1] * (sentence_count - len(candidates))]
    return sum(count / sentence_count * math.log(sentence_count / count) for count in counts) / math.log(sentence_count)
