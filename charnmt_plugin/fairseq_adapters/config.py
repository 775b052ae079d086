"""The flags that charnmt adds to fairseq's commands."""

import json
from argparse import Namespace
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks.translation import TranslationConfig
from omegaconf import II

from charnmt_bridge import TASK
from charnmt_plugin.data.augmentation.config import DEFAULT_FRACTIONS
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.config import ModelConfig, config_field, format_flag
from charnmt_plugin.models.precision import PRECISIONS
from charnmt_plugin.search.options import PRUNE_MARGIN_HELP

UNSET_MAX_LEN = -1  # Replaces fairseq's default of 200, to distinguish it from an explicit --max-len-b 200.
_PRECISIONS: Any = ChoiceEnum(list(PRECISIONS))


@dataclass
class BpeTruncationConfig(TranslationConfig):
    merges: Optional[int] = config_field(None, "train at the first N merges; 0 is characters (default: all)")
    source_merges: Optional[int] = config_field(None, "--merges for the source alone")
    target_merges: Optional[int] = config_field(None, "--merges for the target alone")
    finetune_from_parent: Optional[str] = config_field(None, "checkpoint that initializes this model's weights")
    source_typos: float = config_field(0.0, "fraction of source words to misspell, resampled each epoch")
    augment: bool = config_field(False, "enable each --augment-KIND that the corpus does not contradict")
    augment_uppercase: Optional[float] = config_field(None, "fraction of pairs to convert to capitals")
    augment_title_case: Optional[float] = config_field(None, "fraction of sources to convert to title case")
    augment_punctuation: Optional[float] = config_field(None, "fraction of pairs to strip of final punctuation")
    augment_single_words: Optional[float] = config_field(None, "fraction of pairs to reduce to one aligned word")
    augment_numbers: Optional[float] = config_field(None, "fraction of pairs to insert a random number into")
    augment_codes: Optional[float] = config_field(None, "fraction of pairs to insert a random code into")
    augment_urls: Optional[float] = config_field(None, "fraction of pairs to insert a random URL into")
    augment_emoji: Optional[float] = config_field(None, "fraction of pairs to insert random emoji into")
    bpe_codes: Optional[str] = config_field(None, "the subword-nmt codes of an upstream data-bin")
    bpe_separator: str = config_field("@@", "the subword continuation marker of an upstream data-bin")
    sentencepiece_model: Optional[str] = config_field(None, "the SentencePiece model of an upstream data-bin")
    tokenizer: Optional[str] = config_field(None, "moses, if an upstream data-bin was tokenized with it")
    moses_no_dash_splits: bool = config_field(False, "the upstream data-bin has no @-@")
    moses_no_escape: bool = config_field(False, "the upstream data-bin has no &apos; or &quot;")
    precision: _PRECISIONS = config_field("auto", "compute dtype; int8 and fp16 are for generation only")
    prune_margin: Optional[float] = config_field(None, PRUNE_MARGIN_HELP)
    raw: bool = config_field(False, "fairseq-interactive: pass each line to the model without document handling")
    max_source_positions: int = config_field(1024, "exclude training pairs with more source characters")
    max_target_positions: int = config_field(1024, "exclude training pairs with more target characters")

    model_paths: Optional[str] = II("common_eval.path")
    post_process: Optional[str] = II("common_eval.post_process")
    save_dir: str = II("checkpoint.save_dir")
    no_save: bool = II("checkpoint.no_save")
    no_last_checkpoints: bool = II("checkpoint.no_last_checkpoints")
    restore_file: str = II("checkpoint.restore_file")
    finetune_from_model: Optional[str] = II("checkpoint.finetune_from_model")
    continue_once: Optional[str] = II("checkpoint.continue_once")
    checkpoint_suffix: str = II("checkpoint.checkpoint_suffix")
    reset_optimizer: bool = II("checkpoint.reset_optimizer")
    reset_meters: bool = II("checkpoint.reset_meters")
    max_update: int = II("optimization.max_update")
    stop_time_hours: float = II("optimization.stop_time_hours")
    most_patience: int = II("checkpoint.patience")
    write_checkpoints_asynchronously: bool = II("checkpoint.write_checkpoints_asynchronously")
    store_ema: bool = II("ema.store_ema")
    seed: int = II("common.seed")
    tpu: bool = II("common.tpu")


def get_augmentation_fractions(cfg: BpeTruncationConfig | Namespace) -> dict[str, float]:
    """Return the value of each --augment-KIND flag that is set, by kind."""
    return {kind: value for kind in DEFAULT_FRACTIONS if (value := getattr(cfg, f"augment_{kind}")) is not None}


def validate_task_config(cfg: BpeTruncationConfig | Namespace) -> None:
    """Raise `InputError` for an option that the task does not support, or a value out of range."""
    for name in ("load_alignments", "truncate_source", "num_batch_buckets", "left_pad_target"):
        if getattr(cfg, name):
            raise InputError(f"{format_flag(name, getattr(cfg, name))} is not supported by {TASK}. Remove it.")
    fractions = {f"augment_{kind}": fraction for kind, fraction in get_augmentation_fractions(cfg).items()}
    for name, fraction in {"source_typos": cfg.source_typos, **fractions}.items():
        if not 0 <= fraction <= 1:
            raise InputError(f"{format_flag(name, fraction)} must be a fraction from 0 to 1.")
    if cfg.required_seq_len_multiple < 1:
        raise InputError(f"--required-seq-len-multiple {cfg.required_seq_len_multiple} must be at least 1.")
    if cfg.write_checkpoints_asynchronously:
        raise InputError("With --write-checkpoints-asynchronously, fairseq leaves no checkpoint to resume. Remove it.")
    if cfg.tpu:
        raise InputError("fairseq's --bf16 and --tpu mean a TPU. Remove them: bf16 is used where it is supported.")


def parse_eval_bleu_arguments(cfg: BpeTruncationConfig | Namespace) -> list[Namespace]:
    """Return the options of --eval-bleu's search, and those of its detokenizer."""
    try:
        return [Namespace(**json.loads(text)) for text in (cfg.eval_bleu_args, cfg.eval_bleu_detok_args)]
    except (ValueError, TypeError) as error:
        example = '{"beam": 4}'
        raise InputError(f"--eval-bleu-args and --eval-bleu-detok-args take JSON such as {example}: {error}.") from None


# None means that the flag was not passed, so that a preset or a parent can supply the value.
FairseqModelConfig = make_dataclass(
    "FairseqModelConfig",
    [
        (option.name, Optional[option.type], config_field(None, option.metadata["help"]))
        for option in fields(ModelConfig)
    ]
    + [("base_layers", int, field(default=0))]  # fairseq's trainer reads it when it saves.
    + [("has_own_vocabulary", bool, field(default=False))],  # If set, only charnmt's task can run the model.
    bases=(FairseqDataclass,),
)
FairseqModelConfig.__module__ = __name__  # Spawned workers unpickle it by name.


@dataclass
class MuonConfig(FairseqDataclass):
    muon_momentum: float = config_field(0.95, "Muon's momentum")
    adam_betas: Any = config_field((0.9, 0.98), "Adam's betas, for all but the layers' weight matrices")
    adam_eps: float = config_field(1e-8, "Adam's epsilon")
    weight_decay: float = config_field(0.0, "decoupled weight decay")
    lr: Any = II("optimization.lr")
    memory_efficient_fp16: bool = II("common.memory_efficient_fp16")
