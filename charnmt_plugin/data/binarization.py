"""Tokenization of sentence pairs into one split of a data-bin."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from charnmt_plugin.data.indexed_dataset import MMapIndexedDatasetWriter
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

type SentencePair = tuple[str, str]


def binarize_split(
    directory: Path, split: str, chunks: Iterable[Sequence[SentencePair]], pair: VocabularyPair
) -> list[np.ndarray]:
    """Write both languages of `split`, and return the frequency of each source and each target token ID.

    SentencePiece encodes a chunk on all cores without the GIL. Meanwhile, this thread reads the next chunk.
    """
    vocabularies = pair.source, pair.target
    prefix = f"{split}.{pair.source_lang}-{pair.target_lang}"
    writers = [
        MMapIndexedDatasetWriter(directory / f"{prefix}.{language}", len(vocabulary))
        for language, vocabulary in zip((pair.source_lang, pair.target_lang), vocabularies, strict=True)
    ]

    def write_chunk(chunk: Sequence[SentencePair]) -> None:
        for writer, vocabulary, lines in zip(writers, vocabularies, zip(*chunk, strict=True), strict=True):
            writer.append_encoded(vocabulary.encode(lines))

    with ThreadPoolExecutor(1) as executor:
        pending_write: Future[None] | None = None
        for chunk in filter(None, chunks):
            if pending_write:
                pending_write.result()
            pending_write = executor.submit(write_chunk, chunk)
        if pending_write:
            pending_write.result()
    for writer in writers:
        writer.finish()
    return [writer.counts for writer in writers]
