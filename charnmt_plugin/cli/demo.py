"""Train a subword parent and its character child on a synthetic language, offline."""

import os
import random
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_bridge import TASK_FLAGS
from charnmt_plugin.data import synthetic_corpus
from charnmt_plugin.fileio.atomic_write import validate_empty_directory
from charnmt_plugin.study.child_processes import ChildGroup, supervise_children

_DATA_AND_TASK = " ".join(["data-bin", *TASK_FLAGS])
_TRAIN_COMMAND = (
    f"fairseq-train {_DATA_AND_TASK} --arch char_transformer_small --optimizer muon --lr 5e-3 --max-tokens 2000 "
    "--lr-scheduler polynomial_decay --warmup-updates 20 --no-epoch-checkpoints --log-format simple"
)
_TINY_MODEL_FLAGS = "--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256"
_RECIPE_FLAGS = "--pool-words --decoder-ngrams --word-positions --source-typos 0.15 --ngram-rows 4000"
_PARENT_UPDATES, _CHILD_UPDATES = 200, 400
_EXAMPLE_COUNT = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new directory, and keep it")


def run_subcommand(options: Namespace) -> None:
    import fairseq_cli  # noqa: F401  # Only child processes use fairseq. If it is missing, fail before any starts.

    if options.keep:
        validate_empty_directory(options.keep)
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="charnmt-demo-") as temporary_directory, supervise_children() as children:
        _run_demo(options.keep or Path(temporary_directory), children)
    print(f"\nDone in {time.monotonic() - start_time:.0f} s. The data was synthetic; examples/multi30k uses real text.")


def _run_demo(work_directory: Path, children: ChildGroup) -> None:
    print("This demo's data is synthetic: a subset of English, and an invented language.")
    synthetic_corpus.write_corpus(work_directory / "corpus", {"train": 6_000, "valid": 100, "test": 200})
    splits = " ".join(f"--{split}pref corpus/{split}" for split in ("train", "valid", "test"))
    _run_command(children, work_directory, f"charnmt prepare -s en -t toy {splits} --destdir data-bin --merges 100")
    parent_flags = f"--merges 100 {_TINY_MODEL_FLAGS} --save-dir parent"
    child_flags = f"--merges 0 {_RECIPE_FLAGS} --finetune-from-parent parent/checkpoint_last.pt --save-dir child"
    for update_count, flags in ((_PARENT_UPDATES, parent_flags), (_CHILD_UPDATES, child_flags)):
        command = f"{_TRAIN_COMMAND} --max-update {update_count} --total-num-update {update_count} {flags}"
        _run_command(children, work_directory, command, log_patterns=("| valid |", "checkpoints.parent"))
    command = f"fairseq-generate {_DATA_AND_TASK} --path child/checkpoint_last.pt --quiet"
    _run_command(children, work_directory, command, log_patterns=("BLEU",))

    sources = (work_directory / "corpus/test.en").read_text("utf-8").splitlines()
    references = (work_directory / "corpus/test.toy").read_text("utf-8").splitlines()
    rng = random.Random(0)
    inputs = sources + [synthetic_corpus.add_swap_typo(line, rng) for line in sources]
    (work_directory / "unseen.en").write_text("".join(f"{line}\n" for line in inputs), encoding="utf-8")
    outputs = {}
    for model in ("parent", "child"):
        command = f"charnmt translate {model}/checkpoint_last.pt -i unseen.en -o {model}.toy"
        _run_command(children, work_directory, command)
        outputs[model] = (work_directory / f"{model}.toy").read_text("utf-8").split("\n")

    _print_comparison(inputs, references, outputs)


def _print_comparison(inputs: list[str], references: list[str], outputs: dict[str, list[str]]) -> None:
    """Print each model's accuracy and first outputs. `inputs` has the clean sources, then the noisy ones."""
    for title, offset in (("Unseen sentences", 0), ("The same with a typo each", len(references))):
        correct_counts = {model: sum(map(str.__eq__, lines[offset:], references)) for model, lines in outputs.items()}
        print(f"\n{title}. Of {len(references)}, the subword parent gets {correct_counts['parent']} right", end=" ")
        print(f"and the character child {correct_counts['child']}.")
        for index in range(_EXAMPLE_COUNT):
            print(f"\n  {inputs[offset + index]}\n    correct  {references[index]}")
            for model, lines in outputs.items():
                print(f"    {model:8} {lines[offset + index]}")


def _run_command(
    children: ChildGroup, work_directory: Path, command: str, log_patterns: tuple[str, ...] = ("",)
) -> None:
    """Run `command` and print its lines that contain one of `log_patterns`. On failure, exit with the log's tail."""
    print(f"\n$ {command}", flush=True)
    # One device and few threads: the models are tiny, and the schedule assumes this batch size.
    device_variables = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    environment = {"OMP_NUM_THREADS": "2", **os.environ, **device_variables, "PYTHONUTF8": "1"}
    process = children.start_command(
        command.split(),
        cwd=work_directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    log_lines = []
    for line in process.stdout or ():
        log_lines.append(line)
        if any(pattern in line for pattern in log_patterns):
            print(" ", " | ".join(line.rstrip().split(" | ")[3:7]) or line.rstrip(), flush=True)
    if process.wait():
        sys.exit(f"{''.join(log_lines[-30:])}error: {command.split()[0]} failed.")
