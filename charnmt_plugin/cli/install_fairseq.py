"""Install fairseq 0.12.2 into this Python environment. It needs a C++ compiler."""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.errors import InputError, build_install_command, get_extra_requirements

# omegaconf 2.0.6, which fairseq pins, declares an invalid requirement (PyYAML>=5.1.*). Only uv can override it.
_UV_CONFIG = """
[tool.uv.workspace]  # Marks the root, so that uv does not use a project in a parent directory instead.

[[tool.uv.dependency-metadata]]
name = "omegaconf"
version = "2.0.6"
requires-dist = ["PyYAML>=5.1", "typing-extensions"]
"""


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run_subcommand(options: Namespace) -> None:
    from importlib.metadata import version

    # Without the pin, fairseq's dependency on torchaudio could make uv replace the installed torch.
    command = build_install_command([*get_extra_requirements("fairseq"), f"torch=={version('torch')}"])
    with tempfile.TemporaryDirectory(prefix="charnmt-install-") as directory:
        # uv merges the working directory's settings with the user's, which --config-file would replace.
        Path(directory, "pyproject.toml").write_text(_UV_CONFIG)
        exit_code = subprocess.call([*command, "--python", sys.executable, "--compile-bytecode"], cwd=directory)
    if exit_code:
        raise InputError(
            f"uv could not install fairseq into {sys.prefix}; its output above gives the cause. "
            "The build needs a C++ compiler, the Python headers and access to a package index."
        )
    print(f"fairseq is installed in {sys.prefix}.")
