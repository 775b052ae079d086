"""The CTranslate2 baseline."""

import json
from itertools import batched
from pathlib import Path

from ctranslate2 import Translator
from sentencepiece import SentencePieceProcessor

from charnmt_plugin.conversion.standalone_script import SETTINGS_FILE_NAME
from charnmt_plugin.data.length_statistics import LengthStatistics


class CTranslate2Baseline:
    """Runs an export with minimal host overhead: batched tokenization, asynchronous batches, no suppressed tokens."""

    def __init__(self, directory: Path, **translator_options: object) -> None:
        self._translator = Translator(str(directory), **translator_options)
        settings = json.loads((directory / SETTINGS_FILE_NAME).read_bytes())
        self._lengths = LengthStatistics.from_state(settings["lengths"])
        self._source_tokenizer, self._target_tokenizer = (
            SentencePieceProcessor(f"{directory}/{side}.sentencepiece.model") for side in ("source", "target")
        )

    def translate(self, lines: list[str], beam_size: int, batch_size: int) -> list[str]:
        sources = self._source_tokenizer.encode(lines, out_type=str, num_threads=1 if len(lines) == 1 else -1)
        order = sorted(range(len(lines)), key=lambda index: -len(sources[index]))
        futures = []
        for batch in batched(order, batch_size):
            futures += self._translator.translate_batch(
                [sources[index] for index in batch],
                beam_size=beam_size,
                max_input_length=0,
                max_decoding_length=self._lengths.get_max_output_length(len(sources[batch[0]])),
                asynchronous=True,
            )
        outputs = {
            index: self._target_tokenizer.decode_pieces(future.result().hypotheses[0])
            for index, future in zip(order, futures, strict=True)
        }
        return [outputs[index] for index in range(len(lines))]
