"""Convert a pretrained fairseq Transformer into a charnmt checkpoint."""

from argparse import ArgumentParser, Namespace

from charnmt_plugin.cli.arguments import (
    add_checkpoint_output_arguments,
    add_segmentation_arguments,
    validate_output_path,
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="FAIRSEQ_CHECKPOINT", help="a checkpoint of upstream fairseq's transformer")
    add("--data", required=True, metavar="DIR", help="the model's data-bin, or a directory with its dictionaries")
    add("-s", "--source-lang", metavar="LANG", help="needed if neither the checkpoint nor the data-bin records it")
    add("-t", "--target-lang", metavar="LANG", help="see --source-lang")
    add_segmentation_arguments(parser, required=True)
    add("--tokenizer", choices=["moses"], help="the data was tokenized, and the model should read and write plain text")
    add("--moses-no-dash-splits", action="store_true", help="the data has no @-@")
    add("--moses-no-escape", action="store_true", help="the data has no &apos; or &quot;")
    add_checkpoint_output_arguments(parser)


def run_subcommand(options: Namespace) -> None:
    validate_output_path(options)
    from charnmt_plugin.conversion.from_fairseq import import_model
    from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig

    languages = options.source_lang, options.target_lang
    tokenizer_config = ExternalTokenizerConfig.from_args(options)
    checkpoint, output_path = options.checkpoint, options.out
    vocabularies = import_model(checkpoint, options.data, languages, tokenizer_config, output_path, ema=options.ema)
    print(f"Wrote {output_path}, {vocabularies}. Translate with: charnmt translate {output_path}")
