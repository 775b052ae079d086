"""The toy corpus and the models that test files share. The commands use CUDA if it is available."""

import compileall
import functools
import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # More threads do not speed up the toy models.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # So that the fork server finds `helpers`.

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Runs the kernels on CPU tensors. Triton reads it when it is imported.

import pytest
from filelock import FileLock
from helpers.commands import run_successful_command
from helpers.paths import PROJECT_ROOT
from helpers.toy_task import (
    FINETUNING_FLAGS,
    IS_THOROUGH,
    SMALL_ARCH_FLAGS,
    TINY_MODEL_FLAGS,
    format_schedule_flags,
    format_train_command,
    read_text_lines,
)
from hypothesis import settings
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from charnmt_plugin.data import synthetic_corpus
from charnmt_plugin.decoding.batch_decoder import load_kernels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=5_000 if IS_THOROUGH else 60, database=None
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Write the project's bytecode once. Under PYTHONDONTWRITEBYTECODE, every command would compile it again."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for package in ("charnmt_bridge", "charnmt_plugin"):
            compileall.compile_dir(PROJECT_ROOT / package, quiet=1)


def shared_session_fixture(populate):
    """Make a session fixture that runs `populate` once across all xdist workers, and returns the work directory.

    `populate` takes one fixture, whose value is that directory.
    """

    @functools.wraps(populate)
    def fixture(**dependencies):
        (directory,) = dependencies.values()
        marker_path = directory / f"{populate.__name__}.made"
        with FileLock(marker_path.with_suffix(".lock")):
            if not marker_path.exists():
                populate(directory)
                marker_path.touch()
        return directory

    return pytest.fixture(fixture, scope="session")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return the temporary directory that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@shared_session_fixture
def work_directory(shared_directory):
    """Write corpus/ and data-bin/. The other fixtures add to the same directory."""
    load_kernels()  # Under the lock, so that the workers do not each compile them.
    synthetic_corpus.write_corpus(
        shared_directory / "corpus", {"train": 400, "valid": 40, "test": 40}, with_objects=False
    )
    splits = " ".join(f"--{split}pref corpus/{split}" for split in ("train", "valid", "test"))
    run_successful_command(f"charnmt prepare -s en -t toy {splits} --destdir data-bin --merges 100", shared_directory)


@shared_session_fixture
def parent(work_directory):
    """Train a subword model in parent/."""
    flags = f"{SMALL_ARCH_FLAGS} --merges 100 {format_schedule_flags(120)} --save-dir parent"
    run_successful_command(format_train_command(flags), work_directory)


@shared_session_fixture
def child(parent):
    """Finetune the parent into a character model in child/."""
    flags = f"--arch char_transformer_small --merges 0 {FINETUNING_FLAGS} {format_schedule_flags(200)} --save-dir child"
    run_successful_command(format_train_command(flags), parent)


@shared_session_fixture
def upstream_data(work_directory):
    """Write upstream/codes and upstream/data-bin with only subword-nmt and fairseq-preprocess."""
    corpus_directory, output_directory = work_directory / "corpus", work_directory / "upstream"
    output_directory.mkdir()
    training_lines = read_text_lines(corpus_directory / "train.en") + read_text_lines(corpus_directory / "train.toy")
    with open(output_directory / "codes", "w+", encoding="utf-8") as codes:
        learn_bpe(training_lines, codes, 80)
        bpe = BPE(codes)
    for path in corpus_directory.iterdir():
        segmented_text = "".join(f"{bpe.segment(line)}\n" for line in read_text_lines(path))
        (output_directory / path.name).write_text(segmented_text, encoding="utf-8")
    flags = "--trainpref train --validpref valid --testpref test --joined-dictionary --destdir data-bin"
    run_successful_command(f"fairseq-preprocess -s en -t toy {flags}", output_directory)


@shared_session_fixture
def upstream_model(upstream_data):
    """Train upstream fairseq's Transformer in upstream/model/. It uses only the plugin's Muon optimizer."""
    flags = f"--arch transformer {TINY_MODEL_FLAGS} --share-all-embeddings {format_schedule_flags(120)}"
    command = f"fairseq-train upstream/data-bin --user-dir charnmt_plugin {flags} --save-dir upstream/model"
    run_successful_command(command, upstream_data)


@shared_session_fixture
def oracle(child):
    """Export the child's weights to upstream fairseq's layers, in oracle/."""
    run_successful_command("charnmt export child/checkpoint_last.pt --to fairseq --out oracle", child)
