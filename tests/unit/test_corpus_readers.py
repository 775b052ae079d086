"""The corpus readers, against the standard library's CSV, JSON and XML writers."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.data.corpora import columns
from charnmt_plugin.data.corpora.corpus import Corpus
from charnmt_plugin.data.corpora.reader import LayoutOptions
from charnmt_plugin.errors import InputError

PAIRS = [("A dog runs.", "Ein Hund läuft."), ("Two men talk.", "Zwei Männer reden."), ("It is late.", "Es ist spät.")]
ROWS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lambda data: lzma.compress(data, preset=0)}

fragments = st.sampled_from([*"\",;|\t\n\\'<&#é猫😀\u2028\u00a0 ", "\r\n", '""', "e\u0301", "word", "NA", "12"])
sentences = st.builds(
    lambda before, after: "".join([*before, "x", *after]),
    st.lists(fragments, max_size=4),
    st.lists(fragments, max_size=4),
)
pair_lists = st.lists(st.tuples(sentences, sentences), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
compression_suffixes = st.sampled_from(list(COMPRESSORS))


@pytest.fixture(scope="module")
def read_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpora")

    def write_and_read(name, content, compression_suffix="", languages=("en", "de"), **options):
        path = directory / f"{name}{compression_suffix}"
        path.write_bytes(COMPRESSORS[compression_suffix](content.encode() if isinstance(content, str) else content))
        return [pair[1:] for pair in Corpus(str(path), languages, LayoutOptions(**options)).read_pairs()]

    return write_and_read


def normalize_pairs(pairs):
    def normalize_text(text):
        return " ".join(line.strip() for line in unicodedata.normalize("NFC", text).split("\n") if line.strip())

    return [tuple(map(normalize_text, pair)) for pair in pairs]


def format_tmx(body, doctype=""):
    return f'<?xml version="1.0"?>{doctype}\n<tmx version="1.4"><body>{body}</body></tmx>'


def format_unit(*tags_and_segments):
    return "<tu>{}</tu>".format(
        "".join(f'<tuv xml:lang="{tag}"><seg>{seg}</seg></tuv>' for tag, seg in tags_and_segments)
    )


@given(
    pairs=pair_lists,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    order=st.permutations(range(4)),
    title_rows=st.sampled_from([[], [["Corpus"]], [["Corpus", "", "", ""], [""] * 4], [["Exported", "today"]]]),
    empty_rows=st.sampled_from([[], [[]], [[""] * 4]]),
    encoding=encodings,
    suffix=compression_suffixes,
)
def test_table_from_a_csv_writer(
    read_corpus, pairs, delimiter, quoting, line_ending, order, title_rows, empty_rows, encoding, suffix
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=line_ending)
    writer.writerows(title_rows)
    for row in [("id", "en", "de", "note"), *((index, *pair, "ok") for index, pair in enumerate(PAIRS + pairs))]:
        writer.writerows([[row[index] for index in order], *empty_rows])
    name = "corpus.tsv" if delimiter == "\t" else "corpus.csv"
    assert read_corpus(name, text.getvalue().encode(encoding), suffix) == normalize_pairs(PAIRS + pairs)


@given(st.lists(st.tuples(*[st.sampled_from(['"Go, now', 'Stop."', '"No," he said.', '5" wide.', "Yes, sir."])] * 2)))
def test_quotes_in_an_unquoted_tsv_are_text(read_corpus, pairs):
    assert (
        read_corpus("corpus.tsv", ROWS + "".join(f"{source}\t{target}\n" for source, target in pairs)) == PAIRS + pairs
    )


@given(pair_lists, st.booleans(), st.booleans(), encodings, compression_suffixes)
def test_json_lines_from_a_json_writer(read_corpus, pairs, is_nested, ensure_ascii, encoding, suffix):
    records = [{"de": target, "en": source} for source, target in pairs]
    lines = [
        json.dumps({"id": index, **({"translation": record} if is_nested else record)}, ensure_ascii=ensure_ascii)
        for index, record in enumerate(records)
    ]
    assert read_corpus("corpus.jsonl", "\r\n\r\n".join(lines).encode(encoding), suffix) == normalize_pairs(pairs)


@given(pair_lists, st.permutations(range(3)), st.sampled_from(["utf-8", "utf-16", "iso-8859-1"]), compression_suffixes)
def test_tmx_from_an_xml_writer(read_corpus, pairs, order, encoding, suffix):
    root = ElementTree.Element("tmx")
    body = ElementTree.SubElement(root, "body")
    for source, target in pairs:
        unit = ElementTree.SubElement(body, "tu")
        for tag, text in ([("EN-US", source), ("de_DE", target), ("fr", "non")][index] for index in order):
            variant = ElementTree.SubElement(unit, "tuv", {"xml:lang": tag})
            ElementTree.SubElement(variant, "note").text = "checked"
            ElementTree.SubElement(variant, "seg").text = text
    assert read_corpus("corpus.tmx", ElementTree.tostring(root, encoding), suffix) == normalize_pairs(pairs)


@given(
    st.sampled_from(["corpus.csv", "corpus.tsv", "corpus.jsonl", "corpus.tmx"]),
    st.lists(st.sampled_from([*'",;\t\n\r\0{}[]:1', "en", "de", "x y", '"en"', '"de"', "<tu>", "</tu>", "\udcff"])),
)
def test_arbitrary_content_gives_single_line_pairs_or_an_input_error(read_corpus, name, parts):
    try:
        pairs = read_corpus(name, "".join(parts).encode(errors="surrogateescape"))
    except InputError as error:
        assert name in str(error)
    else:
        assert all(text == text.strip() and "\n" not in text for pair in pairs for text in pair)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{en}\t{de}"),
        ("", "1{index}\t{en}\t2{index}\t{de}"),
        ("", "{en}\t{de}\tCC-BY 2.0 (France) Attribution: tatoeba.org #{index}"),
        ("", "eng\tdeu\t{en}\t{de}"),
        ("My corpus\n\n", "{en}\t{de}\t\t"),
        ("Deutsch\tEnglish (US)\n", "{de}\t{en}"),
        ("sentence_deu_Latn\tsentence_eng_Latn\n", "{de}\t{en}"),
        ("Target text\tSource text\tsource_url\n", "{de}\t{en}"),
        ("source\tde\ten\n", "web\t{de}\t{en}"),
        ("sep=;\nen;de\n", "{en};{de}"),
        ("en, de\n", '"{en}", "{de}"'),
    ],
)
def test_common_table_layouts(read_corpus, header, row):
    rows = [row.format(index=index, en=source, de=target) for index, (source, target) in enumerate(PAIRS)]
    assert read_corpus("corpus.txt", header + "\n".join(rows)) == PAIRS


def test_headers_of_concatenated_files_are_skipped(read_corpus):
    assert read_corpus("corpus.tsv", f"\ufeffen\tde\n{ROWS}" * 3) == PAIRS * 3


def test_lines_that_end_in_cr_alone(read_corpus):
    assert read_corpus("corpus.tsv", ROWS.replace("\n", "\r")) == PAIRS


def test_excel_quotes_around_commas_are_removed_but_quotations_are_kept(read_corpus):
    assert read_corpus("corpus.tsv", f'{ROWS}"Yes, sir."\tJawohl.')[-1] == ("Yes, sir.", "Jawohl.")
    assert read_corpus("corpus.tsv", f'{ROWS}"Yes."\t"Ja."')[-1] == ('"Yes."', '"Ja."')


def test_numeric_id_column_is_not_indonesian(read_corpus):
    content = "id,English,Indonesian\n1,Good morning.,Selamat pagi.\n"
    assert read_corpus("corpus.csv", content, languages=("en", "id")) == [("Good morning.", "Selamat pagi.")]


def test_unlabeled_columns_are_ordered_by_language_identification(read_corpus):
    assert read_corpus("corpus.tsv", ROWS * 6, languages=("de", "en"))[0] == PAIRS[0][::-1]
    assert read_corpus("corpus.tsv", ROWS * 6, languages=("en", "de"))[0] == PAIRS[0]
    assert read_corpus("corpus.tsv", ROWS * 6, languages=("de", "en"), columns=("1", "2"))[0] == PAIRS[0]


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        ("a.tsv", "One.\tUn.\tEins.\n", "3: 'Eins.'. Pass --columns", {"columns": ("1", "3")}, [("One.", "Eins.")]),
        ("a.tsv", f"en\tfr\n{ROWS}", "1: 'en', 2: 'fr'", {"columns": ("en", "fr")}, PAIRS),
        ("a.tsv", f"Satz\tÜbersetzung\n{ROWS}", "may be a header", {"columns": ("Satz", "Übersetzung")}, PAIRS),
        ("a.tsv", f"Hi\tHallo\n{ROWS}", "pass --columns 1 2", {"columns": ("1", "2")}, [("Hi", "Hallo"), *PAIRS]),
        ("a.csv", "A, b;C, d\n", "could be ',' or ';'", {"delimiter": ";"}, [("A, b", "C, d")]),
        ("a.csv", 'en,de\n"a,A\nb",B\n', "quote in line 2", {"quoting": "none"}, [('"a', "A"), ('b"', "B")]),
        ("a.csv", 'en,de\n"a,A\nb",B\n', "quote in line 2", {"quoting": "csv"}, [("a,A b", "B")]),
        ("a.tsv", '"a""b"\tA.\n"c\tC.', "Line 2 of", {"quoting": "none"}, [('"a""b"', "A."), ('"c', "C.")]),
        ("a.jsonl", '{"q": "One.", "a": "Eins."}', "1: 'q', 2: 'a'", {"columns": ("q", "a")}, [("One.", "Eins.")]),
    ],
)
def test_ambiguous_file_is_rejected_until_an_option_resolves_it(read_corpus, name, content, message, options, expected):
    with pytest.raises(InputError) as error:
        read_corpus(name, content)
    assert message in str(error.value)
    assert read_corpus(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "en,de\nOne.,Eins.\nYes, sir.,Jawohl.\n", "Line 3 of .* has 3 cells, but the table has 2"),
        ("a.csv", "en,de,note\nOne.,Eins.,ok\nYes, sir.,Jawohl.,\n", "Line 3 of .* has 4 cells"),
        ("a.csv", 'en,de\n"One.,Eins.\nTwo.,Zwei.\n"Yes, sir.",Ja.\n"No, sir.",Nein.', "Line 2 of .* stray quote"),
        ("a.tsv", f"{ROWS}One\tEins\nund zwei\n", "Line 5 of .* has 1 of 2 cells"),
        (
            "a.tsv",
            "en\tde\tx\ty\n" + "a\tb\t1\t2\n" * 2 + "One\tEins\nund zwei\t1\t2\n",
            "Line 5 of .* has 3 of 4 cells",
        ),
        ("a.tsv", f"en\tde\n{ROWS}de\ten\n", "Line 5 of .* another column order"),
        ("a.tsv", ("en\tde\n" + "a\tb\n" * 5_000 + ROWS).encode("cp1252"), "Line 5,002 of .* is not UTF-8"),
        ("a.tsv", "lang\tsource\ttarget\n" + "en\ta.\tb.\nde\tc.\td.\n" * 2, "Column 1 of .* several languages"),
        ("a.tsv", "1\teng\tOne.\n2\teng\tTwo.\n", "Cannot tell which columns"),
        ("a.txt", "One sentence.\nAnother.\n", "only one column"),
        ("a.csv", "en,de\n", "no sentence pair"),
        ("a.csv.gz", gzip.compress(ROWS.encode(), mtime=0)[:-12], "Cannot read"),
        ("a.xlsx", "PK", "is not a .tsv, .csv, .jsonl or .tmx file"),
        ("a.json", '[{"en": "a", "de": "b"}]', "Line 1 of .* is not a JSON object"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "c", "de', "Line 2 of .* is not JSON"),
        ("a.jsonl", '{"en": "a", "de": ["b"]}', "'de' is .*, not a string"),
        ("a.jsonl", r'{"en": "a", "de": "\ud83d"}', "unpaired surrogate"),
        ("a.tmx", format_tmx(format_unit(("en", "a"), ("fr", "b"))), "Its languages are: en, fr"),
        ("a.tmx", format_tmx(format_unit(("en-US", "a"), ("en-GB", "b"), ("de", "c"))), "en-US or en-GB"),
        ("a.tmx", format_tmx(format_unit(("en", "a"), ("de", "b")))[:-3], "Line 2 of .* is not valid XML"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_malformed_file_is_rejected_with_its_cause(read_corpus, name, content, message):
    with pytest.raises(InputError, match=message):
        read_corpus(name, content)


def test_tmx_drops_native_markup_and_units_of_other_languages(read_corpus):
    marked_up = 'A <bpt i="1">&lt;b&gt;</bpt><hi>big</hi><ept i="1">&lt;/b&gt;</ept> dog<ph>{1}<sub>x</sub></ph>.'
    body = format_unit(("en", "Yes."), ("fr", "Oui.")) + format_unit(("en", marked_up), ("de", "Ein &amp; Hund."))
    assert read_corpus("corpus.tmx", format_tmx(body, '<!DOCTYPE tmx SYSTEM "tmx14.dtd">')) == [
        ("A big dog.", "Ein & Hund.")
    ]


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE tmx [<!ENTITY text SYSTEM "{directory}/text.txt">]>',
        '<!DOCTYPE tmx SYSTEM "{directory}/entities.dtd">',
        '<!DOCTYPE tmx [<!ENTITY % entities SYSTEM "{directory}/entities.dtd"> %entities;]>',
        '<!DOCTYPE tmx [<!ENTITY part "aaaa"><!ENTITY text "&part;&part;&part;&part;">]>',
    ],
)
def test_tmx_entities_are_never_expanded(read_corpus, tmp_path, doctype):
    (tmp_path / "text.txt").write_text("external")
    (tmp_path / "entities.dtd").write_text('<!ENTITY text "external">')
    content = format_tmx(format_unit(("en", "&text;"), ("de", "b")), doctype.format(directory=tmp_path))
    with pytest.raises(InputError, match="has the entity"):
        read_corpus("corpus.tmx", content)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("corpus.tsv", "%s\tDog %d.\tHund %d.\n"),
        ("corpus.jsonl", '{"to": "%s", "src": "Dog %d.", "tgt": "Hund %d."}\n'),
    ],
)
def test_other_language_pair_after_the_sampled_rows_is_rejected(read_corpus, monkeypatch, name, row):
    monkeypatch.setattr(columns, "_is_reversed", lambda *_: False)  # Loading the language identifier is slow.
    rows = "".join(row % ("de", index, index) for index in range(300))
    assert len(read_corpus(name, rows)) == 300
    with pytest.raises(InputError, match=r"line 301, .* several languages \(de, fr\)"):
        read_corpus(name, rows + row % ("fr", 0, 0))


def test_column_of_alphanumeric_ids_is_not_indonesian(read_corpus):
    content = "id,English,Indonesian\ns1,Good day.,Selamat siang.\nwiki-2,Thanks.,Terima kasih.\n"
    expected = [("Good day.", "Selamat siang."), ("Thanks.", "Terima kasih.")]
    assert read_corpus("corpus.csv", content, languages=("en", "id")) == expected
    assert read_corpus("corpus.csv", "en,id\nThanks.,Makasih.\n", languages=("en", "id")) == [("Thanks.", "Makasih.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("corpus.csv", "en,de,note\nYes, sir.,Ja.\nNo.,Nein.\nWhy?,Warum?\n", "Line 3 .* has 2 of 3 cells"),
        ("corpus.jsonl", '{"en": "A", "de": "B"}\n' * 200 + '{"src": "C", "tgt": "D"}\n', "Line 201 .* neither 'en'"),
    ],
)
def test_rows_with_another_layout_are_rejected(read_corpus, name, content, message):
    with pytest.raises(InputError, match=message):
        read_corpus(name, content)


@pytest.mark.parametrize(
    ("header", "codes"),
    [("src_lang\ttgt_lang\tsrc\ttgt\n", "de\ten"), ("tgt_lang\tsrc_lang\tsrc\ttgt\n", "en\tde"), ("", "de\ten")],
)
def test_language_code_columns_set_the_direction(read_corpus, header, codes):
    content = header + "".join(f"{codes}\t{german}\t{english}\n" for english, german in PAIRS)
    assert read_corpus("corpus.tsv", content) == PAIRS
    assert read_corpus("corpus.tsv", content, languages=("de", "en")) == [pair[::-1] for pair in PAIRS]


def test_sentence_that_spells_a_language_code_is_not_a_header(read_corpus):
    pairs = [("Hi.", "नमस्ते।"), ("Run!", "भागो!")]
    assert read_corpus("corpus.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs), languages=("en", "hi")) == pairs


@pytest.mark.parametrize("code", ["<ph>&lt;br/&gt;</ph>", '<ph type="lb"/>', " <ph>\\line </ph>"])
def test_tmx_line_break_code_separates_words(read_corpus, code):
    content = format_tmx(format_unit(("en", f"One{code}two"), ("de", "Ein<ph>&lt;b&gt;</ph>s")))
    assert read_corpus("corpus.tmx", content) == [("One two", "Eins")]
