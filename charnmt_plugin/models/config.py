"""A model's configuration, and the presets that --arch selects."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from charnmt_plugin.errors import InputError

ACTIVATIONS = ("relu", "gelu")
ModelFamily = Literal["char_transformer", "conv_pool_highway", "char_rnn"]
Options = dict[str, Any]  # Values of ModelConfig's fields, by name.


def config_field(default: object, help_text: str) -> Any:
    """Return a dataclass field that fairseq turns into a flag with this default and help text."""
    return field(default=default, metadata={"help": help_text})


class StackConfig(NamedTuple):
    """The options of the encoder or of the decoder."""

    num_layers: int
    embed_dim: int
    ffn_embed_dim: int
    num_heads: int
    normalize_before: bool
    learned_position_count: int  # 0 selects sinusoidal positions.


@dataclass(frozen=True)
class ModelConfig:
    """Each field is a flag of fairseq-train, with the name that upstream fairseq's `transformer` uses, if any."""

    encoder_layers: int = config_field(6, "number of encoder layers")
    encoder_embed_dim: int = config_field(512, "encoder embedding dimension")
    encoder_ffn_embed_dim: int = config_field(2048, "encoder feed-forward dimension")
    encoder_attention_heads: int = config_field(8, "number of encoder attention heads")
    encoder_normalize_before: bool = config_field(False, "apply layer normalization before each encoder sublayer")
    decoder_layers: int = config_field(6, "number of decoder layers")
    decoder_embed_dim: int = config_field(512, "decoder embedding dimension")
    decoder_ffn_embed_dim: int = config_field(2048, "decoder feed-forward dimension")
    decoder_attention_heads: int = config_field(8, "number of decoder attention heads")
    decoder_normalize_before: bool = config_field(False, "apply layer normalization before each decoder sublayer")
    share_all_embeddings: bool = config_field(True, "tie the source, target and output embeddings")
    share_decoder_input_output_embed: bool = config_field(True, "tie the target and output embeddings")
    activation_fn: str = config_field("relu", "feed-forward activation: relu or gelu")
    dropout: float = config_field(0.1, "dropout on embeddings and on each sublayer's output")
    attention_dropout: float = config_field(0.0, "dropout on attention weights")
    activation_dropout: float = config_field(0.0, "dropout inside the feed-forward sublayer")
    conv_filters: str = config_field("", "front-end: comma-separated filter counts for kernel sizes 1, 2, ...")
    char_embed_dim: int = config_field(128, "front-end: source character embedding dimension")
    pool_stride: int = config_field(5, "front-end: max-pooling stride, in characters")
    highway_layers: int = config_field(2, "front-end: number of highway layers")
    encoder_hidden_size: int = config_field(0, "char_rnn: encoder hidden size per direction")
    decoder_hidden_size: int = config_field(0, "char_rnn: decoder hidden size")
    encoder_learned_pos: bool = config_field(False, "use learned position embeddings in the encoder")
    decoder_learned_pos: bool = config_field(False, "use learned position embeddings in the decoder")
    learned_positions: int = config_field(1024, "number of learned positions; later positions reuse the last")
    pool_words: bool = config_field(False, "embed each source word as the sum of its character n-gram embeddings")
    decoder_ngrams: bool = config_field(False, "add n-gram embeddings to the decoder's character embeddings")
    word_positions: bool = config_field(False, "count the decoder's positions in words instead of characters")
    ngram_rows: int = config_field(16_384, "number of hash buckets in each n-gram embedding matrix")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in DROPOUT_FIELDS and not 0 <= value < 1:
                raise InputError(f"{format_flag(name, value)} must be at least 0 and below 1.")
            minimum = 0 if name in ("highway_layers", *_RNN_FIELDS) else 1
            if name not in DROPOUT_FIELDS and type(value) is int and value < minimum:
                raise InputError(f"{format_flag(name, value)} must be at least {minimum}.")
        for side, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            embed_dim, num_heads = stack.embed_dim, stack.num_heads
            if embed_dim % num_heads or embed_dim % 2 or embed_dim < 4:
                raise InputError(
                    f"--{side}-embed-dim {embed_dim} must be even, at least 4, and a multiple of "
                    f"--{side}-attention-heads {num_heads}."
                )
        if self.activation_fn not in ACTIVATIONS:
            raise InputError(f"--activation-fn {self.activation_fn} must be {' or '.join(ACTIVATIONS)}.")
        filter_counts = self.conv_filters.split(",") if self.conv_filters else []
        if not all(count.strip().isdecimal() and int(count) for count in filter_counts):
            raise InputError(f"--conv-filters {self.conv_filters} must be positive counts such as 64,64,96.")

    def validate_merges(self, **merges: int) -> None:
        """Reject a word-level option on a side with subwords. The keywords are `source` and `target`."""
        for name in self.word_options:
            if merges[side := "source" if name == "pool_words" else "target"]:
                raise InputError(
                    f"{format_flag(name, True)} works on characters, but the {side} has {merges[side]:,} merges. "
                    f"Pass --{side}-merges 0."
                )

    @property
    def encoder(self) -> StackConfig:
        return self._get_stack_config("encoder")

    @property
    def decoder(self) -> StackConfig:
        return self._get_stack_config("decoder")

    @property
    def family(self) -> ModelFamily:
        if self.is_recurrent:
            return "char_rnn"
        return "conv_pool_highway" if self.conv_filters else "char_transformer"

    @property
    def filters(self) -> list[int]:
        return [int(count) for count in self.conv_filters.split(",") if count]

    @property
    def word_options(self) -> list[str]:
        return [name for name in WORD_OPTION_FIELDS if vars(self)[name]]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.decoder_hidden_size)

    @property
    def structural_options(self) -> Options:
        return {name: value for name, value in vars(self).items() if name not in DROPOUT_FIELDS}

    @property
    def upstream_options(self) -> Options:
        """The options that upstream fairseq's `transformer` also has."""
        plugin_fields = *_FRONT_END_FIELDS, *_RNN_FIELDS, *WORD_OPTION_FIELDS, "ngram_rows", "learned_positions"
        return {name: value for name, value in vars(self).items() if name not in plugin_fields}

    @classmethod
    def from_options(cls, config: Mapping[str, Any]) -> "ModelConfig":
        return cls(**extract_model_options(config))

    def _get_stack_config(self, side: str) -> StackConfig:
        options = vars(self)
        return StackConfig(
            num_layers=options[f"{side}_layers"],
            embed_dim=options[f"{side}_embed_dim"],
            ffn_embed_dim=options[f"{side}_ffn_embed_dim"],
            num_heads=options[f"{side}_attention_heads"],
            normalize_before=options[f"{side}_normalize_before"],
            learned_position_count=self.learned_positions if options[f"{side}_learned_pos"] else 0,
        )


