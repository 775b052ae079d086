"""Measure how fast BLEU falls as typos are added to the source."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.cli.arguments import add_json_argument, add_search_arguments, parse_search_options
from charnmt_plugin.cli.printing import print_json, print_table
from charnmt_plugin.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoints", nargs="+", metavar="checkpoint", help="the models to compare")
    add("--source", required=True, metavar="FILE", help="the clean source text")
    add("--reference", required=True, action="append", metavar="FILE", help="repeat it for several references")
    add("--noise", required=True, metavar="TABLE", help="a misspelling table, or swap, keyboard or deletion")
    add("--keyboard", metavar="TABLE", help="each key and its neighbours (default: QWERTY and ЙЦУКЕН)")
    add("--seed", type=int, default=1, help="the seed for the noise (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="plot BLEU against noise as .png, .svg or .pdf")
    add_search_arguments(parser)
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin import load
    from charnmt_plugin.checkpoints.stored_model import read_numpy_checkpoint
    from charnmt_plugin.evaluation import plots, robustness
    from charnmt_plugin.evaluation.metrics import METRICS
    from charnmt_plugin.evaluation.noise import build_noise_function
    from charnmt_plugin.fileio.atomic_write import write_atomically
    from charnmt_plugin.fileio.text_reader import read_parallel

    search_arguments = parse_search_options(options)
    plot_format = options.plot and options.plot.suffix[1:].lower()
    if options.plot and (plot_format not in plots.FORMATS or options.plot.is_dir()):
        raise InputError(f"--plot {options.plot} must be a file that ends in .{', .'.join(plots.FORMATS)}.")
    sources, *references = read_parallel([options.source, *options.reference])
    noise_function = build_noise_function(options.noise, options.keyboard)
    noisy_sources = robustness.build_noisy_sources(sources, noise_function, options.seed)
    # Validate every checkpoint before the first sweep, which is slow.
    vocabularies = [read_numpy_checkpoint(path).metadata.vocabularies for path in options.checkpoints]
    bleu = METRICS["bleu"](references, vocabularies[0].target_lang)
    systems = {
        path: robustness.run_noise_sweep(
            load(path, device=options.device, precision=options.precision), noisy_sources, bleu, search_arguments
        )
        for path in dict.fromkeys(options.checkpoints)
    }
    if options.json:
        settings = {"noise": options.noise, "seed": options.seed, "probabilities": robustness.PROBABILITIES}
        results = [{"checkpoint": path, **result} for path, result in systems.items()]
        print_json({"systems": results, **settings, "signature": bleu.signature})
    else:
        print_table(robustness.format_sensitivity_rows(systems))
    if options.plot:
        with write_atomically(options.plot) as temporary_path:
            temporary_path.write_bytes(plots.build_noise_plot(systems).render(plot_format))
