"""The text of a data-bin's training set."""

import math
from collections.abc import Iterator
from pathlib import Path

from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.vocabulary import Vocabulary


class TrainingText:
    """Opens the data-bin at `path` in the direction of a model from `source_lang` to `target_lang`."""

    def __init__(self, path: Path, source_lang: str, target_lang: str) -> None:
        data_bin, languages = DataBin(path), [source_lang, target_lang]
        if data_bin.is_upstream:
            raise InputError(f"{path} does not include its tokenizer. Pass a data-bin from `charnmt prepare`.")
        if sorted(data_bin.languages) != sorted(languages):
            raise InputError(
                f"{path} contains {'-'.join(data_bin.languages)}, but the model translates "
                f"{source_lang}-{target_lang}. Pass a data-bin with the model's language codes."
            )
        self.path = path
        self.sources, self.targets = (data_bin.open_split("train", language) for language in languages)
        tokenizers = dict(zip(data_bin.languages, data_bin.build_tokenizers(), strict=True))
        # These have the stored token IDs.
        self.source_vocabulary, self.target_vocabulary = (
            Vocabulary(tokenizer, tokenizer.merges, tokenizer.data_bin_tokens)
            for tokenizer in map(tokenizers.__getitem__, languages)
        )

    def iterate_sources(self, max_count: int | None = None) -> Iterator[str]:
        """Yield every source, or at most `max_count` evenly spaced ones."""
        step = math.ceil(len(self.sources) / max_count) if max_count else 1
        for index in range(0, len(self.sources), step):
            yield self.source_vocabulary.decode(self.sources[index].tolist())
