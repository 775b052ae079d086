"""A fairseq-train run with charnmt's task: its option checks, its directory lock and its divergence guards."""

import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from fairseq.trainer import Trainer
from omegaconf import DictConfig, open_dict
from torch import Tensor, nn

from charnmt_bridge import trainer_hooks
from charnmt_plugin.checkpoints.format import find_non_finite_tensor
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.resume import (
    describe_reached_limit,
    get_component_name,
    mark_save_in_progress,
    prepare_resume,
)
from charnmt_plugin.fairseq_adapters.training_options import resolve_training_options, validate_learning_rate
from charnmt_plugin.fileio.directory_lock import lock_directory

logger = logging.getLogger(__name__)


def resolve_training_config(cfg: DictConfig, *, uses_gpu: bool) -> None:
    """Apply the rules of `training_options` to the whole config, from a command line or from hydra."""
    if (cfg.common.fp16 or cfg.common.memory_efficient_fp16) and not uses_gpu:
        raise InputError(
            "--fp16 needs a GPU, but this run is on the CPU. Remove it: bf16 is used where the CPU supports it."
        )
    args = Namespace(**{**cfg.dataset, **cfg.optimization, **cfg.checkpoint})
    args.optimizer, args.criterion = get_component_name(cfg.optimizer), get_component_name(cfg.criterion)
    # In these groups, a hydra config has only the keys that the user wrote.
    args.eval_bleu = getattr(cfg.task, "eval_bleu", False)
    args.precision = getattr(cfg.task, "precision", "auto")
    args.report_accuracy = getattr(cfg.criterion, "report_accuracy", False)
    resolve_training_options(args)
    validate_learning_rate(args)
    with open_dict(cfg.task):
        cfg.task.eval_bleu = args.eval_bleu
    for group in (cfg.checkpoint, cfg.lr_scheduler):  # reduce_lr_on_plateau has its own copy.
        if hasattr(group, "maximize_best_checkpoint_metric"):
            group.maximize_best_checkpoint_metric = args.maximize_best_checkpoint_metric


def run_training(fairseq_main: Callable[..., None], cfg: DictConfig, **kwargs: object) -> None:
    """Run fairseq-train's `main` on one rank."""
    trainer_hooks.register_load_hook(_prepare_trainer)
    trainer_hooks.register_save_hook(_prepare_save)
    trainer_hooks.patch_epoch_resume()
    checkpoint = cfg.checkpoint
    needs_lock = cfg.distributed_training.distributed_rank == 0 and not checkpoint.no_save
    with lock_directory(Path(checkpoint.save_dir), checkpoint.checkpoint_suffix) if needs_lock else nullcontext():
        try:
            fairseq_main(cfg, **kwargs)
        except FloatingPointError as error:
            raise InputError(
                f"Training diverged: {str(error).rstrip('.')}. The earlier checkpoints in {checkpoint.save_dir} are "
                "intact. Lower --lr, or add --warmup-updates or --clip-norm."
            ) from None


def _prepare_trainer(trainer: Trainer) -> None:
    if message := describe_reached_limit(trainer.task.cfg):
        logger.info(message)
        raise SystemExit(0)
    trainer.get_criterion().register_forward_hook(_validate_loss)
    prepare_resume(trainer)


def _validate_loss(criterion: nn.Module, inputs: object, outputs: tuple[Tensor, int, dict]) -> None:
    """Raise for a non-finite validation loss. fairseq checks only the gradients, and would save the checkpoint."""
    if not criterion.training and not outputs[0].isfinite().all():
        raise FloatingPointError("the validation loss is not finite")


def _prepare_save(trainer: Trainer) -> None:
    if key := find_non_finite_tensor(trainer.get_model().state_dict()):
        raise FloatingPointError(f"{key} is not finite after update {trainer.get_num_updates():,}")
    mark_save_in_progress(trainer.task.cfg)
