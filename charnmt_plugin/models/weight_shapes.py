"""The keys and shapes of a model's `state_dict`, computed without torch. They are part of the stored formats."""

from charnmt_plugin.models.config import ModelConfig, StackConfig
from charnmt_plugin.tokenization.tokenizer import PAD

type WeightShapes = dict[str, tuple[int, ...]]

_SOURCE_EMBEDDING = "encoder.embed_tokens.weight"
_TARGET_EMBEDDING = "decoder.embed_tokens.weight"
_OUTPUT_PROJECTION = "decoder.output_projection.weight"


def get_weight_aliases(config: ModelConfig) -> dict[str, str]:
    """Map each tied key to the last key of its group, whose value `load_state_dict` leaves in the shared tensor."""
    is_output_tied = config.share_decoder_input_output_embed
    aliases = {_TARGET_EMBEDDING: _OUTPUT_PROJECTION} if is_output_tied else {}
    if config.share_all_embeddings and config.family == "char_transformer" and not config.pool_words:
        aliases[_SOURCE_EMBEDDING] = _OUTPUT_PROJECTION if is_output_tied else _TARGET_EMBEDDING
    return aliases


def compute_weight_shapes(config: ModelConfig, source_vocab_size: int, target_vocab_size: int) -> WeightShapes:
    """Return the shape of every entry of the `state_dict`, tied ones included."""
    embed_dim = config.decoder_embed_dim
    is_shared = config.share_all_embeddings and not config.is_recurrent
    shapes: WeightShapes = {
        _TARGET_EMBEDDING: (max(source_vocab_size, target_vocab_size) if is_shared else target_vocab_size, embed_dim)
    }
    is_output_tied = config.share_decoder_input_output_embed
    shapes[_OUTPUT_PROJECTION] = shapes[_TARGET_EMBEDDING] if is_output_tied else (target_vocab_size, embed_dim)
    if config.is_recurrent:
        return shapes | _describe_convolutions(config, source_vocab_size) | _describe_rnn(config)
    if config.filters:
        shapes |= _describe_convolutions(config, source_vocab_size)
        shapes |= _describe_linear("encoder.front.projection", sum(config.filters), config.encoder_embed_dim)
    elif config.pool_words:
        shapes["encoder.front.ngrams"] = config.ngram_rows, config.encoder_embed_dim
    elif is_shared:
        shapes[_SOURCE_EMBEDDING] = shapes[_TARGET_EMBEDDING]
    else:
        shapes[_SOURCE_EMBEDDING] = source_vocab_size, config.encoder_embed_dim
    if config.decoder_ngrams:
        shapes["decoder.ngrams"] = config.ngram_rows, embed_dim
    shapes |= _describe_stack("encoder", config.encoder, {"self_attn": config.encoder_embed_dim})
    kv_dims = {"self_attn": embed_dim, "encoder_attn": config.encoder_embed_dim}
    return shapes | _describe_stack("decoder", config.decoder, kv_dims)


def _describe_linear(name: str, in_features: int, out_features: int) -> WeightShapes:
    return {f"{name}.weight": (out_features, in_features), f"{name}.bias": (out_features,)}


def _describe_layer_norm(name: str, embed_dim: int) -> WeightShapes:
    return {f"{name}.weight": (embed_dim,), f"{name}.bias": (embed_dim,)}


def _describe_stack(side: str, stack: StackConfig, kv_dims: dict[str, int]) -> WeightShapes:
    """`kv_dims` maps each attention module of a layer to the input dimension of its keys and values."""
    embed_dim = stack.embed_dim
    shapes = _describe_layer_norm(f"{side}.layer_norm", embed_dim) if stack.normalize_before else {}
    if stack.learned_position_count:  # fairseq's positions start after the padding index.
        shapes[f"{side}.embed_positions.weight"] = PAD + 1 + stack.learned_position_count, embed_dim
    for layer in (f"{side}.layers.{index}" for index in range(stack.num_layers)):
        for attention, kv_dim in kv_dims.items():
            for projection, in_features in (("q", embed_dim), ("k", kv_dim), ("v", kv_dim), ("out", embed_dim)):
                shapes |= _describe_linear(f"{layer}.{attention}.{projection}_proj", in_features, embed_dim)
            shapes |= _describe_layer_norm(f"{layer}.{attention}_layer_norm", embed_dim)
        shapes |= _describe_linear(f"{layer}.fc1", embed_dim, stack.ffn_embed_dim)
        shapes |= _describe_linear(f"{layer}.fc2", stack.ffn_embed_dim, embed_dim)
        shapes |= _describe_layer_norm(f"{layer}.final_layer_norm", embed_dim)
    return shapes


def _describe_convolutions(config: ModelConfig, vocab_size: int) -> WeightShapes:
    char_embed_dim, num_channels = config.char_embed_dim, sum(config.filters)
    shapes: WeightShapes = {"encoder.front.embed_tokens.weight": (vocab_size, char_embed_dim)}
    for index, filter_count in enumerate(config.filters):
        shapes |= _describe_linear(f"encoder.front.convolutions.{index}", (index + 1) * char_embed_dim, filter_count)
    for index in range(config.highway_layers):
        shapes |= _describe_linear(f"encoder.front.highways.{index}.transform_and_gate", num_channels, 2 * num_channels)
    return shapes


def _describe_gru_layers(name: str, input_sizes: list[int], hidden_size: int) -> WeightShapes:
    shapes: WeightShapes = {}
    for index, input_size in enumerate(input_sizes):
        shapes |= _describe_linear(f"{name}.{index}.from_input", input_size, 3 * hidden_size)
        shapes |= _describe_linear(f"{name}.{index}.from_state", hidden_size, 3 * hidden_size)
    return shapes


def _describe_rnn(config: ModelConfig) -> WeightShapes:
    embed_dim, hidden_size = config.decoder_embed_dim, config.decoder_hidden_size
    context_size = 2 * config.encoder_hidden_size
    encoder_input_sizes = [sum(config.filters), *[context_size] * (config.encoder_layers - 1)]
    decoder_input_sizes = [embed_dim + context_size, *[hidden_size] * (config.decoder_layers - 1)]
    return {
        **_describe_gru_layers("encoder.forwards", encoder_input_sizes, config.encoder_hidden_size),
        **_describe_gru_layers("encoder.backwards", encoder_input_sizes, config.encoder_hidden_size),
        **_describe_gru_layers("decoder.layers", decoder_input_sizes, hidden_size),
        **_describe_linear("decoder.first_states", context_size, config.decoder_layers * hidden_size),
        **_describe_linear("decoder.keys", context_size, embed_dim),
        **_describe_linear("decoder.query", embed_dim + hidden_size, embed_dim),
        **_describe_linear("decoder.readout", embed_dim + context_size + hidden_size, embed_dim),
        "decoder.energy": (embed_dim,),
    }
