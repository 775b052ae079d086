"""The document rules and the statistics that enable them, without a model."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.data.synthetic_corpus import generate_sentence_pairs
from charnmt_plugin.data.text_statistics import TextStatistics
from charnmt_plugin.decoding.document_rules import DocumentRules, Segment, SegmentedLines
from charnmt_plugin.fileio.text_reader import normalize_line
from charnmt_plugin.tokenization.sentence_splitting import split_sentences

PAIRS = generate_sentence_pairs(400, seed=1)
FRAGMENTS = [*"aB .!?\"'„“)»,;:/@_<>4ß猫。។།။ℹ🙂\xa0\xad\u200b\t\u0301"]
FRAGMENTS += ["the dog", "THE", "Prof.", "<2de>", ". ", "www."]
LINES = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


def build_rules(pairs=None, languages=("en", "de"), max_length=200):
    """Build the rules from the statistics of `pairs`, or from empty statistics if `pairs` is None."""
    statistics = TextStatistics.from_sentence_pairs(*zip(*pairs, strict=True), languages) if pairs else TextStatistics()
    assert TextStatistics.from_state(json.loads(json.dumps(statistics.get_state()))) == statistics
    return DocumentRules(statistics, LengthStatistics(max_length, max_length), languages)


def translate_line(rules, line, model="[{}]".format):
    """Translate `line` with `model`. The default brackets each segment, which distinguishes it from copied text."""
    segmented = SegmentedLines([line], rules)
    outputs = [model(source) for source in segmented.sources]
    (translation,), _ = segmented.join_outputs(outputs, [False] * len(outputs))
    return translation


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "a dog runs. |a cat sleeps! |why? |nobody knows"),
        ("en", "a dog runs . |a cat sleeps ."),
        ("en", 'Prof. Lee met J. K. Doe at Ft. Knox. |"Why?" he asked. |It cost 3.50, e.g. at www.a.org/b?c=1.'),
        ("en", '"The dog runs. |The cat sleeps." |"It\'s late," she said.'),
        ("en", "<b>Hello.</b> Open Main.Java now... or later."),
        ("en", "The boy is Ed. |A dog runs on the grass. |Hello, Ann. |The dog runs."),
        ("en", "We chose plan B. |They met M. Dalli at 5 p.m. on Monday."),
        ("en", "I saw a dog. |then it ran. |it was big."),
        ("de", "Sie ist 25. |Er ist 30. |Das Spiel endete 3 zu 1. |Die Fans jubeln."),
        ("de", "Im 19. und 20. Jahrhundert feierte er seinen 43. Geburtstag. |Er ging Montag, 21. Oktober."),
        ("cs", "Přišel 3. května. |Je mu 25. |On jde."),
        ("ru", "Писатель Э. Уилсон платит 15 шек. в день. |Это был кот. |он спал."),
        ("src", "The dog runs. |The cat sleeps."),
        ("de", "Prof. Dr. Kern kam zum 6. Treffen. |„Geh heim.“ |Er ging."),
        ("fr", "Il salue M. Roux. |« Tu viens ? » |Elle sourit."),
        ("ru", "«Ты где?» - спросил он. |Она молчала."),
        ("el", "Τι κάνεις; |Καλά είμαι."),
        ("zh", "他说：“来了。”|她走了！|“好。”"),
        ("ja", "「行こう。」と言った。|はい。"),
        ("hi", "वह आया। |मैं गया।"),
        ("ur", "یہ کتاب ہے۔ |وہ قلم ہے۔"),
        ("hy", "Սա գիրք է։ |Դա գրիչ է։"),
        ("km", "ខ្ញុំទៅ។ |ឆ្កែ ឆ្មា ។ល។ មក។"),
        ("am", "እሱ መጣ። |እሷ ሄደች፣ ከዚያ መጣች፡፡ |ሰላም"),
        ("bo", "ང་འགྲོ། |ཁོ་ཡོང་། །|ང་ཡིན།"),
        ("my", "သူလာသည်၊ ကျွန်တော်၏ စာ။ |ကောင်းသည်။"),
        ("th", "ผมเกิด พ.ศ. 2500 ครับ"),
    ],
)
def test_sentence_boundaries(language, text):
    expected = text.split("|")
    assert split_sentences("".join(expected), language) == expected
    assert SegmentedLines(["".join(expected)], build_rules(None, (language, "de"))).sources == [
        sentence.strip() for sentence in expected
    ]


@given(LINES | st.text(), st.sampled_from(["en", "de", "el", "my", "zh", ""]))
@example("One.\n\nTwo. Three", "en")
def test_sentences_concatenate_to_the_line(line, language):
    assert "".join(split_sentences(line, language)) == line


@given(LINES.map(normalize_line), st.integers(1, 60))
def test_segments_keep_every_letter_and_digit_in_order(line, max_length):
    def extract_alphanumerics(text):
        return [
            character for character in normalize_line(text.casefold()) if character.isascii() and character.isalnum()
        ]

    line = line.replace("\u0301", "")
    segments = build_rules(PAIRS[:3], max_length=max_length).split_line(line)
    assert extract_alphanumerics("".join(segment.text for segment in segments)) == extract_alphanumerics(line)
    assert all(0 < len(segment.text) <= 1.25 * max_length for segment in segments if not segment.is_copied)


@pytest.mark.parametrize("language", ["en", "el", "hy"])
def test_fast_path_agrees_with_the_full_rules(language):
    rules = build_rules(None, (language, "de"))
    lines = [
        normalize_line(f"{start}{middle}{end}") for start in FRAGMENTS for middle in FRAGMENTS for end in ("", " Go.")
    ]
    fast_path_lines = list(filter(rules.supports_fast_path, lines))
    assert 100 < len(fast_path_lines) < len(lines) / 2
    assert [rules.split_line(line) for line in fast_path_lines] == [[Segment(line)] for line in fast_path_lines]
    assert all(rules.supports_fast_path(source) for source, _ in PAIRS)


@pytest.mark.parametrize("pairs", [None, PAIRS], ids=["no statistics", "sentence pairs"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A dog runs. A cat sleeps.", "[A dog runs.] [A cat sleeps.]"),
        ("A dog runs. 🙂", "[A dog runs.] 🙂"),
        ("1. Feed the dog.", "1. [Feed the dog.]"),
        ("Dogs in snow A cat sleeps. Go from A to B.", "[Dogs in snow] [A cat sleeps.] [Go from A to B.]"),
        ("See https://example.org/a.", "[See https://example.org/a.]"),
        ("THE DOG AND I RUN. NO!", "[THE DOG AND I RUN.] [NO!]"),
        ("A\xa0dog  \u2009runs\tho\xadme\u200b.", "[A dog runs home.]"),
        ("می\u200cروم", "[می\u200cروم]"),
        ("", ""),
    ],
)
def test_default_rules_segment_and_normalize_the_line(pairs, line, expected):
    assert translate_line(build_rules(pairs), line) == expected


@pytest.mark.parametrize(
    "line",
    [
        *("42", "---", "🙂", "ℹ️", "1   2\xa03", "https://example.org/Über?a=1", "www.example.de", "example.org/a"),
        *("jo.doe@example.de", "10.0.0.1", "00:01:02,500 --> 00:01:04,000", "2031-01-02T03:04Z", "<br/>", "\u200b"),
        *(
            "bbc.co.uk",
            "example.de",
            "Example.com",
            "example.de.",
            "t.co/a",
            "/usr/bin/env",
            "~/notes.txt",
            r"C:\Users\jo",
        ),
        *("10:30 PM", "10:30 p.m.", "9am-5pm", "12h30"),
    ],
)
def test_wordless_line_is_copied(line):
    assert translate_line(build_rules(PAIRS), line) == line


@pytest.mark.parametrize(
    "line",
    [
        "Hello",
        "Hello.",
        "Hello.World",
        "Hello.world",
        "and/or",
        "/help",
        "p.ex.",
        "PM",
        "10 amps",
        "12 hours",
        "At 10:30 PM",
    ],
)
def test_short_line_with_a_word_is_translated(line):
    assert translate_line(build_rules(PAIRS), line) == f"[{line}]"


def test_line_with_only_a_tag_is_not_passed_to_the_model():
    # Prefixing every line of a document with a control tag must keep its blank lines blank.
    tagged = build_rules([(f"<2de> {source}", target) for source, target in PAIRS])
    assert translate_line(tagged, "<2de>") == translate_line(build_rules(), "<2de>") == ""
    # For a model without control tags, it is markup.
    assert translate_line(build_rules(PAIRS), "<2de>") == "<2de>"


def test_wordless_line_is_translated_if_training_targets_rewrite_its_category():
    standalone = build_rules([*PAIRS, *[("42", "forty-two")] * 10])
    in_sentences = build_rules([*PAIRS, *[("I see 2 dogs.", "I see two dogs.")] * 10])
    one_misaligned_pair = build_rules([*PAIRS, ("42", "Gromu parna.")])
    dates = build_rules([*PAIRS, *[("1/2/2031", "2031-01-02")] * 10])
    morse = build_rules([*PAIRS, *[("... --- ...", "SOS")] * 10])
    assert (translate_line(dates, "17"), translate_line(dates, "---")) == ("[17]", "---")
    assert (translate_line(morse, "17"), translate_line(morse, "---")) == ("17", "[---]")
    assert translate_line(standalone, "17") == translate_line(in_sentences, "17") == "[17]"
    assert (translate_line(in_sentences, "---"), translate_line(one_misaligned_pair, "17")) == ("---", "17")


def test_paragraph_model_receives_runs_of_sentences_up_to_its_typical_length():
    rules = build_rules([(f"{source} {source}", f"{target} {target}") for source, target in PAIRS], max_length=25)
    assert translate_line(rules, "Dogs run. Cats sleep.") == "[Dogs run. Cats sleep.]"
    assert translate_line(rules, "Dogs run. Cats sleep. Birds sing.") == "[Dogs run. Cats sleep.] [Birds sing.]"


def test_uppercase_input_is_truecased_and_its_output_is_uppercased():
    rules = build_rules([("Ein Hund mag die große Straße.", "A dog likes the big street.")], ("de", "de"))
    model = {"„Die große Straße mag ein Hund.“": "Straße", "Ja.": "ja"}.__getitem__
    assert translate_line(rules, "„DIE GROSSE STRASSE MAG EIN HUND.“ JA.", model) == "STRAẞE JA"
    turkish = build_rules(None, ("tr", "tr"))
    assert translate_line(turkish, "İKİ KIZ", {"İki kız": "iki kız"}.__getitem__) == "İKİ KIZ"
    assert translate_line(build_rules(None, ("zh", "en")), "CNN报道", {"CNN报道": "CNN says"}.get) == "CNN says"


def test_uppercase_input_is_unchanged_for_a_model_trained_on_uppercase():
    rules = build_rules([(source.upper(), source) for source, _ in PAIRS])
    assert translate_line(rules, "THE DOG RUNS.", {"THE DOG RUNS.": "The dog runs."}.get) == "The dog runs."


def test_truecaser_receives_lowercase_and_chooses_the_casing():
    rules = build_rules([(source.lower(), source) for source, _ in PAIRS])
    assert translate_line(rules, "THE DOG AND I.", {"the dog and i.": "The dog and I."}.get) == "The dog and I."


@pytest.mark.parametrize("spacing", ["\xa0", "  ", "\t", "\xad", "\u200b"])
def test_only_spacing_absent_from_the_training_data_is_normalized(spacing):
    rules = build_rules([(source.replace(" ", spacing, 1), target) for source, target in PAIRS])
    assert translate_line(rules, f"The{spacing}dog\u202fruns.") == f"[The{spacing}dog runs.]"


def test_leading_tags_are_repeated_only_if_they_control_the_model():
    tagged = build_rules([(f"<2de> <formal> {source}", target) for source, target in PAIRS])
    markup = build_rules([(f"<b> {source}", f"<b> {target}") for source, target in PAIRS])
    assert translate_line(tagged, "<2fr> <formal> Go on. Stop.") == "[<2fr> <formal> Go on.] [<2fr> <formal> Stop.]"
    assert translate_line(tagged, "<2de> 42") == "42"
    subtitles = build_rules([*PAIRS, *[("[Music]", "[Musik]")] * 10])
    assert translate_line(subtitles, "[Music]", {"[Music]": "[Musik]"}.get) == "[Musik]"
    assert translate_line(markup, "<b> Go on. Stop.") == "[<b> Go on.] [Stop.]"
    assert translate_line(build_rules(PAIRS), "<2de> Go on. Stop.") == "[<2de> Go on.] [Stop.]"
    assert translate_line(build_rules(), ">>deu<< Go on. Stop.") == "[>>deu<< Go on.] [>>deu<< Stop.]"
    assert translate_line(build_rules(max_length=12), "<2de> one two three four") == (
        "[<2de> one two] [<2de> three four]"
    )


@pytest.mark.parametrize(
    ("target", "separator"),
    [
        ("狗在跑。", ""),
        ("犬が走る。", ""),
        ("狗 在 跑 。", " "),
        ("หมาวิ่ง", " "),
        ("개가 달린다.", " "),
        ("Er läuft.", " "),
    ],
)
@pytest.mark.parametrize("has_statistics", [False, True])
def test_sentence_separator_follows_the_target_script(target, separator, has_statistics):
    rules = build_rules([("The dog runs.", target)] * 20 if has_statistics else None, ("en", "tgt"))
    assert translate_line(rules, "Dogs run. Cats run.", lambda _: target) == target + separator + target


def test_spaces_between_chinese_training_sentences_are_kept():
    rules = build_rules([("The dog runs fast.", "这只狗在跑。 它跑得很快。")] * 20, ("en", "zh"))
    assert translate_line(rules, "Dogs run. Cats run.", lambda _: "狗在跑。") == "狗在跑。 狗在跑。"
