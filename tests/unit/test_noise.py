import re
from collections import Counter

import pytest
from helpers.paths import SHARED_DATA, needs_shared_data
from hypothesis import given
from hypothesis import strategies as st

import charnmt_plugin
from charnmt_plugin.evaluation.noise import SYNTHETIC_NOISE_TYPES, add_noise, build_noise_function
from charnmt_plugin.evaluation.robustness import translate_distinct


def test_table_noise_is_case_sensitive_and_samples_variants_uniformly(tmp_path):
    (tmp_path / "table").write_bytes("\ufeffcat kat\r\n\r\ndon't dont\r\ncat\tcatt \r\n".encode())
    clean, partly_noisy, fully_noisy = add_noise(
        ["Cat, (cat) cats don't"] * 4000, build_noise_function(str(tmp_path / "table")), [0, 0.3, 1], 0
    )
    assert set(clean) == {"Cat, (cat) cats don't"}
    assert set(fully_noisy) == {"Cat, (kat) cats dont", "Cat, (catt) cats dont"}
    counts = Counter(line.split()[1] for line in partly_noisy)
    assert counts == pytest.approx({"(cat)": 2800, "(kat)": 600, "(catt)": 600}, abs=80)


@pytest.mark.parametrize(
    ("noise", "word", "variants"),
    [
        ("swap", "Hello", {"Hlelo"}),
        ("swap", "cat", set()),
        ("deletion", "Кошка", {"Кшка", "Кока", "Коша"}),
        ("deletion", "2024", set()),
        ("keyboard", "Qp", {"Wp", "Ap", "Qo", "Ql"}),
        ("keyboard", "я", {"ф", "ы", "ч"}),
    ],
)
def test_synthetic_noise(noise, word, variants):
    assert set(build_noise_function(noise)(word)) == variants


@given(st.lists(st.text("abéЖ猫\u0301 ,'-1"), max_size=4), st.sampled_from(SYNTHETIC_NOISE_TYPES), st.integers(0, 9))
def test_noise_is_seeded_and_preserves_spaces_and_digits(lines, noise, seed):
    clean, noisy = add_noise(lines, build_noise_function(noise), [0, 1], seed)
    assert clean == lines
    assert [noisy] == add_noise(lines, build_noise_function(noise), [1], seed)
    assert [re.findall("[ ,1]", line) for line in noisy] == [re.findall("[ ,1]", line) for line in lines]


@needs_shared_data
def test_published_noise_tables_are_parsed():
    assert "gherls" in build_noise_function(str(SHARED_DATA / "noise/en.natural"))("girls")
    assert set(build_noise_function("keyboard", str(SHARED_DATA / "noise/en.key"))("Q")) == set("12WSA")


def test_noise_sweep_translates_in_raw_mode(child):
    translator, lines = (
        charnmt_plugin.load(child / "child/checkpoint_last.pt"),
        ["42", "The tiger helps. The tiger helps."],
    )
    assert list(translate_distinct(translator, lines, {}).values()) == translator.translate(lines, raw=True)
