"""The README.md of a model directory."""

import re

from charnmt_plugin.checkpoints.numpy_checkpoint import NumpyCheckpoint
from charnmt_plugin.models.config import format_flag


def format_model_card(checkpoint: NumpyCheckpoint) -> str:
    """Return a Markdown description of the model's languages, architecture and lineage."""
    config, pair = checkpoint.config, checkpoint.metadata.vocabularies
    architecture = [
        _format_code_span(config.family),
        f"{config.encoder_layers} encoder and {config.decoder_layers} decoder layers",
        f"decoder embedding dimension {config.decoder_embed_dim}",
        *(_format_code_span(format_flag(option, True)) for option in config.word_options),
    ]
    lines = [
        f"# Translation from {_format_code_span(pair.source_lang)} to {_format_code_span(pair.target_lang)}",
        "",
        "This is a charnmt model directory. To translate with it, run this command in it:",
        "",
        "```sh",
        "charnmt translate . < source.txt",
        "```",
        "",
        f"- Architecture: {', '.join(architecture)}",
        f"- Parameters: {checkpoint.parameter_count:,}",
        f"- Vocabulary: {len(pair.source):,} source and {len(pair.target):,} target tokens",
        f"- Training: {_describe_run(pair.source.merges, pair.target.merges, checkpoint.update_count)}",
    ]
    if lineage := checkpoint.metadata.lineage:
        lines += ["", "## Lineage", "", "The models that this one was finetuned or imported from, oldest first:", ""]
    for number, entry in enumerate(lineage, 1):
        description = _describe_run(entry["source_merges"], entry["target_merges"], entry["updates"])
        lines.append(f"{number}. {_format_code_span(entry['checkpoint'])}: {description}")
    return "\n".join(lines) + "\n"


def _describe_run(source_merges: int, target_merges: int, update_count: int | None) -> str:
    source, target = (f"{merges:,} BPE merges" if merges else "characters" for merges in (source_merges, target_merges))
    return f"{source} to {target}, {update_count:,} updates" if update_count else f"{source} to {target}"


def _format_code_span(text: str) -> str:
    """Return Markdown that shows `text` literally on one line, whatever markup or line breaks it contains."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", escaped)), default=0))
    padding = " " if re.search(r"^[` ]|[` ]$|^$", escaped) else ""  # Markdown strips one space from each end.
    return f"{fence}{padding}{escaped}{padding}{fence}"
