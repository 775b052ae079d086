"""Import of a pretrained fairseq checkpoint, with its weights unchanged."""

from dataclasses import replace
from pathlib import Path

from charnmt_plugin.checkpoints.format import build_optimizer_history, get_update_count, read_moving_average, read_state
from charnmt_plugin.checkpoints.parent import build_lineage_entry
from charnmt_plugin.checkpoints.upstream import convert_upstream_checkpoint, get_upstream_languages
from charnmt_plugin.conversion.training_config import build_default_training_config
from charnmt_plugin.data.data_bin import DataBin, count_characters_per_line
from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.vocabulary import VocabularyPair


def import_model(
    path: str,
    data_path: str,
    requested_languages: tuple[str | None, str | None],
    tokenizer_config: ExternalTokenizerConfig,
    destination: Path,
    *,
    ema: bool,
) -> VocabularyPair:
    """Convert the upstream checkpoint `path`, trained on the data-bin `data_path`, and return its vocabularies."""
    state = read_moving_average(path) if ema else read_state(path)
    stored_languages = get_upstream_languages(state, path)
    languages = []
    for flag, stored, requested in zip(("-s", "-t"), stored_languages, requested_languages, strict=True):
        if stored and requested not in (None, stored):
            raise InputError(
                f"{flag} {requested} does not match {path}, which has {flag} {stored}. "
                f"Remove {flag}; it is read from the checkpoint."
            )
        languages.append(stored or requested)
    data_bin = DataBin(data_path, *languages)
    data_bin_pair = data_bin.build_vocabulary_pair(data_bin.build_tokenizers(tokenizer_config), [None, None])
    checkpoint = convert_upstream_checkpoint(state, path, data_bin_pair)
    pair = checkpoint.metadata.vocabularies
    checkpoint.metadata.lengths = _compute_length_statistics(data_bin, pair)
    checkpoint.metadata.lineage = [build_lineage_entry(path, state, pair)]
    # Loading the weights into a model converts them to float32, and makes tied matrices share their storage.
    checkpoint = replace(checkpoint, weights=checkpoint.build_model("fp32").state_dict())
    training_state = {
        "args": None,
        "cfg": build_default_training_config(checkpoint.config, data_path),
        "optimizer_history": build_optimizer_history(get_update_count(state)),
        "extra_state": {},
    }
    checkpoint.save(destination, training_state)
    return pair


def _compute_length_statistics(data_bin: DataBin, pair: VocabularyPair) -> LengthStatistics:
    """Measure the training split, or return the defaults: a published model often has only its dictionaries."""
    source, target = (data_bin.find_split("train", language) for language in data_bin.languages)
    if not source or not target:
        return LengthStatistics()
    return LengthStatistics.from_lengths(
        count_characters_per_line(source, pair.source), count_characters_per_line(target, pair.target)
    )
