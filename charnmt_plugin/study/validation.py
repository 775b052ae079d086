"""Validates a study's flags and input files before any stage starts."""

import argparse
import io
import re
from contextlib import redirect_stderr
from functools import cache

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from charnmt_bridge import TASK_FLAGS
from charnmt_plugin.errors import InputError, import_extra
from charnmt_plugin.evaluation.contrastive import read_contrastive_pairs
from charnmt_plugin.evaluation.metrics import build_metrics
from charnmt_plugin.evaluation.morphology.analysers import load_analyser
from charnmt_plugin.evaluation.morphology.suite import Suite
from charnmt_plugin.evaluation.noise import SYNTHETIC_NOISE_TYPES, build_noise_function
from charnmt_plugin.evaluation.robustness import build_noisy_sources
from charnmt_plugin.fairseq_adapters import lr_scheduler
from charnmt_plugin.fairseq_adapters.command_line import prepare_parser
from charnmt_plugin.fairseq_adapters.config import parse_eval_bleu_arguments, validate_task_config
from charnmt_plugin.fairseq_adapters.training_options import resolve_training_options, validate_learning_rate
from charnmt_plugin.fileio.text_reader import read_parallel
from charnmt_plugin.models.config import ARCHITECTURES, ModelConfig, extract_model_options, resolve_model_config
from charnmt_plugin.search.options import SearchOptions
from charnmt_plugin.study.config import Flags, Study, get_merge_counts, make_unknown_key_error
from charnmt_plugin.study.stages import format_flag_arguments, get_test_paths
from charnmt_plugin.tokenization.language_codes import normalize_language_code

_RESERVED_FLAGS = (
    "checkpoint-suffix continue-once disable-validation finetune-from-model finetune-from-parent help "
    "keep-interval-updates keep-last-epochs log-format no-last-checkpoints no-progress-bar no-save "
    "no-save-optimizer-state reset-dataloader reset-lr-scheduler reset-meters reset-optimizer restore-file "
    "save-dir source-lang target-lang task train-subset user-dir valid-subset"
)
_STOPPING_CRITERIA = ("max_update", "max_epoch", "patience", "stop_time_hours")

_validated_hydra_keys: set[str] = set()


def validate_study(study: Study) -> None:
    """Raise `InputError` if the systems, the evaluation inputs or the Slurm parameters are invalid."""
    validate_systems(study)
    _validate_evaluation(study)
    if study.slurm:
        valid_keys = import_extra("submitit", "slurm", "[slurm]").SlurmExecutor._valid_parameters()
        for key in study.slurm:
            if key.replace("-", "_") not in valid_keys:
                raise make_unknown_key_error("[slurm]", "key", key, valid_keys)
        if type(study.slurm.get("time")) is not int:
            raise InputError("[slurm] needs 'time', an integer number of minutes. A stage that times out is requeued.")


def validate_systems(study: Study) -> None:
    """Validate the search options and every training run of each system. This reads no data."""
    model_configs: dict[str | None, ModelConfig | None] = {None: None}
    merge_counts: dict[str, tuple[int, int]] = {}
    for system in study.systems:
        model_config = model_configs[system.parent]
        try:
            SearchOptions(beam=system.beam, lenpen=study.evaluation.lenpen)
            if len({merge_counts[teacher] for teacher in system.teachers}) > 1:
                counts = ", ".join(f"{teacher} has {merge_counts[teacher]}" for teacher in system.teachers)
                raise InputError(f"An ensemble of teachers needs equal source and target merge counts, but {counts}.")
            for flags in system.runs:
                model_config = _validate_run(flags, model_config, study)
        except InputError as error:
            raise InputError(f"[systems.{system.name}]: {error}") from None
        model_configs[system.name], merge_counts[system.name] = model_config, get_merge_counts(system.runs[-1])


def _validate_run(flags: Flags, parent: ModelConfig | None, study: Study) -> ModelConfig:
    """Validate the `flags` of one training run, and return the configuration of its model."""
    for name, value in flags.items():
        if name in _RESERVED_FLAGS.split():
            raise InputError(f"The flag '{name}' is reserved for the study runner. Remove it.")
        if isinstance(value, dict):
            raise InputError(f"'{name}' is a table, not a flag's value. Quote a system name that contains a dot.")
    if flags.get("arch") not in tuple(ARCHITECTURES):
        raise InputError(f"'arch' is {flags.get('arch')!r}, not one of {', '.join(ARCHITECTURES)}.")
    cached_flags = {name: value for name, value in flags.items() if name != "merges"}
    args = _parse_training_flags(tuple(cached_flags), tuple(format_flag_arguments(cached_flags)))
    resolve_training_options(args)
    validate_learning_rate(args)
    _validate_flag_combinations(args, study.evaluation.average)
    validate_task_config(args)
    if args.eval_bleu:
        parse_eval_bleu_arguments(args)
    for merges in (flags["merges"], args.source_merges, args.target_merges):
        if merges is not None and not 0 <= merges <= study.data.merges:
            raise InputError(f"The merge count {merges:,} must be from 0 to [data]'s 'merges', {study.data.merges:,}.")
    source_merges, target_merges = get_merge_counts(flags)
    config = resolve_model_config(
        args.arch, extract_model_options(vars(args)), can_tie=True, parent=parent, target_merges=target_merges
    )
    config.validate_merges(source=source_merges, target=target_merges)
    return config