DROPOUT_FIELDS = ("dropout", "attention_dropout", "activation_dropout")
_FRONT_END_FIELDS = ("conv_filters", "char_embed_dim", "pool_stride", "highway_layers")
_RNN_FIELDS = ("encoder_hidden_size", "decoder_hidden_size")
_DECODER_WORD_OPTION_FIELDS = ("decoder_ngrams", "word_positions")
WORD_OPTION_FIELDS = ("pool_words", *_DECODER_WORD_OPTION_FIELDS)


def _prefix_both_sides(**options: object) -> Options:
    return {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in options.items()}


_SMALL_TRANSFORMER = _prefix_both_sides(
    layers=3, embed_dim=256, ffn_embed_dim=1024, attention_heads=4, normalize_before=True
)

_NGRAM_TRANSFORMER = {**_prefix_both_sides(normalize_before=True), **dict.fromkeys(WORD_OPTION_FIELDS, True)}

_BASE_FRONT_END = {"conv_filters": "200,200,250,250,300,300,300,300"}
_SMALL_FRONT_END = {"conv_filters": "64,64,80,80,96,96,96,96", "char_embed_dim": 64}
_RNN_LAYER_COUNTS = {"encoder_layers": 1, "decoder_layers": 2, "highway_layers": 4}
_TRANSFORMER_FIELDS = (
    *_prefix_both_sides(ffn_embed_dim=None, attention_heads=None, normalize_before=None, learned_pos=None),
    *(
        "encoder_embed_dim",
        "activation_fn",
        "attention_dropout",
        "activation_dropout",
        *WORD_OPTION_FIELDS,
        "ngram_rows",
    ),
)

ARCHITECTURES: dict[str, Options] = {
    "char_transformer_base": {},
    "char_transformer_base_wide": _prefix_both_sides(ffn_embed_dim=2650),
    "char_transformer_small": _SMALL_TRANSFORMER,
    "char_ngram_base": {**_NGRAM_TRANSFORMER, "encoder_layers": 8, "decoder_layers": 2},
    "char_ngram_small": {
        **_NGRAM_TRANSFORMER,
        **_prefix_both_sides(embed_dim=128, ffn_embed_dim=512, attention_heads=4),
        "encoder_layers": 4,
        "decoder_layers": 1,
    },
    "conv_pool_highway": {**_prefix_both_sides(normalize_before=True), **_BASE_FRONT_END, "dropout": 0.0},
    "conv_pool_highway_small": {**_SMALL_TRANSFORMER, **_SMALL_FRONT_END},
    "char_rnn": {
        **_RNN_LAYER_COUNTS,
        **_BASE_FRONT_END,
        "encoder_hidden_size": 512,
        "decoder_hidden_size": 1024,
        "dropout": 0.0,
    },
    "char_rnn_small": {
        **_RNN_LAYER_COUNTS,
        **_SMALL_FRONT_END,
        **_prefix_both_sides(hidden_size=256),
        "decoder_embed_dim": 128,
    },
}


def format_flag(name: str, value: object) -> str:
    """Return the command-line spelling of option `name` with `value`."""
    flag_name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag_name}" if value else f"--no-{flag_name}"
    return f"--{flag_name} {shlex.quote(str(value))}"


