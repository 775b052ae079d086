"""Patches that reduce the host overhead of fairseq's training step. Only charnmt's task applies them."""

from collections.abc import Callable
from functools import cache

import torch
from fairseq import optim, utils
from fairseq.optim.adam import Adam
from fairseq.trainer import Trainer

_CACHED_CONFIG_GROUPS = ("common", "distributed_training", "ema", "optimization")


@cache  # Apply the patch once per process.
def patch_parameter_updates(
    multiply_grads: Callable[..., None], clip_grad_norm: Callable[..., torch.Tensor], step_adam: Callable[[Adam], None]
) -> None:
    """Replace fairseq's per-parameter loops, which take a GPU longer than the forward and backward passes."""
    upstream_step = Adam.step

    def run_fused_step(adam: Adam, closure: Callable[[], float] | None = None) -> float | None:
        # The fused step needs fp32 parameters, which --memory-efficient-fp16 lacks.
        if closure or any(tensor.dtype != torch.float32 for group in adam.param_groups for tensor in group["params"]):
            return upstream_step(adam, closure)
        step_adam(adam)
        return None

    optim.FairseqOptimizer.multiply_grads, utils.clip_grad_norm_ = multiply_grads, clip_grad_norm
    Adam.step = run_fused_step


@cache  # Apply the patch once per process.
def patch_train_step() -> None:
    """Avoid 50 omegaconf lookups and the seeding of unused device types, which take as long as a GPU's update."""
    train_step = Trainer.train_step

    def train_step_with_cached_config(trainer: Trainer, *args: object, **kwargs: object) -> object:
        # Python calls omegaconf's `__getattr__` only for attributes that are not in the node's `__dict__`.
        if "cached_config" not in vars(trainer):
            groups = {name: trainer.cfg[name] for name in _CACHED_CONFIG_GROUPS}
            trainer.cached_config = [(trainer.cfg, groups), *((group, dict(group)) for group in groups.values())]
        for node, values in trainer.cached_config:
            vars(node).update(values)
        try:
            return train_step(trainer, *args, **kwargs)
        finally:
            for node, values in trainer.cached_config:
                for name in values:
                    vars(node).pop(name, None)

    def set_seed(trainer: Trainer) -> None:
        seed = trainer.cfg.common.seed + trainer.get_num_updates()
        torch.default_generator.manual_seed(seed)
        if trainer.cuda:
            torch.cuda.manual_seed(seed)

    Trainer.train_step, Trainer._set_seed = train_step_with_cached_config, set_seed
