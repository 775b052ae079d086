"""Measurement of a shell command's wall time and peak memory."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import charnmt_bridge

TASK_FLAGS = shlex.join(charnmt_bridge.TASK_FLAGS)
PROJECT_ROOT = Path(__file__).resolve().parents[1]
CORE_COUNT = len(os.sched_getaffinity(0))


class CommandError(Exception):
    """A command or a worker failed. The message ends with its output."""


@dataclass
class Measurement:
    seconds: float
    peak_memory_mb: int
    output: str  # Standard output and standard error.


def get_environment() -> dict[str, str]:
    """Return the commands' environment, with this interpreter's scripts on PATH and with bytecode caching enabled."""
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, (str(PROJECT_ROOT), os.environ.get("PYTHONPATH")))),
        "PYTHONDONTWRITEBYTECODE": "",
    }


def measure_command(command: str, cwd: Path, timeout_seconds: int | None = None) -> Measurement:
    """Run `command` in bash. Raise `CommandError` if it fails, or is interrupted after `timeout_seconds`."""
    launcher = [sys.executable, "-I", "-S", str(PROJECT_ROOT / "benchmarks/launcher.py")]
    timeout = ["timeout", "--verbose", "--signal=INT", "--kill-after=10", str(timeout_seconds)]
    with tempfile.NamedTemporaryFile() as result_file, tempfile.TemporaryFile("w+", errors="replace") as output_file:
        exit_code = subprocess.call(
            [*launcher, result_file.name, *(timeout if timeout_seconds else ()), "bash", "-ec", command],
            cwd=cwd,
            env=get_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
        )
        output_file.seek(0)
        output = output_file.read()
        if exit_code:
            raise CommandError(f"Exit code {exit_code} from: {command}\n{output[-3000:]}")
        seconds, peak_memory_mb = json.load(result_file)
    return Measurement(seconds, peak_memory_mb, output)


@cache
def get_gpu_name() -> str:
    """Return the GPU's name, or "" without one. A subprocess asks, so that this one has no CUDA context."""
    program = "from torch import cuda; cuda.is_available() and print(cuda.get_device_name())"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def has_gpu() -> bool:
    return bool(get_gpu_name())


def quote_path(path: Path) -> str:
    return shlex.quote(str(path))
