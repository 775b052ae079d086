"""Validation of the checkpoint that fairseq-train is about to restore, against the command line."""

import os
from contextlib import suppress
from pathlib import Path

from fairseq.trainer import Trainer
from omegaconf import DictConfig

from charnmt_bridge import trainer_hooks, training_patches
from charnmt_plugin.checkpoints.format import (
    CHECKPOINT_NAME_PATTERN,
    Checkpoint,
    get_update_count,
    read_moving_average,
    read_state,
)
from charnmt_plugin.checkpoints.validation import report_as_corruption
from charnmt_plugin.conversion.training_config import complete_training_config
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.config import BpeTruncationConfig
from charnmt_plugin.models.config import ModelConfig, format_flag
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_LAST_CHECKPOINT = "checkpoint_last.pt"
_METRIC_OPTIONS = ("best_checkpoint_metric", "maximize_best_checkpoint_metric")


def add_checkpoint_suffix(path: str, cfg: BpeTruncationConfig) -> str:
    return path.replace(".pt", f"{cfg.checkpoint_suffix}.pt")


def _get_resume_path(cfg: BpeTruncationConfig) -> str:
    return os.path.join(
        cfg.save_dir if cfg.restore_file == _LAST_CHECKPOINT else "", add_checkpoint_suffix(cfg.restore_file, cfg)
    )


def load_resume_checkpoint(cfg: BpeTruncationConfig, vocabularies: VocabularyPair) -> Checkpoint | None:
    """Return the checkpoint that fairseq will restore, if any. Raise `InputError` if it conflicts with `cfg`."""
    initial_path = cfg.continue_once or cfg.finetune_from_model
    if cfg.finetune_from_parent and (initial_path or cfg.restore_file != _LAST_CHECKPOINT):
        raise InputError(
            "--finetune-from-parent conflicts with --finetune-from-model, --continue-once and --restore-file. Keep one."
        )
    path = _get_resume_path(cfg)
    is_resuming = os.path.exists(path)
    if not is_resuming and not cfg.no_save:
        _validate_save_directory(cfg, path)
    if not is_resuming and not initial_path:
        return None
    path = path if is_resuming else str(initial_path)
    if os.path.isdir(path):  # fairseq would ignore it, and start from random weights.
        raise InputError(f"{path} is a directory, not a checkpoint file. Start from it with --finetune-from-parent.")
    state = read_state(path)
    checkpoint = Checkpoint.from_state(state, path)
    metadata = checkpoint.metadata
    if metadata.vocabularies != vocabularies:
        mismatch = (
            f"is {metadata.vocabularies}, not {vocabularies}"
            if str(metadata.vocabularies) != str(vocabularies)
            else "comes from another data-bin"
        )
        raise InputError(f"{path} {mismatch}. To start from it, pass a new --save-dir and --finetune-from-parent.")
    parent_paths = [entry["checkpoint"] for entry in metadata.lineage[-1:]]
    if cfg.finetune_from_parent and [os.path.realpath(cfg.finetune_from_parent)] != [
        *map(os.path.realpath, parent_paths)
    ]:
        raise InputError(
            f"{path} is not a child of {cfg.finetune_from_parent}. Pass a new --save-dir, "
            "or remove --finetune-from-parent to resume it."
        )
    if cfg.store_ema and "ema" not in state["extra_state"]:
        raise InputError(f"{path} has no moving average for --store-ema. Start from it with --finetune-from-parent.")
    if cfg.store_ema:
        Checkpoint.from_state(read_moving_average(path), f"The moving average in {path}")
    if cfg.stop_time_hours > 0 and (cfg.reset_optimizer or (cfg.finetune_from_model and not is_resuming)):
        raise InputError(f"--stop-time-hours would count the time of {path} too. Use --finetune-from-parent.")
    if is_resuming and not (cfg.reset_optimizer or cfg.reset_meters):
        training_patches.get_early_stopping_state().update(metadata.patience)
    return checkpoint


def get_component_name(config: object) -> str | None:
    """Return the registry name of an optimizer's, criterion's or scheduler's config, saved or live."""
    if isinstance(config, str):  # hydra's short form.
        return config
    return config.get("_name") if isinstance(config, dict) else getattr(config, "_name", None)


def _describe_optimizer_state(config: DictConfig | dict) -> list[str]:
    """Return the flags that fairseq's saved optimizer state depends on."""
    precision = next((name for name in ("memory_efficient_fp16", "fp16", "amp") if config["common"][name]), None)
    flags = [format_flag(group, get_component_name(config[group])) for group in ("optimizer", "criterion")]
    return [*flags, format_flag(precision, True) if precision else "neither --fp16 nor --amp"]


