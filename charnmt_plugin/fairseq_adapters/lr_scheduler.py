"""Registers --lr-scheduler linear_in_time, for comparing models of different speeds at an equal training time."""

from dataclasses import dataclass
from typing import Any

from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

from charnmt_bridge import training_patches
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.config import config_field

NAME = "linear_in_time"


@dataclass
class LinearInTimeConfig(FairseqDataclass):
    warmup_updates: int = config_field(0, "increase the learning rate from zero over this many updates")
    lr: Any = II("optimization.lr")
    stop_time_hours: float = II("optimization.stop_time_hours")


@register_lr_scheduler(NAME, dataclass=LinearInTimeConfig)
class LinearInTime(FairseqLRScheduler):
    """Decays the learning rate linearly to zero at --stop-time-hours."""

    def __init__(self, cfg: LinearInTimeConfig, optimizer: FairseqOptimizer) -> None:
        super().__init__(cfg, optimizer)
        if cfg.stop_time_hours <= 0:
            raise InputError(f"--lr-scheduler {NAME} needs --stop-time-hours.")

    def step_update(self, num_updates: int) -> float:
        remaining_fraction = 1 - self.get_training_seconds() / (3600 * self.cfg.stop_time_hours)
        warmup_factor = min((num_updates + 1) / (self.cfg.warmup_updates + 1), 1)
        self.optimizer.set_lr(self.cfg.lr[0] * warmup_factor * max(remaining_fraction, 0))
        return self.optimizer.get_lr()

    def get_training_seconds(self) -> float:
        """Return the cumulative training time. The bridge binds this method to the trainer's clock."""
        return 0.0


training_patches.patch_scheduler_clock(LinearInTime)
