"""A model's metadata, config and weights in memory, without torch."""

from dataclasses import dataclass

import numpy as np

from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.weight_shapes import get_weight_aliases


@dataclass
class NumpyCheckpoint:
    metadata: CheckpointMetadata
    config: ModelConfig
    weights: dict[str, np.ndarray]  # Every key of the `state_dict`, in float16 or float32. Tied keys share an array.
    update_count: int | None

    @property
    def distinct_weights(self) -> dict[str, np.ndarray]:
        """The weights, with one key for each group of tied keys."""
        aliases = get_weight_aliases(self.config)
        return {key: weight for key, weight in self.weights.items() if key not in aliases}

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.distinct_weights.values())


def tie_weights(weights: dict[str, np.ndarray], config: ModelConfig) -> dict[str, np.ndarray]:
    """Return `weights` with every tied key referring to its group's array."""
    return weights | {alias: weights[key] for alias, key in get_weight_aliases(config).items() if key in weights}
