"""Help, defaults and validation for the command lines of fairseq's commands, applied before fairseq uses them."""

import logging
from argparse import ArgumentParser, Namespace

from fairseq.dataclass.utils import gen_parser_from_dataclass

from charnmt_bridge import TASK
from charnmt_plugin.devices import validate_gpu
from charnmt_plugin.errors import InputError
from charnmt_plugin.fairseq_adapters import lr_scheduler, optimizer
from charnmt_plugin.fairseq_adapters.config import BpeTruncationConfig, MuonConfig
from charnmt_plugin.fairseq_adapters.model import CharTransformer
from charnmt_plugin.fairseq_adapters.training_options import DEFAULT_LEARNING_RATES
from charnmt_plugin.models.config import ARCHITECTURES

logger = logging.getLogger(__name__)


def add_training_flags_to_help(parser: ArgumentParser) -> None:
    """Add the plugin's flags to fairseq-train's parser, which prints its help before it adds any component's flags."""
    if parser.get_default("max_update") is None:
        return
    gen_parser_from_dataclass(parser.add_argument_group(f"charnmt: --task {TASK}"), BpeTruncationConfig())
    model_description = f"The architectures are {', '.join(ARCHITECTURES)}. Each sets its own defaults."
    CharTransformer.add_args(parser.add_argument_group("charnmt: --arch", model_description))
    gen_parser_from_dataclass(parser.add_argument_group(f"charnmt: --optimizer {optimizer.NAME}"), MuonConfig())
    scheduler_group = parser.add_argument_group(f"charnmt: --lr-scheduler {lr_scheduler.NAME}")
    gen_parser_from_dataclass(scheduler_group, lr_scheduler.LinearInTimeConfig())


def validate_arguments(args: Namespace) -> None:
    """Reject the combinations of parsed flags on which fairseq would fail with a traceback."""
    if args.tokenizer == "moses" and not (args.source_lang and args.target_lang):
        raise InputError("--tokenizer moses needs the languages. Add -s and -t.")
    if "sampling" in args:
        _validate_search_strategy(args)


def _validate_search_strategy(args: Namespace) -> None:
    strategies = {
        "--sampling": args.sampling,
        "--diverse-beam-groups": args.diverse_beam_groups > 0,
        "--diversity-rate": args.diversity_rate > 0,
        "--match-source-len": args.match_source_len,
    }
    if len(flags := [flag for flag, is_enabled in strategies.items() if is_enabled]) > 1:
        raise InputError(f"{' and '.join(flags)} are mutually exclusive. Keep one.")
    if args.sampling and args.nbest != args.beam:
        raise InputError(
            f"--sampling needs --nbest ({args.nbest}) to equal --beam ({args.beam}), the number of samples. "
            f"Pass --nbest {args.beam}, or --beam {args.nbest}."
        )
    if not args.sampling and max(args.sampling_topk, args.sampling_topp) >= 0:
        raise InputError("--sampling-topk and --sampling-topp need --sampling. Pass it, or remove them.")
    if args.diverse_beam_groups > 0 and args.beam % args.diverse_beam_groups:
        raise InputError(
            f"--beam {args.beam} must be a multiple of --diverse-beam-groups {args.diverse_beam_groups}. Change one."
        )


def prepare_parser(parser: ArgumentParser, args: Namespace) -> None:
    """Validate `args`, the flags that every task has, and set the defaults of `parser` that depend on them."""
    if "max_update" in args:
        _prepare_training_parser(parser, args)
    elif "replace_unk" in args:
        if args.replace_unk is not None:
            raise InputError(f"--replace-unk is not supported by {TASK}. Remove it.")
        if not args.cpu:
            validate_gpu(0, "--cpu")


def _prepare_training_parser(parser: ArgumentParser, args: Namespace) -> None:
    if args.arch is None:
        raise InputError(f"--arch is missing. Pass one of {', '.join(ARCHITECTURES)}.")
    if args.lr is None and args.optimizer not in (None, "sgd"):  # Plain SGD learns at fairseq's default.
        if args.optimizer not in DEFAULT_LEARNING_RATES:
            raise InputError(f"--optimizer {args.optimizer} has no safe default learning rate. Pass --lr.")
        parser.set_defaults(lr=[DEFAULT_LEARNING_RATES[args.optimizer]])
        logger.info(f"--lr defaults to {DEFAULT_LEARNING_RATES[args.optimizer]} for --optimizer {args.optimizer}.")
