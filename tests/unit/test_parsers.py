"""charnmt's own parsers: valid files round-trip, and corrupt files raise `InputError` or parse."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers.paths import PROJECT_ROOT
from hypothesis import example, given
from hypothesis import strategies as st

from charnmt_plugin.data.data_bin import read_dictionary
from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.contrastive import read_contrastive_pairs
from charnmt_plugin.evaluation.morphology.suite import Suite
from charnmt_plugin.evaluation.noise import add_noise, build_noise_function, read_noise_table
from charnmt_plugin.fileio.text_reader import read_lines
from charnmt_plugin.study.config import read_study
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe, read_codes
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import Vocabulary

WORDS = st.text("abßЖ猫'@#/<", min_size=1, max_size=5)
FILE_STYLES = st.tuples(st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n"]), st.booleans())
CORRUPTION_BYTES = [b"", b" ", b"\n", b"\r", b"\t", b"\0", b"\xff", *b'" [ ] = : -1 [] {} true'.split()]
CORRUPTIONS = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 12), st.sampled_from(CORRUPTION_BYTES) | st.text(max_size=3).map(str.encode)
    ),
    min_size=1,
    max_size=4,
)


@contextmanager
def create_temporary_file(content):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "input").write_bytes(content)
        yield Path(directory, "input")


def write_temporary_lines(lines, style):
    bom, newline, has_final_newline = style
    return create_temporary_file((bom + newline.join(lines) + (newline if has_final_newline else "")).encode())


@given(st.lists(st.tuples(WORDS, WORDS).map(" ".join), min_size=1), FILE_STYLES)
def test_codes_are_read_as_written(merges, style):
    with write_temporary_lines(["#version: 0.2", *merges], style) as path:
        assert read_codes(path) == ["#version: 0.2", *merges]


@given(st.lists(WORDS, min_size=1), FILE_STYLES)
def test_dictionary_is_read_as_written(tokens, style):
    with write_temporary_lines([f"{token} 7" for token in tokens] + [" "], style) as path:
        assert read_dictionary(path) == [*SPECIAL_TOKENS, *tokens]


@given(st.dictionaries(WORDS, st.lists(WORDS, min_size=1), min_size=1), st.sampled_from([" ", "\t", "  "]), FILE_STYLES)
def test_noise_table_is_read_as_written(table, separator, style):
    with write_temporary_lines([separator.join([word, *typos]) for word, typos in table.items()], style) as path:
        assert read_noise_table(path) == table


@given(st.lists(st.sampled_from([("past", 2), ("negation:x", 2), ("syns_verb", 5)]), min_size=1), FILE_STYLES)
def test_morpheval_suite_is_grouped_as_written(groups, style):
    labels = [f"{index} {label}" for index, (label, size) in enumerate(groups) for _ in range(size)]
    with write_temporary_lines([*labels, " ", ""], style) as path:
        actual = Suite(path, path, "de").groups
    assert [(group.category, len(group.line_indices)) for group in actual] == [
        (label.partition(":")[0], size) for label, size in groups
    ]


@given(
    st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=3), min_size=1, max_size=4), st.randoms(), FILE_STYLES
)
def test_study_systems_are_sorted_topologically(merge_counts, rng, style):
    systems = [f"s{index}.merges = {merges}" for index, merges in enumerate(merge_counts)]
    systems += [f's{index}.parent = "s{index - 1}"' for index in range(1, len(merge_counts))]
    rng.shuffle(systems)
    data = [f'{key} = "x"' for key in ("source", "target", "train", "valid", "test")]
    with write_temporary_lines(["[data]", *data, "[systems]", *systems], style) as path:
        assert [[run["merges"] for run in system.runs] for system in read_study(path).systems] == merge_counts


def read_and_apply_codes(path):
    tokenizer = SubwordNmtBpe(read_codes(path), [*SPECIAL_TOKENS, "the", "t@@", "h@@", "e", "th@@"], "@@")
    Vocabulary(tokenizer, 0).split_table(*Vocabulary(tokenizer, tokenizer.merges).encode(["the thee"]))


CONTRASTIVE_ENTRIES = [{"source": "a", "reference": "b", "errors": [{"type": "c", "contrastive": "d"}]}]
READERS = {
    "text": (lambda path: list(read_lines(path)), "Ein Hund läuft.\n\nZwei.\n"),
    "codes": (read_and_apply_codes, "#version: 0.2\nt h\nth e</w>\n"),
    "dictionary": (read_dictionary, "the 5\nt@@ 3\n"),
    "noise": (lambda path: add_noise(["the cat"], build_noise_function(str(path)), [1], 0), "the teh hte\ncat kat\n"),
    "morpheval": (lambda path: Suite(path, path, "de"), "1 past\n1 past\n2 negation:x\n2 negation:x\n"),
    "contrastive": (read_contrastive_pairs, json.dumps(CONTRASTIVE_ENTRIES)),
    "study": (read_study, (PROJECT_ROOT / "examples/multi30k/study.toml").read_text("utf-8")),
}


@pytest.mark.parametrize("name", READERS)
@given(CORRUPTIONS)
@example([(0.0, 9, b"\r")])
def test_corrupt_file_parses_or_raises_input_error_with_its_path(name, corruptions):
    read, sample = READERS[name]
    content = sample.encode()
    with create_temporary_file(content) as path:
        read(path)
    for relative_offset, length, replacement in corruptions:
        start = int(relative_offset * len(content))
        content = content[:start] + replacement + content[start + length :]
    with create_temporary_file(content) as path:
        try:
            read(path)
        except InputError as error:
            assert str(path) in str(error)
