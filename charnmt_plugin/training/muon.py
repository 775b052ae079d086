"""Muon on the layers' weight matrices, combined with AdamW on all other parameters."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from charnmt_plugin import torch_compat
from charnmt_plugin.backends.cuda.graph_capture import CudaGraphCapturer
from charnmt_plugin.models.compute_dtype import has_native_bf16

ParameterGroup = dict[str, Any]
OptimizerState = Mapping[Tensor, dict[str, Tensor]]

_MUON_GROUP = "layer_matrices"


def mark_layer_matrices(model: nn.Module) -> None:
    """Assign the weights of `model`'s linear layers to Muon.

    The embeddings and the output projection are excluded: orthogonalization would mix the rows of different tokens.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and module.weight not in embeddings and "output_projection" not in name:
            vars(module.weight)["param_group"] = _MUON_GROUP  # The fp32 copies of --fp16 keep only this attribute.


class Float32NewtonSchulzMode(TorchFunctionMode):
    """Keeps Muon's Newton-Schulz iteration in fp32. torch casts it to bf16, which is far slower where emulated."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        is_bf16_cast = function is Tensor.bfloat16 or (function is Tensor.to and kwargs.get("dtype") is torch.bfloat16)
        return args[0].clone() if is_bf16_cast else function(*args, **kwargs)


def _step_group(optimizer: Optimizer, group: ParameterGroup, state: OptimizerState) -> None:
    """Run one step of `optimizer` on `group` and `state`, both of which loading a checkpoint replaces."""
    vars(optimizer).update(param_groups=[group], state=state)
    with nullcontext() if has_native_bf16(group["params"][0].device) else Float32NewtonSchulzMode():
        optimizer.step()


class _GraphedMuonStep:
    """Replays Muon's step, which launches over 20 kernels per matrix, as one CUDA graph.

    A graph cannot vary the learning rate, so it computes the update of zero matrices at learning rate 1.
    """

    def __init__(self, muon: Optimizer, group: ParameterGroup, state: OptimizerState) -> None:
        self._updates = [torch.zeros_like(matrix) for matrix in group["params"]]
        self._gradients = [torch.zeros_like(update) for update in self._updates]
        for update, gradient in zip(self._updates, self._gradients, strict=True):
            update.grad = gradient
        update_group = group | {"params": self._updates, "lr": 1.0, "weight_decay": 0.0}
        update_state = {update: state[matrix] for update, matrix in zip(self._updates, group["params"], strict=True)}
        capturer = CudaGraphCapturer(self._updates[0].device)
        self._graph, _ = capturer.capture_graph(lambda: _step_group(muon, update_group, update_state))

    @torch.no_grad()
    def __call__(self, group: ParameterGroup) -> None:
        matrices = group["params"]
        torch_compat.foreach_copy_(self._gradients, [matrix.grad for matrix in matrices])
        torch_compat.foreach_zero_(self._updates)
        self._graph.replay()
        torch_compat.foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch_compat.foreach_add_(matrices, self._updates, alpha=group["lr"])


class CombinedOptimizer(Optimizer):
    """One optimizer with two parameter groups: Muon's, from `mark_layer_matrices`, and AdamW's."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        *,
        lr: float,
        weight_decay: float,
        momentum: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        matrices: list[nn.Parameter] = []
        adam_parameters: list[nn.Parameter] = []
        for parameter in parameters:
            (matrices if getattr(parameter, "param_group", None) == _MUON_GROUP else adam_parameters).append(parameter)
        # Muon's updates are scaled to the RMS of AdamW's, so that both can share one learning rate.
        muon = torch.optim.Muon(
            matrices, lr=lr, weight_decay=weight_decay, momentum=momentum, adjust_lr_fn="match_rms_adamw"
        )
        adam = torch.optim.AdamW(adam_parameters, lr=lr, weight_decay=weight_decay, betas=betas, eps=eps, fused=True)
        super().__init__([muon.param_groups[0], adam.param_groups[0]], {})
        self._muon, self._adam = muon, adam
        self._graphed_step: _GraphedMuonStep | None = None

    def step(self, closure: object = None) -> Any:
        muon_group, adam_group = self.param_groups
        _step_group(self._adam, adam_group, self.state)
        if not all(matrix.is_cuda and matrix.grad is not None for matrix in muon_group["params"]):
            _step_group(self._muon, muon_group, self.state)
        elif self._graphed_step:
            self._graphed_step(muon_group)
        else:
            capturer = CudaGraphCapturer(muon_group["params"][0].device)
            capturer.warm_up(lambda: _step_group(self._muon, muon_group, self.state))
            self._graphed_step = _GraphedMuonStep(self._muon, muon_group, self.state)

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        super().load_state_dict(state_dict)
        self._graphed_step = None  # The graph refers to the previous momentum buffers.