def prepare_resume(trainer: Trainer) -> None:
    """Reject options that conflict with the saved optimizer state, and discard saved state that no longer applies."""
    cfg = trainer.cfg
    path = _get_resume_path(trainer.task.cfg)
    if not os.path.exists(path):
        path = cfg.checkpoint.continue_once
    if not path or cfg.checkpoint.reset_optimizer:
        return
    state = read_state(path)
    complete_training_config(state, path)
    with report_as_corruption(path, "training config"):
        saved_flags = _describe_optimizer_state(state["cfg"])
        saved_scheduler = get_component_name(state["cfg"]["lr_scheduler"])
        saved_metric = [state["cfg"]["checkpoint"][key] for key in _METRIC_OPTIONS]
    if "last_optimizer_state" in state:
        for saved, requested in zip(saved_flags, _describe_optimizer_state(cfg), strict=True):
            if saved != requested:
                raise InputError(
                    f"{path} was trained with {saved}, but this command has {requested}. "
                    "Restore that option, or add --reset-optimizer once to continue from its weights."
                )
    if saved_scheduler != get_component_name(cfg.lr_scheduler):
        # fairseq ignores --finetune-from-model when it resumes, but rejects it with any --reset-* flag.
        cfg.checkpoint.reset_lr_scheduler, cfg.checkpoint.finetune_from_model = True, None
    if saved_metric != [cfg.checkpoint[key] for key in _METRIC_OPTIONS]:
        trainer_hooks.discard_restored_best_score(trainer)
        training_patches.get_early_stopping_state().clear()


def _get_last_checkpoint_paths(cfg: BpeTruncationConfig) -> tuple[Path, Path]:
    last_path = Path(cfg.save_dir, add_checkpoint_suffix(_LAST_CHECKPOINT, cfg))
    return last_path, last_path.with_name(last_path.name + training_patches.TEMPORARY_SUFFIX)


def mark_save_in_progress(cfg: BpeTruncationConfig) -> None:
    """Create the temporary file of checkpoint_last.pt, to show that the checkpoints saved before it are this run's."""
    last_path, temporary_path = _get_last_checkpoint_paths(cfg)
    if not (cfg.no_last_checkpoints or last_path.exists()):
        with suppress(OSError):  # The save itself will report the error.
            temporary_path.touch()


def _validate_save_directory(cfg: BpeTruncationConfig, resume_path: str) -> None:
    """Reject a new run in a directory that has another run's checkpoints."""
    last_path, temporary_path = _get_last_checkpoint_paths(cfg)
    matches = (CHECKPOINT_NAME_PATTERN.fullmatch(path.name) for path in sorted(last_path.parent.glob("*.pt")))
    existing_names = [match[0] for match in matches if match and match[2] == cfg.checkpoint_suffix]
    if existing_names and (last_path.exists() or not temporary_path.exists()):
        cause = "--no-last-checkpoints leaves nothing" if cfg.no_last_checkpoints else f"There is no {resume_path}"
        raise InputError(
            f"{cause} to resume, and a new run could overwrite {existing_names[0]}. Pass a new --save-dir."
        )


def validate_resumed_model_config(restored: ModelConfig, requested: ModelConfig) -> None:
    for name, value in restored.structural_options.items():
        if vars(requested)[name] != value:
            raise InputError(
                f"The checkpoint to resume has {format_flag(name, value)}, "
                f"but this command has {format_flag(name, vars(requested)[name])}. "
                "Pass its --arch and model options, or a new --save-dir."
            )


def describe_reached_limit(cfg: BpeTruncationConfig) -> str | None:
    """Return a message if the run to resume has met a stopping criterion.

    fairseq tests the criteria only after an update, so each rerun would train a finished model further.
    """
    path = _get_resume_path(cfg)
    if cfg.reset_optimizer or cfg.reset_meters or not os.path.exists(path):
        return None
    state = read_state(path)
    if cfg.restore_file != _LAST_CHECKPOINT and "last_optimizer_state" not in state:
        return None  # fairseq restarts the update count.
    criteria = {
        "--max-update": (get_update_count(state) or 0, cfg.max_update),
        "--stop-time-hours": (state["extra_state"].get("previous_training_time", 0) / 3600, cfg.stop_time_hours),
        "--patience": (training_patches.get_early_stopping_state().get("num_runs", 0), cfg.most_patience),
    }
    for flag, (value, limit) in criteria.items():
        if 0 < limit <= value:
            return f"{path} has reached {flag} {limit} already. Increase it to continue training."
    return None
