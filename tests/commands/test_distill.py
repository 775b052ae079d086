"""Sequence-level distillation: `charnmt distill`, and its stage in a study."""

import json
import shlex
import shutil

import pytest
from fairseq.data import Dictionary, data_utils
from helpers.commands import get_error_message, run_successful_command
from helpers.study_files import STUDY, write_study
from helpers.toy_task import read_text_lines

import charnmt_plugin
from charnmt_plugin.data.distillation import write_distilled_data_bin
from charnmt_plugin.data.training_text import TrainingText
from charnmt_plugin.errors import InputError
from charnmt_plugin.study.config import read_study
from charnmt_plugin.study.results import collect_results
from charnmt_plugin.study.stages import Plan
from charnmt_plugin.study.tables import build_sections

TEACHER = "parent/checkpoint_last.pt"


def read_training_pairs(data_bin):
    """Read the training set with upstream fairseq."""
    dictionary = Dictionary.load(str(data_bin / "dict.en.txt"))
    sides = (data_utils.load_indexed_dataset(f"{data_bin}/train.en-toy.{side}", dictionary) for side in ("en", "toy"))
    return list(zip(*([dictionary.string(line, "sentencepiece") for line in side] for side in sides), strict=True))


@pytest.mark.parametrize("flag", ["", "--keep-references"])
def test_distilled_targets_are_the_teachers_translations(parent, tmp_path, flag):
    # The references are wrong and the vocabulary is not the teacher's.
    sources = read_text_lines(parent / "corpus/test.en")
    references = read_text_lines(parent / "corpus/train.toy")[: len(sources)]
    for language, lines in (("en", sources), ("toy", references)):
        (tmp_path / f"text.{language}").write_text("\n".join(lines), encoding="utf-8")
    run_successful_command("charnmt prepare -s en -t toy --trainpref text --validpref text --destdir bin", tmp_path)
    result = run_successful_command(
        f"charnmt distill {parent / TEACHER} --data-bin bin --destdir new {flag} --json", tmp_path
    )
    expected = list(zip(sources, charnmt_plugin.load(parent / TEACHER).translate(sources), strict=True))
    expected += zip(sources, references, strict=True) if flag else []
    assert sorted(read_training_pairs(tmp_path / "new")) == sorted(expected)
    assert json.loads(result.stdout)["pairs"] == len(expected)
    old_files, new_files = (
        {path.name: path.read_bytes() for path in (tmp_path / name).glob("[cdv]*")} for name in ("bin", "new")
    )
    assert new_files == old_files


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--destdir bin --overwrite", "is the input data-bin"), ("--destdir . --overwrite", "contains bin")],
)
def test_distill_rejects_a_destination_that_would_lose_data(parent, tmp_path, flags, message):
    shutil.copytree(parent / "data-bin", tmp_path / "bin")
    assert message in get_error_message(f"charnmt distill {parent / TEACHER} --data-bin bin {flags}", tmp_path)


def test_study_trains_a_student_on_its_teachers_translations_and_reports_their_time(work_directory, tmp_path):
    text = STUDY.replace('parent = "subwords"', 'teacher = ["subwords", "subwords"]\nmax-update = 1')
    write_study(work_directory, tmp_path, text.replace('noise = "swap"', "diagnose = true\nbeam = 1"))
    study = read_study(tmp_path / "study.toml")
    plan = Plan(study, tmp_path)
    for stage in plan.stages:  # Forked, because the runner's new interpreters would take several times as long.
        (tmp_path / stage.directory).mkdir(parents=True)
        result = run_successful_command(shlex.join(stage.command), tmp_path)
        (tmp_path / stage.directory / "result.json").write_text(result.stdout)
        (tmp_path / stage.directory / "log.txt").write_text(result.log)
    (distillation,) = tmp_path.glob("stages/characters.distill-*")
    assert plan.systems["characters"].training[0].command[1] == f"stages/{distillation.name}/data-bin"

    report = collect_results(study, plan, tmp_path)
    teacher, student = report["systems"].values()
    expected_seconds = (
        teacher["training"][0]["seconds"] + json.loads((distillation / "result.json").read_text())["seconds"]
    )
    assert student["distillation"]["seconds"] == pytest.approx(expected_seconds)
    assert "distillation" not in teacher

    # The teacher has never seen a digit.
    training_words = set((tmp_path / "corpus/train.en").read_text().replace(".", "").split())
    assert teacher["diagnose"]["no_loop"]["total"] == len(training_words)
    (section,) = (section for section in build_sections(report) if section.key == "diagnostics")
    assert section.rows[1][:2] == ["Numbers copied", "0.0% (0 of 41)"]


def test_source_without_a_translation_keeps_its_reference(work_directory, tmp_path):
    pairs = read_training_pairs(work_directory / "data-bin")
    text, translations = TrainingText(work_directory / "data-bin", "toy", "en"), ["", "New."] * (len(pairs) // 2)
    write_distilled_data_bin(text, translations, tmp_path, keep_references=False, overwrite=False)
    expected = [(new or old, toy) for new, (old, toy) in zip(translations, pairs, strict=True)]
    assert sorted(read_training_pairs(tmp_path)) == sorted(expected)
    with pytest.raises(InputError, match="Pass --overwrite"):
        write_distilled_data_bin(text, translations, tmp_path, keep_references=False, overwrite=False)
