"""Show how a data-bin is segmented at each merge count."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from charnmt_plugin.cli.arguments import add_json_argument, add_segmentation_arguments, make_min_integer_parser
from charnmt_plugin.cli.printing import print_json, print_table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data_bin", help="the data-bin directory")
    add("--merges", type=make_min_integer_parser(0), nargs="+", metavar="N", help="default: the paper's merge counts")
    add("--split", default="train", help="the split to measure (default: %(default)s)")
    add_segmentation_arguments(parser, required=False)
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.data.data_bin import DataBin
    from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
    from charnmt_plugin.data.segmentation_statistics import compute_segmentation_table, format_segmentation_rows

    data_bin = DataBin(options.data_bin)
    tokenizers = data_bin.build_tokenizers(ExternalTokenizerConfig.from_args(options))
    statistics = compute_segmentation_table(data_bin, tokenizers, options.merges, options.split)
    if options.json:
        print_json({"levels": [asdict(row) for row in statistics]})
        return
    print_table(format_segmentation_rows(statistics))
