"""Score translations against references, and test the differences between systems."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from charnmt_plugin.cli.arguments import add_json_argument
from charnmt_plugin.cli.printing import print_json

if TYPE_CHECKING:
    from charnmt_plugin.evaluation.metrics import Metric


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("hypotheses", help="raw text; - is standard input")
    add("references", nargs="+", metavar="reference", help="raw text")
    add("--metrics", default="bleu,chrf", help="any of bleu,chrf,character,meteor (default: %(default)s)")
    add("--confidence", action="store_true", help="add 95%% confidence intervals, as --compare does")
    add("--compare", nargs="+", action="extend", default=[], metavar="FILE", help="other systems' translations")
    add("-l", "--language", help="of the translations (default: the reference's suffix, such as de or zh_CN)")
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.evaluation.metrics import build_metrics, compute_corpus_score
    from charnmt_plugin.fileio.text_reader import read_parallel
    from charnmt_plugin.tokenization.language_codes import infer_language_code

    files = read_parallel([*options.references, options.hypotheses, *options.compare])
    references, systems = files[: len(options.references)], files[len(options.references) :]
    language = options.language or infer_language_code(options.references[0]) or "en"
    results: dict[str, object] = {}
    for name, metric in build_metrics(options.metrics.replace(",", " ").split(), references, language).items():
        if options.confidence or options.compare:
            result = _compute_bootstrap_results(metric, systems, options.compare)
        else:
            result = {"score": compute_corpus_score(metric, metric.compute_statistics(systems[0]))}
        results[name] = {**result, "signature": metric.signature}
        if not options.json:
            number_format = f".{metric.decimals}f"
            score = _format_estimate(result["score"], result.get("interval", ()), number_format)
            print(f"{metric.title} = {score} {metric.signature}")
            for other in result.get("compared", ()):
                score = _format_estimate(other["score"], other["interval"], number_format)
                difference = _format_estimate(other["difference"], other["difference_interval"], f"+{number_format}")
                print(f"  {other['file']}: {score}, {difference}, p = {other['p_value']:.3f}")
    if options.json:
        print_json(results)


def _compute_bootstrap_results(metric: "Metric", systems: list[list[str]], other_paths: list[str]) -> dict[str, Any]:
    """Return the first system's score and confidence interval, and each other system's paired difference from it."""
    # Imported lazily: NumPy would add 20% to the time of a score without intervals.
    from charnmt_plugin.evaluation.bootstrap import compute_bootstrap_estimate

    baseline, *other_estimates = (compute_bootstrap_estimate(metric, lines) for lines in systems)
    compared = [
        {"file": path, "score": other.score, "interval": other.interval, **other.compute_paired_difference(baseline)}
        for path, other in zip(other_paths, other_estimates, strict=True)
    ]
    return {"score": baseline.score, "interval": baseline.interval, "compared": compared}


def _format_estimate(value: float, interval: Sequence[float], number_format: str) -> str:
    text, *bounds = (format(number, number_format) for number in (value, *interval))
    return f"{text} (95%: {' to '.join(bounds)})" if bounds else text
