"""The toy study that the study tests share, and signal injection for a running study."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

STUDY = """
title = "<b>Toy</b> & 100%"
[data]
source = "en"
target = "toy"
train = "corpus/train"
valid = "corpus/valid"
test = "corpus/test"
merges = 100
[train]
arch = "char_transformer_small"
encoder-layers = 1
decoder-layers = 1
encoder-embed-dim = 32
encoder-ffn-embed-dim = 64
optimizer = "adam"
lr = 1e-2
max-tokens = 600
max-update = 60
[finetune]
lr = 5e-3
[systems.subwords]
merges = 100
[systems.characters]
parent = "subwords"
merges = 0
[evaluate]
average = 2
noise = "swap"
samples = 99
"""
MARKUP_LINE = r"""<script>alert(1)</script> | *a* _b_ [c](d) `e` &amp; $x$ \input{f} 5% #1 ~^ http://g.example"""


def write_study(work_directory, directory, study=STUDY):
    """Write `study` and its corpus to `directory`. The test set gets `MARKUP_LINE` as an additional line."""
    shutil.copytree(work_directory / "corpus", directory / "corpus")
    for language in ("en", "toy"):
        with open(directory / f"corpus/test.{language}", "a") as file:
            file.write(f"{MARKUP_LINE}\n")
    (directory / "study.toml").write_text(study)


def signal_when_file_exists(pattern, signal_number):
    """Inject a fault: send a signal once a non-empty file matches `pattern`, and write the PID to the file `pid`.

    SIGKILL goes to the command and all its children. Any other signal goes only to the command.
    """
    os.setsid()
    Path("pid").write_text(str(os.getpid()))
    send_signal = os.killpg if signal_number == signal.SIGKILL else os.kill

    def poll():
        while not any(path.stat().st_size for path in Path().glob(pattern)):
            time.sleep(0.02)
        send_signal(os.getpid(), signal_number)

    threading.Thread(target=poll, daemon=True).start()


def install_mock_commands(scripts):
    """Write each shell script to the working directory, and put that directory first on PATH."""
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n")
        Path(name).chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"


def terminate_during_slurm_job():
    """Inject a fault: mock a Slurm job that never ends, and send SIGTERM once the command has polled its status."""
    install_mock_commands(
        {"sbatch": "echo job 123", "srun": "true", "sacct": "echo > polled", "scancel": 'echo "$@" > cancelled'}
    )
    signal_when_file_exists("polled", signal.SIGTERM)
