"""Validation of a checkpoint that fairseq itself loads.

fairseq-validate and `from_pretrained` build the task, model and criterion that the file names, and several of
fairseq's own pass their options to `eval`.
"""

from argparse import Namespace
from typing import BinaryIO

from fairseq.criterions import CRITERION_REGISTRY

from charnmt_bridge import TASK
from charnmt_plugin.checkpoints.format import Checkpoint, read_state, validate_structure, write_state
from charnmt_plugin.checkpoints.validation import parse_metadata, report_as_corruption
from charnmt_plugin.conversion.training_config import complete_training_config
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.model import MODEL_NAME
from charnmt_plugin.models.config import ARCHITECTURES

_SAFE_CRITERIA = (
    "cross_entropy",
    "label_smoothed_cross_entropy",
    "label_smoothed_cross_entropy_with_alignment",
    "label_smoothed_cross_entropy_with_rdrop",
)


def validate_checkpoint_file(path: str) -> None:
    """Raise `InputError` unless the file at `path` has valid charnmt metadata."""
    parse_metadata(read_state(path).get("task_state"), path)


def write_directory_as_checkpoint(path: str, file: BinaryIO) -> None:
    """Write the model directory at `path` to `file` as a checkpoint, because fairseq opens only files."""
    write_state(read_state(path), file)


def validate_checkpoint_state(state: dict, name: str) -> None:
    """Raise `InputError` unless `state` is a valid charnmt checkpoint whose config names only safe components.

    A missing training config is filled with fairseq's defaults.
    """
    validate_structure(state, name)
    complete_training_config(state, name)
    with report_as_corruption(name, "config"):
        cause = _find_unsafe_setting(state)
    if cause:
        raise InputError(
            f"{name} has {cause}, which could make fairseq run code from the file. "
            "Open it with `charnmt translate` or --finetune-from-parent, which ignore that setting."
        )
    Checkpoint.from_state(state, name)


def _find_unsafe_setting(state: dict) -> str | None:
    if state.get("args") is not None:
        return "an `args` entry that overrides its config"
    config = state["cfg"]
    if _has_interpolation(config):
        return "a ${...} interpolation in its config"
    # fairseq prefers a `task` key to `_name`.
    if (task_name := config["task"].get("task", config["task"]["_name"])) != TASK:
        return f"the task {task_name!r}"
    if (model_name := config["model"]["_name"]) not in (MODEL_NAME, *ARCHITECTURES):
        return f"the model {model_name!r}"
    criterion = config["criterion"]
    criterion_name = criterion.criterion if isinstance(criterion, Namespace) else criterion["_name"]
    # A criterion from the user's own plugin is code that they chose to import.
    is_upstream = getattr(CRITERION_REGISTRY.get(criterion_name), "__module__", "").startswith("fairseq.")
    return f"the criterion {criterion_name!r}" if is_upstream and criterion_name not in _SAFE_CRITERIA else None


def _has_interpolation(node: object) -> bool:
    """Return whether `node` has a `${...}`, which could resolve to an unchecked name or read the environment."""
    if isinstance(node, dict | list | tuple):
        return any(map(_has_interpolation, node.values() if isinstance(node, dict) else node))
    return isinstance(node, str) and "${" in node
