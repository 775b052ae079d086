"""Widen a trained small model to Base size, with nearly the same predictions: widen.py SMALL BASE

Decoding time depends on the output distribution, and Base cannot be trained to convergence on a CPU. The widened model
has Base's FLOPs: its added heads, dimensions and layers are computed, and then multiplied by zero.
"""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor

from charnmt_plugin.checkpoints.format import Checkpoint, read_state
from charnmt_plugin.models.config import resolve_model_config
from charnmt_plugin.models.transformer import Transformer


def _widen_tensor(key: str, wide: Tensor, narrow: Tensor | None) -> None:
    """Write the small model's tensor `narrow` into `wide`, in place. `narrow` is None for an added layer.

    Each hidden dimension is duplicated. Only the even copy is read, because its sinusoids are nearly unchanged.
    """
    module = key.rpartition(".")[0]
    writes_residual_stream = module.endswith(("out_proj", "fc2"))
    if writes_residual_stream:
        wide.zero_()
    if narrow is None:
        return
    if module.endswith(("embed_tokens", "output_projection")):
        wide.copy_(narrow.repeat_interleave(2, dim=1) / math.sqrt(2))
    elif module == "decoder.layer_norm":
        wide[0::2], wide[1::2] = narrow * math.sqrt(2), 0
    elif module.endswith("layer_norm") or (writes_residual_stream and narrow.dim() == 1):
        wide.copy_(narrow.repeat_interleave(2))
    elif writes_residual_stream:
        wide[:, : narrow.shape[1]] = narrow.repeat_interleave(2, dim=0)
    elif narrow.dim() == 1:
        wide[: len(narrow)] = narrow
    else:
        wide[: len(narrow), 0::2], wide[: len(narrow), 1::2] = narrow, 0


def main(small_path: str, base_path: str) -> None:
    state = read_state(small_path)
    small = Checkpoint.from_state(state, small_path)
    pre_norm = {"encoder_normalize_before": True, "decoder_normalize_before": True}
    config = resolve_model_config("char_transformer_base", pre_norm, can_tie=True)
    torch.manual_seed(0)
    vocabularies = small.metadata.vocabularies
    weights = Transformer(config, len(vocabularies.source), len(vocabularies.target)).state_dict()
    for key, wide in weights.items():
        _widen_tensor(key, wide, small.weights.get(key))
    Checkpoint(small.metadata, config, weights).save(Path(base_path), state)


if __name__ == "__main__":
    main(*sys.argv[1:])
