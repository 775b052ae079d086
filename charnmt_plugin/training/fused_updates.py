"""Fused equivalents of fairseq's gradient scaling, gradient clipping and Adam step, which loop over the parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from charnmt_plugin import torch_compat


class _ParameterOwner(Protocol):
    params: Iterable[Tensor]


def _get_gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    gradients = (parameter.grad for parameter in ([parameters] if isinstance(parameters, Tensor) else parameters))
    return [gradient for gradient in gradients if gradient is not None]


@torch.no_grad()
def multiply_grads(optimizer: _ParameterOwner, factor: float | Tensor) -> None:
    """Multiply all gradients of `optimizer` by `factor`, in place."""
    if gradients := _get_gradients(optimizer.params):
        # On a CPU, a Python scalar would be rounded to the gradients' dtype, perhaps to 0.
        torch_compat.foreach_mul_(gradients, torch.tensor(float(factor)) if gradients[0].is_cpu else float(factor))


@torch.no_grad()
def clip_grad_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Return the gradients' total L2 norm, and scale them down to `max_norm` if that is positive."""
    if not (gradients := _get_gradients(parameters)):
        return torch.tensor(0.0)
    norm = torch.stack(torch_compat.foreach_norm(gradients, 2, dtype=torch.float32)).norm()
    norm = aggregate_norm_fn(norm) if aggregate_norm_fn else norm
    if max_norm > 0:
        torch_compat.foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp_(max=1))
    return norm


@torch.no_grad()
def step_adam(adam: torch.optim.Optimizer) -> None:
    """Run one step of fairseq's Adam on fp32 parameters. The state keeps its format, so checkpoints are compatible."""
    for group in adam.param_groups:
        entries_by_step = defaultdict(list)
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                if not (state := adam.state[parameter]):
                    state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] += 1
                entries_by_step[state["step"]].append((parameter, gradient, state["exp_avg"], state["exp_avg_sq"]))
        beta1, beta2 = group["betas"]
        for step, entries in entries_by_step.items():
            parameters, gradients, first_moments, second_moments = map(list, zip(*entries, strict=True))
            steps = [torch.full((), float(step), device=parameters[0].device)] * len(entries)
            torch_compat.fused_adamw_(
                *(parameters, gradients, first_moments, second_moments, [], steps),
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"] / math.sqrt(1 - beta2**step),  # fairseq adds it before the bias correction.
                amsgrad=False,
                maximize=False,
            )
