"""The metadata that a checkpoint stores in fairseq's `task_state`, in plain types."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from charnmt_bridge import METADATA_KEY
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.data.text_statistics import TextStatistics
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

FORMAT_VERSION = 3  # Version 2 has no text statistics. Version 1 also has no word options in its model config.


class LineageEntry(TypedDict):
    """One checkpoint that a model was finetuned or imported from."""

    checkpoint: str
    updates: int | None
    source_merges: int
    target_merges: int


@dataclass
class CheckpointMetadata:
    """The data, besides the weights and the model config, that translating and resuming need."""

    vocabularies: VocabularyPair
    lengths: LengthStatistics = field(default_factory=LengthStatistics)
    lineage: list[LineageEntry] = field(default_factory=list)  # Oldest first.
    patience: dict[str, float] = field(default_factory=dict)  # The counters of fairseq's --patience.
    text_statistics: TextStatistics = field(default_factory=TextStatistics)

    def get_language_codes(self) -> list[str]:
        """Return the source's and the target's ISO 639-1 codes, for codes such as `zh_CN` or `deu` too."""
        codes = [self.vocabularies.source_lang, self.vocabularies.target_lang]
        if all(len(code) == 2 for code in codes):
            return [code.lower() for code in codes]
        # Imported lazily: importing langcodes takes 75 ms.
        from charnmt_plugin.tokenization.language_codes import normalize_language_code

        return list(map(normalize_language_code, codes))

    def get_state(self) -> dict[str, dict[str, object]]:
        """Return the checkpoint's `task_state`. Its keys are part of the checkpoint format."""
        metadata = {
            "format": FORMAT_VERSION,
            "pair": self.vocabularies.get_state(),
            "lengths": self.lengths.get_state(),
            "lineage": self.lineage,
            "patience": self.patience,
            "text_statistics": self.text_statistics.get_state(),
        }
        return {METADATA_KEY: metadata}

    @classmethod
    def from_state(cls, task_state: dict[str, Any] | None, name: str) -> "CheckpointMetadata":
        """Parse the `task_state` of the checkpoint `name`."""
        if not task_state or METADATA_KEY not in task_state:
            raise InputError(
                f"{name} was not trained with --task bpe_truncation. Run it under its own task, "
                "convert it with `charnmt import`, or finetune it with --finetune-from-parent."
            )
        state = task_state[METADATA_KEY]
        if state["format"] > FORMAT_VERSION:
            raise InputError(f"{name} has format {state['format']}, newer than {FORMAT_VERSION}. Upgrade charnmt.")
        pair = VocabularyPair.from_state(state["pair"])
        statistics = TextStatistics.from_state(state["text_statistics"]) if state["format"] >= 3 else TextStatistics()
        return cls(pair, LengthStatistics.from_state(state["lengths"]), state["lineage"], state["patience"], statistics)
