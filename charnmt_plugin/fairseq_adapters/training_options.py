"""Rules for fairseq-train's options, whose violations fairseq would detect after an epoch or never."""

from argparse import Namespace

from charnmt_plugin.errors import InputError
from charnmt_plugin.models.precision import TRAINING_PRECISIONS

# These optimizers move every weight by about the learning rate per update, so fairseq's default is far too large.
DEFAULT_LEARNING_RATES = {
    "muon": 1e-3,
    **dict.fromkeys(("adafactor", "adam", "adamax", "cpu_adam", "lamb"), 5e-4),
}
_UPSTREAM_LEARNING_RATE = 0.25
_MINIMIZED_METRICS = ("loss", "nll_loss", "ppl")
_MAXIMIZED_METRICS = ("bleu", "accuracy")


def resolve_training_options(args: Namespace) -> None:
    """Set the options that `args` implies, and raise `InputError` if it cannot train.

    `args` has fairseq-train's flags as flat attributes, as its parser returns them.
    """
    if not args.optimizer:
        raise InputError("--optimizer is missing. Pass --optimizer muon or --optimizer adam.")
    if not (args.max_tokens or args.batch_size):
        raise InputError("The batch size is missing. Pass --max-tokens or --batch-size.")
    if str(args.precision) not in TRAINING_PRECISIONS:
        raise InputError(
            f"--precision {args.precision} is for generation only. "
            f"For training, pass one of {', '.join(TRAINING_PRECISIONS)}."
        )
    metric = args.best_checkpoint_metric
    if metric == "bleu":
        args.eval_bleu = True
    if metric in _MAXIMIZED_METRICS:
        args.maximize_best_checkpoint_metric = True
    if metric in _MINIMIZED_METRICS and args.maximize_best_checkpoint_metric:
        raise InputError(
            f"--maximize-best-checkpoint-metric would keep the checkpoint with the worst {metric}. "
            "Remove it, or pass --best-checkpoint-metric bleu."
        )
    if (metrics := _list_metrics(args)) and metric not in metrics:
        raise InputError(
            f"--best-checkpoint-metric {metric} is not reported with --criterion {args.criterion}. "
            f"Pass one of {', '.join(metrics)}."
        )


def validate_learning_rate(args: Namespace) -> None:
    """Reject fairseq's default where it diverges. A hydra config cannot show whether it was chosen."""
    if args.optimizer in DEFAULT_LEARNING_RATES and list(args.lr) == [_UPSTREAM_LEARNING_RATE]:
        raise InputError(
            f"The learning rate {_UPSTREAM_LEARNING_RATE}, fairseq's default, diverges with the optimizer "
            f"{args.optimizer}. Set --lr (optimization.lr) to about {DEFAULT_LEARNING_RATES[args.optimizer]}."
        )


def _list_metrics(args: Namespace) -> list[str] | None:
    """Return the validation metrics of the criterion, or None if they are unknown."""
    if args.criterion == "cross_entropy":
        return ["loss", *(["nll_loss"] if args.sentence_avg else []), "ppl", "bleu"]
    if args.criterion == "label_smoothed_cross_entropy":
        return [*_MINIMIZED_METRICS, "bleu", *(["accuracy"] if args.report_accuracy else [])]
    return None
