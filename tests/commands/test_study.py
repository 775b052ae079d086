import fcntl
import io
import json
import os
import re
import shutil
import signal
from contextlib import chdir, redirect_stdout, suppress
from functools import partial
from html.parser import HTMLParser

import pytest
import sacrebleu
import torch
from helpers.commands import get_error_message, run_command, run_successful_command
from helpers.study_files import (
    MARKUP_LINE,
    STUDY,
    install_mock_commands,
    signal_when_file_exists,
    terminate_during_slurm_job,
    write_study,
)
from helpers.toy_task import read_text_lines
from markdown_it import MarkdownIt

from charnmt_plugin.cli import main
from charnmt_plugin.study.child_processes import ChildGroup
from charnmt_plugin.study.config import read_study
from charnmt_plugin.study.runner import run_stage
from charnmt_plugin.study.stages import Plan


def run_in_process(directory, *flags):
    """Run `charnmt study` in this process, which has already imported fairseq, and return its standard output."""
    with chdir(directory), redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as stdout:
        main(["study", "study.toml", *flags])
    return stdout.buffer.getvalue().decode()


def get_commands(result):
    return [line.removeprefix("$ ") for line in result.stdout.splitlines() if line.startswith("$ ")]


def read_untimed_report(directory):
    report = json.loads((directory / "runs/study/report/report.json").read_text())
    report["tables"] = [table for table in report["tables"] if table["title"] != "Size and speed"]
    for system in report["systems"].values():
        del system["translate"]["seconds"]
        for training in system["training"]:
            del training["seconds"], training["sentences_per_second"]
    return report


@pytest.fixture(scope="module")
def finished_study(work_directory, tmp_path_factory):
    write_study(work_directory, directory := tmp_path_factory.mktemp("study"))
    planned = run_in_process(directory, "--dry-run").splitlines()[2:]
    assert not (directory / "runs").exists()
    executed = get_commands(run_successful_command("charnmt study study.toml --jobs 2", directory))
    assert sorted(executed) == sorted(planned)
    return directory