def extract_model_options(config: Mapping[str, Any]) -> Options:
    """Return the fields of `ModelConfig` that are set in `config`."""
    names = (option.name for option in fields(ModelConfig))
    return {name: config[name] for name in names if name in config and config[name] is not None}


def resolve_model_config(
    arch: str, flags: Options, *, can_tie: bool, parent: ModelConfig | None = None, target_merges: int = 0
) -> ModelConfig:
    """Return the preset of `arch`, overridden by the options of `parent` and then by `flags`.

    `can_tie` says whether one vocabulary is a prefix of the other, so that both can share an embedding matrix.
    With `target_merges` above 0, the preset's word-level decoder options are off, so that one --arch serves both a
    parent that writes subwords and its child.
    """
    preset_config = ModelConfig(**ARCHITECTURES[arch])
    preset, has_front_end = vars(preset_config), bool(preset_config.filters)
    inapplicable_fields = (
        *(_TRANSFORMER_FIELDS if preset_config.is_recurrent else _RNN_FIELDS),
        *(("pool_words",) if has_front_end else _FRONT_END_FIELDS),
    )
    for name, value in flags.items():
        if name in inapplicable_fields and value != preset[name]:
            raise InputError(f"{format_flag(name, value)} does not apply to --arch {arch}. Remove the flag.")
        if name in ("conv_filters", *_RNN_FIELDS) and preset[name] and not value:
            raise InputError(f"{format_flag(name, value)} would remove a part of --arch {arch}. Choose another --arch.")
    if target_merges:
        preset = preset | dict.fromkeys(_DECODER_WORD_OPTION_FIELDS, False)
    if parent:
        options = preset | _get_inherited_options(parent, arch, flags) | flags
    else:
        # As in upstream fairseq, the decoder's dimensions default to the encoder's.
        dimensions = (name for name in ("embed_dim", "ffn_embed_dim") if f"encoder_{name}" in flags)
        options = preset | {f"decoder_{name}": flags[f"encoder_{name}"] for name in dimensions} | flags

    encoder_dim, decoder_dim = options["encoder_embed_dim"], options["decoder_embed_dim"]
    conflicts = {
        "the convolutional front-end has a separate embedding matrix": has_front_end,
        "--pool-words has a separate embedding matrix": options["pool_words"],
        "the two languages have separate dictionaries": not can_tie,
        f"--encoder-embed-dim {encoder_dim} differs from --decoder-embed-dim {decoder_dim}": encoder_dim != decoder_dim,
        "--no-share-decoder-input-output-embed is set": flags.get("share_decoder_input_output_embed") is False,
    }
    for conflict in filter(conflicts.get, conflicts):
        if flags.get("share_all_embeddings"):
            raise InputError(f"--share-all-embeddings is impossible: {conflict}. Remove the flag.")
        options["share_all_embeddings"] = False
    options["share_decoder_input_output_embed"] |= options["share_all_embeddings"]
    return ModelConfig(**options)


def _get_inherited_options(parent: ModelConfig, arch: str, flags: Options) -> Options:
    """Return the options that a child takes from `parent`. Reject an `arch` or `flags` that conflict with them."""
    family = ModelConfig(**ARCHITECTURES[arch]).family
    has_front_end = family != "char_transformer"
    if parent.is_recurrent != (family == "char_rnn"):
        parent_family = "a char_rnn" if parent.is_recurrent else "a Transformer"
        raise InputError(f"The parent is {parent_family}, so its child must be one too, not {arch}. Change --arch.")
    if parent.filters and not has_front_end:
        raise InputError(f"The parent is a conv_pool_highway, so its child must be one too, not {arch}. Change --arch.")
    if parent.pool_words and has_front_end:
        raise InputError(
            f"The parent has --pool-words, so its child must be a char_transformer, not {arch}. Change --arch."
        )
    # A child sets its dropout rates, and may add a front-end or word-level options that its parent lacks.
    child_fields = {*DROPOUT_FIELDS, *(() if parent.filters else _FRONT_END_FIELDS), *WORD_OPTION_FIELDS} - set(
        parent.word_options
    )
    child_fields |= set() if parent.pool_words or parent.decoder_ngrams else {"ngram_rows"}
    inherited = {name: value for name, value in vars(parent).items() if name not in child_fields}
    # The wide preset differs only in its dimensions, so they count as explicit flags.
    requested = {name: (value, f"--arch {arch}") for name, value in ARCHITECTURES[arch].items() if "wide" in arch}
    requested |= {name: (value, format_flag(name, value)) for name, value in flags.items()}
    if parent.share_all_embeddings:
        requested.pop("share_decoder_input_output_embed", None)
    for name, (value, origin) in requested.items():
        if inherited.get(name, value) != value:
            raise InputError(
                f"{origin} conflicts with the parent's {format_flag(name, inherited[name])}. "
                "A child inherits its parent's model configuration. Remove the flag."
            )
    return inherited
