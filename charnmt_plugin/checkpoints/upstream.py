"""In-memory conversion of an upstream fairseq `transformer` checkpoint to a `Checkpoint`."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import Tensor

from charnmt_bridge import is_charnmt_checkpoint
from charnmt_plugin.checkpoints.format import Checkpoint, CheckpointState, validate_weights
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.checkpoints.validation import report_as_corruption
from charnmt_plugin.data.data_bin import read_dictionary
from charnmt_plugin.data.external_tokenizer import TOKENIZER_FLAGS_HINT
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.config import ModelConfig, extract_model_options, format_flag
from charnmt_plugin.models.embeddings import FIRST_POSITION, resize_position_embeddings
from charnmt_plugin.tokenization.vocabulary import Vocabulary, VocabularyPair

type _Options = dict[str, Any]  # One section of a fairseq config, flattened.

# Model options that charnmt's layers do not implement.
_UNSUPPORTED_MODEL_OPTIONS = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "layernorm_embedding",
    "no_cross_attention",
    "no_decoder_final_norm",
    "no_scale_embedding",
    "no_token_positional_embeddings",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)
# Task options that add tokens to the text or replace the data-bin's dictionaries. Forks add some to `translation`.
_INPUT_CHANGING_OPTIONS = (
    "add_lang_token",
    "append_source_id",
    "decoder_langtok",
    "enable_lang_ids",
    "encoder_langtok",
    "fixed_dictionary",
    "lang_tok_replacing_bos_eos",
    "prepend_bos",
    "source_dict",
    "target_dict",
)
# Buffers, and the duplicate parameters that upstream encoder layers keep for a fused kernel.
_UNUSED_KEY_SUFFIXES = ("version", "_float_tensor", "embed_positions.weights", "_weight", "_bias")
_KEY_REPLACEMENTS = {
    r"(encoder.*)layer_norms\.1": r"\1final_layer_norm",
    r"layer_norms\.0": "self_attn_layer_norm",
    r"layer_norms\.1": "encoder_attn_layer_norm",
    r"layer_norms\.2": "final_layer_norm",
    r"embed_out$": "output_projection.weight",
    r"^network\.": "",  # A charnmt architecture, trained under the `translation` task.
}


def get_upstream_languages(state: CheckpointState, name: str) -> tuple[str | None, str | None]:
    """Return the source and target language codes. fairseq stores only those that were passed as flags."""
    if is_charnmt_checkpoint(state):
        raise InputError(f"{name} is already a charnmt checkpoint. Use it without `charnmt import`.")
    task_options = _read_task_options(state, name)
    return task_options.get("source_lang"), task_options.get("target_lang")


def convert_upstream_checkpoint(state: CheckpointState, name: str, data_bin_pair: VocabularyPair) -> Checkpoint:
    """Convert an upstream checkpoint. It stores no dictionary, so its tokens come from `data_bin_pair`'s data-bin."""
    task_options = _read_task_options(state, name)
    with report_as_corruption(name, "model config"):
        options, weights = _flatten_config(state, "model"), _normalize_weight_keys(state["model"])
    if "decoder.layers.0.encoder_attn.q_proj.weight" not in weights or "encoder.layers.0.fc1.weight" not in weights:
        raise InputError(
            f"{name} has --arch {options.get('arch') or options.get('_name')}, but charnmt converts only upstream "
            "fairseq's `transformer`. Run it with fairseq-generate."
        )
    if "encoder.embed_tokens.weight" not in weights:
        raise InputError(
            f"{name} has a convolutional encoder front-end, which cannot be converted from --task translation. "
            "Train it with --task bpe_truncation."
        )
    for option in filter(options.get, _UNSUPPORTED_MODEL_OPTIONS):
        raise InputError(
            f"{name} was trained with {format_flag(option, options[option])}, which charnmt does not support. "
            "Run it with fairseq-generate."
        )
    with report_as_corruption(name, "model config"):
        config, weights = _convert_model(options, weights)
        vocab_sizes = [len(weights[f"{side}.embed_tokens.weight"]) for side in ("encoder", "decoder")]
    languages = (
        task_options.get("source_lang") or data_bin_pair.source_lang,
        task_options.get("target_lang") or data_bin_pair.target_lang,
    )
    vocabulary_by_language = {
        data_bin_pair.source_lang: data_bin_pair.source,
        data_bin_pair.target_lang: data_bin_pair.target,
    }
    if set(languages) != set(vocabulary_by_language):
        raise InputError(
            f"{name} translates {'-'.join(languages)}, but the data-bin has {'-'.join(vocabulary_by_language)}. "
            "Pass the data-bin that it was trained on."
        )
    vocabularies = [
        _build_upstream_vocabulary(vocabulary_by_language[language], vocab_size, task_options, language, name)
        for vocab_size, language in zip(vocab_sizes, languages, strict=True)
    ]
    pair = VocabularyPair(*languages, *vocabularies)
    validate_weights(weights, pair, config, name)
    return Checkpoint(CheckpointMetadata(pair), config, weights)