class HtmlContentParser(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.add(text)


@pytest.mark.xdist_group("study")
class TestFinishedStudy:
    def test_report_scores_and_differences_match_sacrebleu(self, finished_study):
        systems = read_untimed_report(finished_study)["systems"]
        references = [read_text_lines(finished_study / "corpus/test.toy")]
        scores = {}
        for name, system in systems.items():
            (path,) = finished_study.glob(f"runs/study/stages/{name}.translate-*/test.txt")
            scores[name] = sacrebleu.corpus_bleu(read_text_lines(path), references).score
            assert system["quality"]["bleu"]["score"] == scores[name] == system["robustness"]["systems"][0]["bleu"][0]
        difference = systems["characters"]["quality"]["bleu"]["from_parent"]["difference"]
        assert difference == scores["characters"] - scores["subwords"] != 0
        assert [run["updates"] for run in systems["characters"]["training"]] == [60, 60]

    def test_report_escapes_markup_in_every_format(self, finished_study):
        page, markdown, latex = (
            (finished_study / f"runs/study/report/report.{suffix}").read_text() for suffix in ("html", "md", "tex")
        )
        cells = {
            cell for table in read_untimed_report(finished_study)["tables"] for row in table["rows"] for cell in row
        }
        assert MARKUP_LINE in cells
        for parsed in (HtmlContentParser(page), HtmlContentParser(MarkdownIt().enable("table").render(markdown))):
            assert cells - {""} | {"<b>Toy</b> & 100%"} <= parsed.texts
            assert not parsed.tags & {"script", "b", "em", "code"}
        assert all(source.startswith("data:") for source in re.findall(r'src="(.*?)"', page))
        assert r"\$x\$ \textbackslash{}input\{f\} 5\% \#1" in latex

    @pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reductions are not bitwise deterministic")
    def test_resume_after_sigkill_gives_the_same_report(self, finished_study, tmp_path):
        shutil.copytree(
            finished_study, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("characters.train-*", "report")
        )
        fault = partial(signal_when_file_exists, "runs/study/stages/characters.train-*/checkpoint2.pt", signal.SIGKILL)
        assert (
            run_command("charnmt study study.toml --jobs 1", tmp_path, inject_fault=fault).exit_code == -signal.SIGKILL
        )
        assert not list(tmp_path.glob("runs/study/stages/characters.*/stage.json"))
        assert len(list(tmp_path.glob("runs/study/outdated/characters.*/stage.json"))) == 3
        (training,) = [
            line
            for line in get_commands(run_successful_command("charnmt study study.toml --jobs 2", tmp_path))
            if "fairseq" in line
        ]
        assert "Loaded checkpoint" in (tmp_path / "runs/study" / training.split()[-1] / "log.txt").read_text()
        assert read_untimed_report(tmp_path) == read_untimed_report(finished_study)

    @pytest.mark.parametrize(
        ("path", "old", "new", "expected_commands"),
        [
            ("study.toml", "systems.characters", "systems.renamed", ""),
            ("study.toml", '"swap"', '"deletion"', "robustness robustness"),
            ("study.toml", "lr = 5e-3", "lr = 4e-3", "fairseq-train average translate robustness"),
            ("corpus/test.en", "tiger", "lion", "translate robustness " * 2),
            ("corpus/train.en", "tiger", "lion", "prepare " + "fairseq-train average translate robustness " * 2),
        ],
    )
    def test_change_invalidates_only_dependent_stages(
        self, finished_study, tmp_path, path, old, new, expected_commands
    ):
        directory = shutil.copytree(finished_study, tmp_path / "moved")
        (directory / path).write_text((directory / path).read_text().replace(old, new))
        planned = run_in_process(directory, "--dry-run").splitlines()
        pending_commands = [line.removeprefix("charnmt ").split()[0] for line in planned[2:] if line[0] != "#"]
        assert pending_commands == expected_commands.split()
        new_directories = [name for name in planned[1].split()[2:] if not (directory / "runs/study" / name).exists()]
        assert len(new_directories) == len(pending_commands)

    def test_deleted_training_invalidates_downstream_stages(self, finished_study, tmp_path):
        directory = shutil.copytree(
            finished_study, tmp_path / "moved", ignore=shutil.ignore_patterns("characters.train-*")
        )
        planned = run_in_process(directory, "--dry-run").splitlines()[2:]
        assert [line[0] != "#" for line in planned] == [False] * 5 + [True] * 4

    def test_slurm_section_submits_stages_as_jobs(self, finished_study, tmp_path):
        directory = shutil.copytree(finished_study, tmp_path / "moved")
        (directory / "study.toml").write_text(f'{STUDY}[slurm]\npartition = "p"\ntime = 9')
        shutil.rmtree(next(directory.glob("runs/study/stages/characters.translate-*")))
        scripts = {
            "sbatch": 'grep -q partition=p "$1" || exit\nSLURM_JOB_ID=$$ bash -c "$(<"$1")" &>/dev/null &\necho job $$',
            "srun": 'while [ "$1" != -P ]; do python=$1; shift; done; exec "$python" "$@"',
            "sacct": "true",
        }
        result = run_command(
            "charnmt study study.toml", directory, inject_fault=partial(install_mock_commands, scripts)
        )
        assert result.exit_code == 0, result.log
        assert len(list(directory.glob("runs/study/slurm/*/*_result.pkl"))) == 1
        assert read_untimed_report(directory) == read_untimed_report(finished_study)


def test_sigterm_stops_the_running_stage(work_directory, tmp_path):
    write_study(work_directory, tmp_path, STUDY.replace("max-update = 60", "max-update = 1000000"))
    pattern = "runs/study/stages/*.train-*/log.txt"
    fault = partial(signal_when_file_exists, pattern, signal.SIGTERM)
    try:
        assert run_command("charnmt study study.toml", tmp_path, inject_fault=fault).exit_code == 143
        (log_path,) = tmp_path.glob(pattern)
        with open(log_path) as log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A running stage holds this lock.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_sigterm_cancels_slurm_jobs(work_directory, tmp_path):
    write_study(work_directory, tmp_path, f"{STUDY}[slurm]\ntime = 9")
    assert run_command("charnmt study study.toml", tmp_path, inject_fault=terminate_during_slurm_job).exit_code == 143
    assert (tmp_path / "cancelled").read_text() == "123\n"


def test_stage_does_not_import_modules_from_its_working_directory(work_directory, tmp_path):
    write_study(work_directory, tmp_path)
    (tmp_path / "argparse.py").write_text("raise SystemExit('imported from the working directory')")
    stage = Plan(read_study(tmp_path / "study.toml"), tmp_path).data
    run_stage(tmp_path, {}, stage, ChildGroup())
    assert (tmp_path / stage.directory / "data-bin/charnmt.json").exists()


def test_study_rejects_a_named_pipe(work_directory, tmp_path):
    write_study(work_directory, tmp_path)
    (tmp_path / "corpus/train.en").unlink()
    os.mkfifo(tmp_path / "corpus/train.en")
    assert "train.en is a named pipe" in get_error_message("charnmt study study.toml", tmp_path)


def test_stepwise_finetuning_chains_and_shares_stages(work_directory, tmp_path):
    write_study(
        work_directory,
        tmp_path,
        STUDY + '[systems.steps]\nparent = "subwords"\nmerges = [50, 0]\n[systems.again]\nmerges = [100, 50]',
    )
    plan = run_in_process(tmp_path, "--dry-run")
    chains = re.findall(r"--lr (\S+) .* --merges (\d+) .*parent stages/(\S+)-\w+/checkpoint_best.pt", plan)
    assert chains == [
        ("0.005", "0", "subwords.train"),
        ("0.005", "50", "subwords.train"),
        ("0.005", "0", "steps.train-50"),
    ]


def test_stage_failure_reports_name_and_cause(work_directory, tmp_path):
    write_study(work_directory, tmp_path)
    (tmp_path / "corpus/valid.en").write_text("one line\n")
    assert re.search(
        "data failed: .*valid.toy has 40 lines but .* See ", get_error_message("charnmt study study.toml", tmp_path)
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[evaluate]", "[evaluation]", "unknown key 'evaluation'. Did you mean 'evaluate'?"),
        ("average = 2", 'average = "2"', "'average' must be an integer of at least 0, not '2'"),
        ('source = "en"', "", "[data] lacks the required key 'source'"),
        ("samples = 99", "samples = -1", "at least 0, not -1"),
        ('"swap"', '"a\\u0000"', "without null characters"),
        ("lr = 5e-3", 'wandb-project = "${undefined}"', "[systems.characters]: fairseq rejects its flags"),
        ("lr = 5e-3", "warmup-update = 1", "[systems.characters]: Its training has an unknown flag 'warmup-update'"),
        ("max-tokens = 600", 'max-tokens = "many"', "invalid int value: 'many'"),
        ("lr = 5e-3", 'lr = "fast"', "[systems.characters]"),
        ('"adam"', '"adan"', "invalid choice: 'adan'"),
        ("max-update = 60", "", "no stopping criterion"),
        ('parent = "subwords"', 'parent = "subword"', "unknown parent 'subword'"),
        ('parent = "subwords"', 'parent = "characters"', "is its own ancestor"),
        ('parent = "subwords"', 'teacher = ["subword"]', "unknown teacher 'subword'"),
        ('parent = "subwords"', "keep-references = true", "'keep-references' but no 'teacher'"),
        ("[evaluate]", '[systems.a]\nmerges = 0\nteacher = ["subwords", "characters"]\n[evaluate]', "equal source"),
        ("merges = 0", "merges = 101", "merge count 101 must be from 0 to [data]'s 'merges', 100"),
        ("lr = 5e-3", "decoder-layers = 2", "conflicts with the parent's"),
        ("lr = 5e-3", 'save-dir = "x"', "'save-dir' is reserved"),
        ("corpus/test", "corpus/tset", "corpus/tset.en"),
        ('"swap"', '"swop"', "neither a file nor"),
        ("samples = 99", 'metrics = ["blue"]', "Unknown metric 'blue'"),
        ("lr = 5e-3", "maximize-best-checkpoint-metric = true", "the checkpoint with the worst loss"),
        ("lr = 5e-3", "lr = 0.25", "diverges"),
        ("merges = 0", "merges = 9\ndecoder-ngrams = true", "--decoder-ngrams works on characters"),
        ("lr = 5e-3", "bf16 = true", "mean a TPU"),
        ("lr = 5e-3", "no-epoch-checkpoints = true", "nothing to average"),
        ('title = "', "title = ", "line 2"),
    ],
)
def test_invalid_study_is_rejected_before_any_stage(work_directory, tmp_path, old, new, message):
    write_study(work_directory, tmp_path, STUDY.replace(old, new))
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{re.escape(message)}.*\Z"):
        run_in_process(tmp_path)
    assert not (tmp_path / "runs").exists()
