"""Each category has translations that must pass and ones that must fail. They are model-labelled."""

import math

import pytest
from helpers.czech_dictionary import write_dictionary

from charnmt_plugin.evaluation.morphology.analysers import load_analyser, parse_smor_analysis
from charnmt_plugin.evaluation.morphology.rules import BIDIRECTIONAL_CATEGORIES, RULES, SYNONYM_CATEGORIES
from charnmt_plugin.evaluation.morphology.suite import Suite

# The base sentence, a correct variant and an incorrect variant.
PAIRS = {
    "de": {
        "past": "Sie besuchen uns. | Er hat uns besucht. | Er besucht uns.",
        "future": "Er kommt. | Er wird kommen. | Er kam.",
        "conditional": "Er kommt. | Er käme. | Er kam.",
        "negation": "Er kommt. | Er kommt nicht. | Er kommt oft.",
        "noun_number": "Da ist das Haus. | Da sind Häuser. | Es gibt ein Kind.",
        "pron_plur": "Ich helfe ihm. | Ich helfe ihnen. | Ich helfe dir.",
        "comparative": "Es ist groß. | Es ist größer. | Es ist klein.",
        "superlative": "Das große Haus | Das größte Haus | Das größere Haus",
        "adj_strong": "Mit dem guten Wein | Mit gutem Wein | Der Wein ist gut",
        "coordverb:number": "Er singt und spielt. | Wir singen und spielen. | Wir sangen und spielst.",
        "coordverb:person": "Er singt und spielt. | Du singst und spielst. | Du singst und ging.",
        "coordverb:tense": "Er singt und spielt. | Er sang und spielte. | Ein Mann sang und spielt.",
        "pron2nouns:gender": "Ich helfe ihm. | Ich helfe gutem Mann. | Ich helfe gutem Frau.",
        "pron2nouns:number": "Ich helfe ihm. | Ich helfe gutem Mann. | Ich helfe gutem Häusern.",
        "coref:gender": "Der Hund kam, ich sah ihn. | Die Katze kam, ich sah sie. | Die Katze kam, ich sah es.",
        "pron_relative:gender": "Hund, den ich sah | Katze, die ich sah | Katze, den ich sah",
        "pron_relative:number": "Hund, den ich sah | Kinder, denen ich half | Kinder, dem ich half",
        "compounds_syns": "Der Hausarzt kam. | Der Kinderarzt kam. | Der Schulbus kam.",
        "verb_position": "dass er nach Berlin kommt | er kommt nach Berlin | er nach Berlin kommt",
    },
    "cs": {
        "past": "On zpívá. | On zpíval. | On hraje.",
        "future": "Vidím psa. | Budu vidět psa. | Viděl psa.",
        "conditional": "Vidím psa. | Viděl bych psa. | Viděl psa.",
        "negation": "Vidím psa. | Nevidím psa. | Slyším psa.",
        "noun_number": "Vidím psa. | Vidím psy. | Vidím kočku.",
        "pron_plur": "On vidí. | Oni vidí. | Ona vidí.",
        "pron_fem": "Vidím ho. | Vidím ji. | On vidí ho.",
        "comparative": "Pes je velký. | Pes je větší. | Pes je největší.",
        "superlative": "Pes je velký. | Pes je největší. | Pes je větší.",
        "coordverb:number": "Zpívá a hraje. | Zpíváme a hrajeme. | Zpíváme a hraje.",
        "coordverb:person": "Zpívá a hraje. | Zpíváme a hrajeme. | Zpívám a hraje.",
        "coordverb:tense": "Zpívá a hraje. | Zpíval a hrál. | Zpíval a hraje.",
        "pron2nouns:gender": "Vidím ho. | Vidím velkou kočku. | Vidím velkého kočku.",
        "pron2nouns:number": "Vidím ho. | Vidím velkého psa. | Vidím velkými psem.",
        "pron2nouns:case": "Vidím ho. | Vidím velkého psa. | Vidím velkým psa.",
        "pron2coord": "Vidím je. | Vidím psa a kočku. | Vidím psa a kočce.",
        "coref:gender": "Mám psa, vidím ho. | Mám kočku, vidím ji. | Mám kočku, vidím ho.",
        "pron_relative:gender": "Mám psa, který zpívá. | Mám kočku, která zpívá. | Mám kočku, který zpívá.",
        "pron_relative:number": "Mám psa, který zpívá. | Mám psy, kteří vidí. | Mám psy, který zpívá.",
        "preposition": "Zpívá s psem. | Zpívá k psovi. | Zpívá k psem.",
    },
}


