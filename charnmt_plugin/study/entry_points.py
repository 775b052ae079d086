"""Maps console scripts to the Python modules that implement them."""

import sys

_MODULE_BY_SCRIPT = {
    "charnmt": "charnmt_plugin",
    "fairseq-train": "fairseq_cli.train",
    "fairseq-generate": "fairseq_cli.generate",
}


def resolve_command(command: list[str]) -> list[str]:
    """Return `command` as a `python -m` call, independent of PATH. -P keeps the working directory off `sys.path`."""
    return [sys.executable, "-P", "-m", _MODULE_BY_SCRIPT[command[0]], *command[1:]]
