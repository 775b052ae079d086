"""Hooks into fairseq's saving and resuming. Only a training run with charnmt's task applies them."""

import logging
from collections.abc import Callable

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from omegaconf import DictConfig

logger = logging.getLogger(__name__)


def register_save_hook(prepare_save: Callable[[Trainer], None]) -> None:
    """Call `prepare_save` before any checkpoint file is written."""
    save_checkpoint = Trainer.save_checkpoint

    def prepare_and_save(trainer: Trainer, *args: object, **kwargs: object) -> object:
        prepare_save(trainer)
        return save_checkpoint(trainer, *args, **kwargs)

    Trainer.save_checkpoint = prepare_and_save


def register_load_hook(prepare_trainer: Callable[[Trainer], None]) -> None:
    """Call `prepare_trainer` once the trainer is built, before it restores a checkpoint or starts from scratch."""
    load_checkpoint = checkpoint_utils.load_checkpoint

    def prepare_and_load(cfg: DictConfig, trainer: Trainer, **kwargs: object) -> object:
        prepare_trainer(trainer)
        return load_checkpoint(cfg, trainer, **kwargs)

    checkpoint_utils.load_checkpoint = prepare_and_load


def discard_restored_best_score(trainer: Trainer) -> None:
    """Make `trainer` resume without the checkpoint's best validation score."""
    load_checkpoint = trainer.load_checkpoint

    def load_without_best_score(*args: object, **kwargs: object) -> object:
        extra_state = load_checkpoint(*args, **kwargs)
        extra_state.pop("best", None)
        return extra_state

    trainer.load_checkpoint = load_without_best_score


def patch_epoch_resume() -> None:
    """Restart an interrupted epoch if its batches have changed, since the saved offset counts the old batches."""
    state_dict, load_state_dict = EpochBatchIterator.state_dict, EpochBatchIterator.load_state_dict

    def save_with_batch_count(iterator: EpochBatchIterator) -> dict[str, int]:
        return state_dict(iterator) | {"batch_count": len(iterator)}

    def load_or_restart_epoch(iterator: EpochBatchIterator, state: dict[str, int]) -> None:
        offset, batch_count = state.get("iterations_in_epoch", 0), len(iterator)
        if offset and (offset >= batch_count or state.get("batch_count", batch_count) != batch_count):
            logger.info(f"The batch count has changed to {batch_count:,}, so epoch {state['epoch']} restarts.")
            state = state | {"iterations_in_epoch": 0}
        load_state_dict(iterator, state)

    EpochBatchIterator.state_dict, EpochBatchIterator.load_state_dict = save_with_batch_count, load_or_restart_epoch