def _validate_flag_combinations(args: argparse.Namespace, average_count: int) -> None:
    """Reject the settings that fairseq would detect only during training, or not at all."""
    if not any(getattr(args, name) > 0 for name in _STOPPING_CRITERIA):
        raise InputError("Training has no stopping criterion. Set max-update, max-epoch, patience or stop-time-hours.")
    if args.lr_scheduler == lr_scheduler.NAME and args.stop_time_hours <= 0:
        raise InputError(f"lr-scheduler {args.lr_scheduler} needs a time limit. Set stop-time-hours.")
    if 0 < args.max_update < args.validate_after_updates:
        raise InputError(
            f"validate-after-updates {args.validate_after_updates} exceeds max-update {args.max_update}. Reduce it."
        )
    if args.distributed_world_size < 1:
        raise InputError(f"distributed-world-size {args.distributed_world_size} must be at least 1.")
    betas = str(getattr(args, "adam_betas", "0,0"))
    if not re.fullmatch(r"[(\[]?\s*[\d.]+\s*,\s*[\d.]+\s*[)\]]?", betas):
        raise InputError(f"adam-betas {betas} must be two numbers, such as [0.9, 0.98].")
    if average_count > 1 and args.no_epoch_checkpoints and args.save_interval_updates <= 0:
        raise InputError(
            "no-epoch-checkpoints leaves nothing to average. Set save-interval-updates, or [evaluate]'s average to 1."
        )


@cache
def _parse_training_flags(names: tuple[str, ...], arguments: tuple[str, ...]) -> argparse.Namespace:
    """Parse `arguments` with fairseq's parser, which has the flags of the optimizer, scheduler and criterion."""
    try:
        with redirect_stderr(io.StringIO()) as stderr_buffer:
            parser = options.get_training_parser()
            command_line = ["data", *TASK_FLAGS, *arguments]
            prepare_parser(parser, parser.parse_known_args(command_line, argparse.Namespace(lr=None))[0])
            args, unparsed = options.parse_args_and_arch(parser, command_line, parse_known=True)
        valid_names = [option.lstrip("-") for option in parser._option_string_actions]
        for name in names:
            if name not in valid_names:
                raise make_unknown_key_error("Its training", "flag", name, valid_names)
        if unparsed:
            raise InputError(f"A boolean flag must be true or false, not {unparsed[0]!r}.")
        _validate_hydra_conversion(args)
    except SystemExit:
        raise InputError(stderr_buffer.getvalue().rpartition("error: ")[2].strip() + ".") from None
    except InputError:
        raise
    except Exception as error:  # Some values pass argparse but fail in hydra's conversion.
        raise InputError(f"fairseq rejects its flags: {str(error).strip().splitlines()[0]}.") from None
    return args


def _validate_hydra_conversion(args: argparse.Namespace) -> None:
    """Convert `args` as fairseq-train does, unless an earlier call differed only in numbers and booleans.

    A conversion takes most of a second. argparse has already converted numbers to their fields' types.
    """
    key = repr({name: value for name, value in sorted(vars(args).items()) if not _is_numeric_or_none(value)})
    if key not in _validated_hydra_keys:
        convert_namespace_to_omegaconf(args)
        _validated_hydra_keys.add(key)


def _is_numeric_or_none(value: object) -> bool:
    return all(map(_is_numeric_or_none, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def _validate_evaluation(study: Study) -> None:
    """Load every input that [evaluate] names, as the evaluation stages will."""
    config, language = study.evaluation, study.data.target

    def resolve_path(path: str) -> str:
        return str(study.resolve_path(path)) if path else ""

    if not config.average:
        raise InputError("[evaluate]'s 'average' must be at least 1, not 0. Set 1 to use only the last checkpoint.")
    sources, *references = read_parallel(get_test_paths(study))
    build_metrics(config.metrics, references, language)
    if config.noise or config.keyboard:
        noise = config.noise if config.noise in SYNTHETIC_NOISE_TYPES else resolve_path(config.noise)
        build_noisy_sources(sources, build_noise_function(noise, resolve_path(config.keyboard)), config.noise_seed)
    if config.morpheval_sentences or config.morpheval_info or config.analyser:
        if not (config.morpheval_sentences and config.morpheval_info):
            raise InputError("MorphEval needs both 'morpheval-sentences' and 'morpheval-info' in [evaluate].")
        language = normalize_language_code(language)
        load_analyser(language, resolve_path(config.analyser))
        Suite(resolve_path(config.morpheval_sentences), resolve_path(config.morpheval_info), language)
    if config.contrastive:
        read_contrastive_pairs(resolve_path(config.contrastive))
