import pytest
from helpers.paths import PROJECT_ROOT
from helpers.study_files import (
    STUDY,
    write_study,
)
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.errors import InputError
from charnmt_plugin.study.config import read_study
from charnmt_plugin.study.stages import Plan
from charnmt_plugin.study.validation import validate_systems


def test_study_translates_in_raw_mode(work_directory, tmp_path):
    write_study(work_directory, tmp_path)
    for system in Plan(read_study(tmp_path / "study.toml"), tmp_path).systems.values():
        assert "--raw" in system.evaluations["translate"].command


@given(
    st.integers(0, STUDY.count("\n") - 1),
    st.sampled_from(["", "1", "-1", "1.5", "true", '""', "[]", "[[1]]", "{a = 1}"]),
)
def test_arbitrary_value_is_parsed_or_rejected_with_input_error(tmp_path_factory, line_index, value):
    text = STUDY.split("\n")
    text[line_index] = value and f"{text[line_index].strip('[]').partition(' = ')[0]} = {value}"
    (path := tmp_path_factory.getbasetemp() / "any.toml").write_text("\n".join(text))
    try:
        assert all(system.runs for system in read_study(path).systems)
    except InputError as error:
        assert "any.toml" in str(error)


def test_study_accepts_options_that_training_derives(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY.replace("lr = 1e-2", 'best-checkpoint-metric = "bleu"'))
    validate_systems(read_study(tmp_path / "study.toml"))


def test_child_inherits_architecture_and_false_unsets_a_flag(tmp_path):
    text = STUDY.replace("lr = 5e-3", "max-update = false").replace(
        "merges = 100\n[sys", 'merges = 9\narch = "a"\n[sys'
    )
    (tmp_path / "study.toml").write_text(text)
    (flags,) = read_study(tmp_path / "study.toml").systems[1].runs
    assert (flags["arch"], "max-update" in flags) == ("a", False)


@pytest.mark.parametrize("path", sorted((PROJECT_ROOT / "examples").glob("*/*.toml")), ids=lambda path: path.name)
def test_example_study_is_valid(path):
    study = read_study(path)
    validate_systems(study)
    assert len(study.systems) >= 2