@pytest.fixture(scope="module")
def dictionary_path(tmp_path_factory):
    write_dictionary(path := tmp_path_factory.mktemp("czech") / "small.dict")
    return path


@pytest.fixture
def score_group(dictionary_path, tmp_path):
    def score_one_group(language, category, translations):
        (tmp_path / "text").write_text("\n".join(translations), encoding="utf-8")
        (tmp_path / "info").write_text(f"7 {category}\n" * len(translations))
        analyse = load_analyser(language, str(dictionary_path) if language == "cs" else None)
        suite = Suite(tmp_path / "text", tmp_path / "info", language)
        return suite.score({line: line for line in translations}, analyse)

    return score_one_group


@pytest.mark.parametrize(("language", "category"), [(language, name) for language in RULES for name in RULES[language]])
def test_rule_passes_only_the_correct_variant(score_group, language, category):
    base, correct, incorrect = PAIRS[language][category].split(" | ")
    rows = [
        score_group(language, category, [base, variant])["categories"][category]
        for variant in (correct, incorrect, base)
    ]
    is_bidirectional = category.startswith(BIDIRECTIONAL_CATEGORIES)  # The base is then scored too, and it passes.
    expected = [(2, 2), (1, 2), (0, 2)] if is_bidirectional else [(1, 1), (0, 1), (0, 1)]
    assert [(row["passed"], row["scored"]) for row in rows] == expected


@pytest.mark.parametrize(("language", "scored"), [("de", 0), ("cs", 1)])
def test_unknown_word_is_excluded_in_german_and_fails_in_czech(score_group, language, scored):
    row = score_group(language, "past", ["x", "qqqq"])["categories"]["past"]
    assert (row["passed"], row["scored"], row["left_out"]) == (0, scored, 1 - scored)


# Five translations whose new words agree in every feature, and a word that differs from them in all.
GROUPS = {
    ("de", "syns_noun"): "Hauses Kindes Mannes Hundes Baumes | Häusern",
    ("de", "syns_adj"): "gutem kleinem altem neuem großem | qqqq",
    ("de", "syns_verb"): "gehst kommst singst spielst siehst | gingen",
    ("cs", "syns_noun"): "kočku dům knihu auto kočky | psem",
    ("cs", "syns_adj"): "velkou malou starou novou bílou | qqqq",
    ("cs", "syns_verb"): "vidím slyším zpívám mám čtu | qqqq",
}


@pytest.mark.parametrize(
    ("language", "category"),
    [(language, name) for language in SYNONYM_CATEGORIES for name in SYNONYM_CATEGORIES[language]],
)
def test_entropy_is_zero_only_if_all_synonyms_agree(score_group, language, category):
    *agreeing, _, outlier = GROUPS[language, category].split()
    feature_count = len(SYNONYM_CATEGORIES[language][category][1].split())
    assert list(score_group(language, category, agreeing)["entropy"].values()) == [0] * feature_count
    expected_entropy = -(0.8 * math.log(0.8) + 0.2 * math.log(0.2)) / math.log(5)
    assert list(score_group(language, category, [*agreeing[:4], outlier])["entropy"].values()) == pytest.approx(
        [expected_entropy] * feature_count
    )


def test_smor_notation_is_parsed():
    analysis = parse_smor_analysis("<CAP>Haus<NN>Arzt<+NN><Masc><Nom><Sg>")
    assert (analysis.word_class, analysis.parts, analysis.features["gender"]) == (
        "noun",
        ("haus", "arzt"),
        {"masculine"},
    )
