"""Export to a float32 CTranslate2 model. CTranslate2 quantizes it at load time, according to `compute_type`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.errors import make_missing_extra_error
from charnmt_plugin.models.embeddings import FIRST_POSITION, get_sinusoid_table

try:
    from ctranslate2 import specs
except ImportError:
    raise make_missing_extra_error("ctranslate2", "This export") from None


def write_model(checkpoint: Checkpoint, directory: Path) -> None:
    """Write the model and both vocabularies to `directory`."""
    config, pair = checkpoint.config, checkpoint.metadata.vocabularies
    activation = {"relu": specs.Activation.RELU, "gelu": specs.Activation.GELU}[config.activation_fn]
    max_positions = checkpoint.metadata.lengths.max_positions
    stack_specs = []
    for side, spec_class in (("encoder", specs.TransformerEncoderSpec), ("decoder", specs.TransformerDecoderSpec)):
        num_layers, num_heads, pre_norm, has_learned_positions = (
            getattr(config, f"{side}_{name}")
            for name in ("layers", "attention_heads", "normalize_before", "learned_pos")
        )
        stack_spec = spec_class(num_layers, num_heads, pre_norm=pre_norm, activation=activation)
        _populate_stack(stack_spec, _ModuleWeights(checkpoint.weights, side), max_positions, has_learned_positions)
        stack_specs.append(stack_spec)
    model_spec = specs.TransformerSpec(*stack_specs)
    model_spec.register_source_vocabulary(pair.source.tokens)
    model_spec.register_target_vocabulary(pair.target.tokens)
    model_spec.config.decoder_start_token = model_spec.config.eos_token
    model_spec.config.add_source_eos = True
    model_spec.validate()
    model_spec.optimize()
    model_spec.save(str(directory))


@dataclass(frozen=True)
class _ModuleWeights:
    """A view of the weights whose keys start with one module's `prefix`."""

    weights: dict[str, torch.Tensor]
    prefix: str

    def get_submodule(self, name: str) -> "_ModuleWeights":
        return _ModuleWeights(self.weights, f"{self.prefix}.{name}")

    def __getitem__(self, key: str) -> np.ndarray:
        return self.weights[f"{self.prefix}.{key}"].numpy()

    def populate_linear(self, spec: specs.common_spec.LinearSpec, *names: str) -> None:
        """Fuse the linear layers `names` into `spec`."""
        spec.weight = np.concatenate([self[f"{name}.weight"] for name in names])
        spec.bias = np.concatenate([self[f"{name}.bias"] for name in names])

    def populate_layer_norm(self, spec: specs.common_spec.LayerNormSpec, name: str) -> None:
        spec.gamma, spec.beta = self[f"{name}.weight"], self[f"{name}.bias"]


def _populate_stack(
    spec: specs.TransformerEncoderSpec | specs.TransformerDecoderSpec,
    weights: _ModuleWeights,
    max_positions: int,
    has_learned_positions: bool,
) -> None:
    """Copy the encoder's or the decoder's weights to `spec`."""
    is_decoder = isinstance(spec, specs.TransformerDecoderSpec)
    embeddings = weights["embed_tokens.weight"]  # [vocab_size, embed_dim]
    (spec.embeddings if is_decoder else spec.embeddings[0]).weight = embeddings
    if has_learned_positions:
        spec.position_encodings.encodings = weights["embed_positions.weight"][FIRST_POSITION:]
    else:
        sinusoids = get_sinusoid_table(max_positions, embeddings.shape[1], torch.device("cpu"))
        spec.position_encodings.encodings = sinusoids[:max_positions].numpy()
    if spec.pre_norm:
        weights.populate_layer_norm(spec.layer_norm, "layer_norm")
    if is_decoder:
        spec.projection.weight = weights["output_projection.weight"]
    for index, layer_spec in enumerate(spec.layer):
        layer = weights.get_submodule(f"layers.{index}")
        _populate_attention(layer_spec.self_attention, layer, "self_attn", ["q_proj", "k_proj", "v_proj"])
        if is_decoder:
            _populate_attention(layer_spec.attention, layer, "encoder_attn", ["q_proj"], ["k_proj", "v_proj"])
        layer.populate_linear(layer_spec.ffn.linear_0, "fc1")
        layer.populate_linear(layer_spec.ffn.linear_1, "fc2")
        layer.populate_layer_norm(layer_spec.ffn.layer_norm, "final_layer_norm")


def _populate_attention(
    spec: specs.attention_spec.MultiHeadAttentionSpec, layer: _ModuleWeights, name: str, *fused_groups: list[str]
) -> None:
    """Copy the attention module `name` to `spec`. Each of `fused_groups` becomes one input projection."""
    layer.populate_layer_norm(spec.layer_norm, f"{name}_layer_norm")
    for linear_spec, projections in zip(spec.linear, [*fused_groups, ["out_proj"]], strict=True):
        layer.get_submodule(name).populate_linear(linear_spec, *projections)
