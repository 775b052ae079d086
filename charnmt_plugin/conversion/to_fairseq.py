"""Export to an upstream fairseq `transformer` checkpoint and its dictionaries, which load without charnmt."""

from argparse import Namespace
from pathlib import Path

from fairseq import models, tasks

from charnmt_plugin.checkpoints.format import Checkpoint, build_optimizer_history, write_state
from charnmt_plugin.data.data_bin import write_dictionary


def write_model(checkpoint: Checkpoint, directory: Path) -> None:
    """Write model.pt and both dictionaries to `directory`."""
    pair, max_positions = checkpoint.metadata.vocabularies, checkpoint.metadata.lengths.max_positions
    write_dictionary(directory, pair.source_lang, pair.source.tokens)
    write_dictionary(directory, pair.target_lang, pair.target.tokens)
    args = Namespace(
        task="translation",
        arch="transformer",
        data=str(directory),
        source_lang=pair.source_lang,
        target_lang=pair.target_lang,
        max_source_positions=max_positions,
        max_target_positions=max_positions,
        **checkpoint.config.upstream_options,
    )
    # Without the version buffers, fairseq drops the final layer norms. The encoder layers' duplicate parameters are
    # omitted: the 0.12.2 release rebuilds them as it loads, and the main branch rejects them.
    upstream_weights = models.build_model(args, tasks.setup_task(args)).state_dict()
    weights = {key: upstream_weights[key] for key in ("encoder.version", "decoder.version")} | checkpoint.weights
    args.data = "."
    state = {"args": args, "model": weights, "optimizer_history": build_optimizer_history(0), "extra_state": {}}
    with open(directory / "model.pt", "wb") as file:
        write_state(state, file)
