"""Registers --optimizer muon: Muon on the layers' weight matrices, and AdamW on all other parameters."""

import ast
from collections.abc import Iterable

from fairseq.optim import FairseqOptimizer, register_optimizer
from torch import nn

from charnmt_bridge.training_patches import register_optimizer_build_hook
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters.config import MuonConfig
from charnmt_plugin.training.muon import CombinedOptimizer, mark_layer_matrices

NAME = "muon"


@register_optimizer(NAME, dataclass=MuonConfig)
class MuonWithAdam(FairseqOptimizer):  # Checkpoints store this class name, and fairseq compares it on resume.
    def __init__(self, cfg: MuonConfig, params: Iterable[nn.Parameter]) -> None:
        super().__init__(cfg)
        if cfg.memory_efficient_fp16:
            raise InputError("Muon needs fp32 weights. Replace --memory-efficient-fp16 with --fp16.")
        betas = tuple(ast.literal_eval(str(cfg.adam_betas)))
        self._optimizer = CombinedOptimizer(
            params, momentum=cfg.muon_momentum, betas=betas, eps=cfg.adam_eps, **self.optimizer_config
        )

    @property
    def optimizer_config(self) -> dict[str, float]:
        return {"lr": self.cfg.lr[0], "weight_decay": self.cfg.weight_decay}


register_optimizer_build_hook(NAME, mark_layer_matrices)
