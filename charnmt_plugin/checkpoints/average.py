"""Checkpoint averaging."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch

from charnmt_plugin.checkpoints.format import (
    CHECKPOINT_NAME_PATTERN,
    Checkpoint,
    get_update_count,
    read_moving_average,
    read_state,
)
from charnmt_plugin.errors import InputError

logger = logging.getLogger(__name__)


def find_latest_checkpoints(save_dir: Path, count: int) -> list[Path]:
    """Return the latest `count` checkpoints in `save_dir`, oldest first, with one file for each update count."""
    matches = [
        match
        for path in save_dir.iterdir()
        if (match := CHECKPOINT_NAME_PATTERN.fullmatch(path.name)) and "best" not in match["label"]
    ]
    if len(suffixes := {match["suffix"] for match in matches}) > 1:
        raise InputError(
            f"{save_dir} contains runs with different --checkpoint-suffix values: {sorted(suffixes)}. "
            "Pass the checkpoint files of one run."
        )
    update_counts = {match: get_update_count(read_state(save_dir / match[0])) or 0 for match in matches}
    # Checkpoints that are later than checkpoint_last.pt belong to updates that were rolled back.
    last_update = next((update_counts[match] for match in matches if match["label"] == "_last"), math.inf)
    paths = {update: save_dir / match[0] for match, update in update_counts.items() if update <= last_update}
    if not paths:
        raise InputError(f"{save_dir} contains no checkpoints. Pass a --save-dir of fairseq-train, or its files.")
    if len(paths) < count:
        logger.warning(f"{save_dir} contains only {len(paths)} of the {count} checkpoints to average.")
    return [paths[update] for update in sorted(paths)[-count:]]


def average_checkpoints(paths: list[Path], destination: Path, *, ema: bool) -> None:
    """Write the mean of the checkpoints' weights, or with `ema` of their exponential moving averages.

    Everything else, such as the lineage, comes from the last checkpoint. The optimizer state is omitted.
    """
    read_file = read_moving_average if ema else read_state
    last_state = read_file(paths[-1])
    last_checkpoint = Checkpoint.from_state(last_state, str(paths[-1]))
    sums = {key: torch.zeros_like(weight, dtype=torch.float32) for key, weight in last_checkpoint.weights.items()}
    for path in paths:
        checkpoint = last_checkpoint if path == paths[-1] else Checkpoint.from_state(read_file(path), str(path))
        if (
            checkpoint.metadata.vocabularies != last_checkpoint.metadata.vocabularies
            or checkpoint.config.structural_options != last_checkpoint.config.structural_options
        ):
            raise InputError(
                f"{path} and {paths[-1]} differ in model config or vocabulary. Average the checkpoints of one run."
            )
        for key, weight in checkpoint.weights.items():
            sums[key] += weight
    means = {key: weight_sum / len(paths) for key, weight_sum in sums.items()}
    replace(last_checkpoint, weights=means).save(destination, last_state)
    logger.info(f"Wrote {destination}, the mean of {', '.join(map(str, paths))}.")
