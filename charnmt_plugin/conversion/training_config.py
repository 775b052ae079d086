"""The training config that fairseq's commands expect in a checkpoint, for a model that has none."""

from dataclasses import asdict
from typing import Any

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf

from charnmt_bridge import TASK_FLAGS
from charnmt_plugin.checkpoints.format import CheckpointState
from charnmt_plugin.checkpoints.validation import parse_model_config, report_as_corruption
from charnmt_plugin.models.config import ModelConfig


def build_default_training_config(config: ModelConfig, data_path: str) -> dict[str, Any]:
    """Return the `cfg` that fairseq-train would save for `config`, with every other flag at its default."""
    arch = "char_transformer_base" if config.family == "char_transformer" else config.family
    args = options.parse_args_and_arch(options.get_training_parser(), [data_path, *TASK_FLAGS, "--arch", arch])
    cfg: Any = OmegaConf.to_container(convert_namespace_to_omegaconf(args), resolve=True, enum_to_str=True)
    cfg["model"] |= asdict(config) | {"has_own_vocabulary": True}
    return cfg


def complete_training_config(state: CheckpointState, name: str) -> None:
    """Add the default training config to the `state` of a model directory, or of an average of model directories."""
    if isinstance(cfg := state.get("cfg"), dict) and cfg.keys() == {"task", "model"}:
        with report_as_corruption(name, "model config"):
            config = parse_model_config(cfg["model"])
        state["cfg"] = build_default_training_config(config, ".")
