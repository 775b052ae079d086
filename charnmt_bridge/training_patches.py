"""Patches that charnmt's task, optimizer and learning rate scheduler need for training."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from fairseq import checkpoint_utils, file_io
from fairseq.optim.lr_scheduler import FairseqLRScheduler
from fairseq.trainer import Trainer
from torch import nn

from charnmt_bridge.command_line import get_command_module
from charnmt_plugin.errors import InputError

TEMPORARY_SUFFIX = ".tmp"  # Marks a checkpoint that is being written.


@contextmanager
def _replace_checkpoint(path: str) -> Iterator[str]:
    """Yield a temporary path, and rename it to `path`. On failure, truncate it to mark an unfinished save."""
    temporary_path = path + TEMPORARY_SUFFIX
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    except OSError as error:
        with suppress(OSError):
            os.truncate(temporary_path, 0)
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free disk space, and run the command again."
        ) from None


def patch_atomic_checkpoint_save(write_state: Callable[[dict, BinaryIO], None]) -> None:
    """Save checkpoints atomically. fairseq overwrites checkpoint_last.pt in place, and appends a retry to its file."""

    def save_state(state: dict, path: str, async_write: bool = False) -> None:
        with _replace_checkpoint(path) as temporary_path, open(temporary_path, "wb") as file:
            write_state(state, file)

    class AtomicPathManager(file_io.PathManager):
        @staticmethod
        def copy(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
            with _replace_checkpoint(dst_path) as temporary_path:
                return file_io.PathManager.copy(src_path, temporary_path, overwrite=True)

    checkpoint_utils.torch_persistent_save, checkpoint_utils.PathManager = save_state, AtomicPathManager


def get_early_stopping_state() -> dict[str, float]:
    """Return the live early-stopping counters, which fairseq keeps as attributes of a function and never saves."""
    train = get_command_module("train")
    return vars(train.should_stop_early) if train else {}


def register_optimizer_build_hook(optimizer_name: str, prepare_model: Callable[[nn.Module], None]) -> None:
    """Call `prepare_model` before `optimizer_name` is built. fairseq passes an optimizer only unnamed tensors."""
    build_optimizer = Trainer._build_optimizer

    def prepare_and_build(trainer: Trainer) -> None:
        if getattr(trainer.cfg.optimizer, "_name", None) == optimizer_name:
            trainer.cfg.common.fp16_no_flatten_grads = True  # --fp16 would flatten the parameters into one vector.
            prepare_model(trainer.get_model())
        build_optimizer(trainer)

    Trainer._build_optimizer = prepare_and_build


def _get_training_seconds(trainer: Trainer) -> float:
    """Return fairseq's cumulative training time, which survives a resume and is equal on all ranks."""
    is_unsynchronized = trainer.data_parallel_world_size > 1 and trainer._cumulative_training_time is None
    return trainer._previous_training_time if is_unsynchronized else trainer.cumulative_training_time()


def patch_scheduler_clock(scheduler_class: type[FairseqLRScheduler]) -> None:
    """Bind `get_training_seconds` of each `scheduler_class` instance to its trainer's clock."""
    lr_step_update = Trainer.lr_step_update

    def bind_clock_and_step(trainer: Trainer) -> float:
        if isinstance(trainer.lr_scheduler, scheduler_class):
            trainer.lr_scheduler.get_training_seconds = partial(_get_training_seconds, trainer)
        return lr_step_update(trainer)

    Trainer.lr_step_update = bind_clock_and_step