def _read_task_options(state: CheckpointState, name: str) -> _Options:
    """Return the task's options. Raise `InputError` unless the task passes the text to the model unchanged."""
    with report_as_corruption(name, "task config"):
        options = _flatten_config(state, "task")
    task_name = options.get("task") or options.get("_name") or "translation"
    flags = [format_flag(option, options[option]) for option in _INPUT_CHANGING_OPTIONS if options.get(option)]
    if task_name != "translation":
        flags.insert(0, format_flag("task", task_name))
    if flags:
        raise InputError(
            f"{name} was trained with {' '.join(flags)}, so its input or dictionary can differ from the data-bin's. "
            "charnmt converts only plain --task translation models. Translate your source text with fairseq-generate "
            "under the model's own task, and train a charnmt model on that output (`charnmt prepare`)."
        )
    return options


def _normalize_weight_keys(stored_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Map the weights of any fairseq release to the keys of 0.12.2, splitting fused QKV projections."""
    weights: dict[str, Tensor] = {}
    for key, weight in stored_weights.items():
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        if fused := re.fullmatch(r"(.*attn)\.in_proj_(weight|bias)", key):
            for projection, chunk in zip(("q_proj", "k_proj", "v_proj"), weight.chunk(3), strict=True):
                weights[f"{fused[1]}.{projection}.{fused[2]}"] = chunk
        elif not key.endswith(_UNUSED_KEY_SUFFIXES):
            weights[key] = weight
    if "decoder.embed_tokens.weight" in weights:
        weights.setdefault("decoder.output_projection.weight", weights["decoder.embed_tokens.weight"])
    return weights


def _convert_model(options: _Options, weights: dict[str, Tensor]) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return the model config, and the weights with both sides' learned position embeddings at the longer length."""
    upstream_defaults = {"share_all_embeddings": False, "share_decoder_input_output_embed": False}
    fields: _Options = {**upstream_defaults, **extract_model_options(options)}
    fields["share_decoder_input_output_embed"] |= fields["share_all_embeddings"]
    if position_keys := [key for key in weights if key.endswith("embed_positions.weight")]:
        fields["learned_positions"] = length = max(len(weights[key]) for key in position_keys) - FIRST_POSITION
        weights = weights | {key: resize_position_embeddings(weights[key], length) for key in position_keys}
    return ModelConfig(**fields), weights


def _flatten_config(state: CheckpointState, section: str) -> _Options:
    """Return the legacy `args`, or `cfg[section]` flattened: `{"encoder": {"layers": 6}}` gives `encoder_layers`."""
    config = state.get("args") or state["cfg"][section]
    options: _Options = {}
    for name, value in (vars(config) if isinstance(config, Namespace) else config).items():
        if isinstance(value, dict):
            options |= {f"{name}_{key}": nested_value for key, nested_value in value.items()}
        else:
            options[name] = value
    return options


def _build_upstream_vocabulary(
    data_bin_vocabulary: Vocabulary, vocab_size: int, task_options: _Options, language: str, name: str
) -> Vocabulary:
    """Return the data-bin's vocabulary at all merges, after checking that the checkpoint was trained with it."""
    remedy = f"Pass the upstream data-bin that it was trained on, with {TOKENIZER_FLAGS_HINT}."
    tokenizer = data_bin_vocabulary.tokenizer
    if not tokenizer.is_external:
        raise InputError(
            f"{name} is an upstream fairseq checkpoint, but this data-bin comes from `charnmt prepare`. {remedy}"
        )
    if vocab_size != (data_bin_size := len(tokenizer.data_bin_tokens)):
        raise InputError(
            f"{name} has {vocab_size:,} tokens for {language} but the data-bin has {data_bin_size:,}. {remedy}"
        )
    data_paths = task_options.get("data")  # Old releases stored a list.
    training_directory = Path(str(data_paths[0] if isinstance(data_paths, list) else data_paths).split(":")[0])
    dictionary_path = training_directory / f"dict.{language}.txt"
    if dictionary_path.is_file() and read_dictionary(dictionary_path) != tokenizer.data_bin_tokens:
        raise InputError(f"{name} was trained with {dictionary_path}, which differs from this data-bin's. {remedy}")
    return Vocabulary(tokenizer, tokenizer.merges)
