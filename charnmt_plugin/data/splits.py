"""The splits of a data-bin before tokenization."""

import csv
import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, compress
from pathlib import Path
from typing import IO

import numpy as np

from charnmt_plugin.data.binarization import SentencePair
from charnmt_plugin.data.corpora.corpus import Corpus
from charnmt_plugin.data.corpora.reader import NumberedPair
from charnmt_plugin.data.pair_index import PairIndex
from charnmt_plugin.data.pair_selection import CleaningOptions, select_pairs
from charnmt_plugin.data.preparation_report import CorpusReport, SplitReport
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.progress import create_progress_bar, track_progress

PAIR_CHUNK_SIZE = 5_000


class EvaluationSplit:
    """A validation or test set, which is small enough for memory."""

    def __init__(self, pairs: list[SentencePair], corpora: list[CorpusReport], blank_count: int = 0) -> None:
        self.pairs = pairs
        character_count = sum(map(len, chain.from_iterable(pairs)))
        self.report = SplitReport(len(pairs), character_count, corpora, {"blank": blank_count})

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> "EvaluationSplit":
        """Read `corpus`. Only aligned text files keep their blank pairs, so that line numbers match the user's."""
        all_pairs = [(source, target) for _, source, target in corpus.read_pairs()]
        if not (pairs := all_pairs if corpus.is_prefix else list(filter(all, all_pairs))):
            raise InputError(f"{corpus.name} has no pair with text in both languages.")
        split = cls(pairs, [_report_corpus(corpus, len(all_pairs))], len(all_pairs) - len(pairs))
        split.report.text_prefix = corpus.name if corpus.is_prefix else None
        return split

    def write_text(self, prefix: Path, languages: Sequence[str]) -> None:
        for language, lines in zip(languages, zip(*self.pairs, strict=True), strict=True):
            Path(f"{prefix}.{language}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


class TrainingSplit:
    """The joined training corpora, in bounded memory.

    The constructor parses them once, selects the pairs, and writes their text to `spool_file`, an empty temporary file.
    Later passes read that file, which is many times faster than decompressing and parsing again.
    """

    def __init__(
        self,
        corpora: Sequence[Corpus],
        evaluation_splits: Iterable[EvaluationSplit],
        missing_splits: Sequence[str],
        cleaning: CleaningOptions,
        *,
        spool_file: IO[bytes],
        max_chars: int,
        seed: int,
    ) -> None:
        self._spool_file = spool_file
        self._corpus_reports: list[CorpusReport] = []
        index = PairIndex.from_chunks(self._spool_corpora(corpora))
        evaluation_index = PairIndex.from_chunks([(0, *pair) for pair in split.pairs] for split in evaluation_splits)
        self._selection = select_pairs(
            index, evaluation_index, missing_splits, cleaning, max_chars=max_chars, seed=seed
        )
        is_kept = self._selection.is_kept
        self.report = SplitReport(
            int(is_kept.sum()),
            sum(int(lengths.sum(where=is_kept)) for lengths in (index.source_lengths, index.target_lengths)),
            self._corpus_reports,
            self._selection.removed_counts,
            self._selection.flagged_counts,
        )

    def read_kept_chunks(self, title: str) -> Iterator[list[SentencePair]]:
        for _, indices, chunk in self._read_chunks(title):
            yield _compress_pairs(chunk, self._selection.is_kept[indices])

    def extract_held_out_splits(self, suspicious_path: Path | None) -> dict[str, EvaluationSplit]:
        """Return the held-out splits. In the same pass, list any suspicious pairs in the TSV `suspicious_path`."""
        masks = self._selection.held_out_masks
        suspicious_masks = self._selection.suspicious_masks
        if not any(mask.any() for mask in suspicious_masks.values()):
            suspicious_path = None
        pairs: dict[str, list[SentencePair]] = {name: [] for name in masks}
        if suspicious_path:
            _append_rows(suspicious_path, [("corpus", "line", "reason", "source", "target")])
        for corpus_name, indices, chunk in self._read_chunks("Extracting pairs") if masks or suspicious_path else ():
            for name, mask in masks.items():
                pairs[name] += _compress_pairs(chunk, mask[indices])
            if suspicious_path:
                rows = [
                    (corpus_name, line_number, reason, source, target)
                    for reason, mask in suspicious_masks.items()
                    for line_number, source, target in compress(chunk, mask[indices].tolist())
                ]
                _append_rows(suspicious_path, sorted(rows))
        return {name: EvaluationSplit(split_pairs, []) for name, split_pairs in pairs.items()}

    def _spool_corpora(self, corpora: Sequence[Corpus]) -> Iterator[Sequence[NumberedPair]]:
        for corpus in corpora:
            pairs, pair_count = corpus.read_pairs(reject_long_lines=False), 0
            for chunk in batched(track_progress(pairs, f"Reading {Path(corpus.name).name}", None), PAIR_CHUNK_SIZE):
                pickle.dump((corpus.name, chunk), self._spool_file)
                pair_count += len(chunk)
                yield chunk
            self._corpus_reports.append(_report_corpus(corpus, pair_count))

    def _read_chunks(self, title: str) -> Iterator[tuple[str, slice, Sequence[NumberedPair]]]:
        """Yield each chunk with its corpus's name and its slice of the selection's masks."""
        start, pair_count = 0, len(self._selection.is_kept)
        self._spool_file.seek(0)
        with create_progress_bar(title, pair_count, unit="pairs") as progress_bar:
            while start < pair_count:
                corpus_name, chunk = pickle.load(self._spool_file)
                yield corpus_name, slice(start, start + len(chunk)), chunk
                start += len(chunk)
                progress_bar.update(len(chunk))


def _compress_pairs(chunk: Sequence[NumberedPair], mask: np.ndarray) -> list[SentencePair]:
    return [(source, target) for _, source, target in compress(chunk, mask.tolist())]


def _append_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)


def _report_corpus(corpus: Corpus, pair_count: int) -> CorpusReport:
    return CorpusReport(corpus.name, corpus.layout, pair_count, dict(corpus.row_counts))
