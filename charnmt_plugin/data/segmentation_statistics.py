"""Libovický and Fraser's segmentation table, for any data-bin."""

from dataclasses import dataclass

import numpy as np

from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.tokenization.lossless_bpe import SPACE
from charnmt_plugin.tokenization.tokenizer import EOS, Tokenizer
from charnmt_plugin.tokenization.vocabulary import count_token_characters

_PAPER_MERGE_COUNTS = (32_000, 16_000, 8_000, 4_000, 2_000, 1_000, 500, 0)


@dataclass(frozen=True)
class SegmentationRow:
    """One row of the table. The field names are JSON keys: in them, a unit is a token and a token is a word."""

    merges: int
    units_per_sentence: float
    units_per_token: float
    chars_per_unit: dict[str, float]


def compute_segmentation_table(
    data_bin: DataBin, tokenizers: list[Tokenizer], merge_counts: list[int] | None, split: str
) -> list[SegmentationRow]:
    """Compute a row for each merge count, over both languages. A space counts as a character."""
    max_merges = tokenizers[0].merges
    default_counts = _PAPER_MERGE_COUNTS if tokenizers[0].is_ranked else [0]
    merge_counts = merge_counts or [max_merges, *(merges for merges in default_counts if merges < max_merges)]
    datasets = [data_bin.open_split(split, language) for language in data_bin.languages]
    frequencies, character_counts, word_count = [], [], 0
    for dataset, tokenizer in zip(datasets, tokenizers, strict=True):
        frequency = dataset.count_ids(len(tokenizer.data_bin_tokens))
        frequency[EOS] = 0
        frequencies.append(frequency)
        character_counts.append(int(frequency @ count_token_characters(tokenizer, tokenizer.data_bin_tokens)))
        word_count += int(frequency @ _get_word_boundary_mask(tokenizer))

    table = []
    for merges in merge_counts:
        pair = data_bin.build_vocabulary_pair(tokenizers, [merges, merges])
        token_counts = [
            int(frequencies[0] @ pair.source.split_table.sizes),
            int(frequencies[1] @ pair.target.split_table.sizes),
        ]
        characters_per_token = {
            language: character_counts[index] / max(token_counts[index], 1)
            for index, language in enumerate(data_bin.languages)
        }
        token_count = sum(token_counts)
        table.append(
            SegmentationRow(
                merges, token_count / sum(map(len, datasets)), token_count / max(word_count, 1), characters_per_token
            )
        )
    return table


def format_segmentation_rows(table: list[SegmentationRow]) -> list[list[str]]:
    """Return a header row, then a row for each merge count."""
    rows = [
        [
            "merges",
            "tokens/sentence",
            "tokens/word",
            *(f"chars/token {language}" for language in table[0].chars_per_unit),
        ]
    ]
    for row in table:
        ratios = (f"{ratio:.2f}" for ratio in (row.units_per_token, *row.chars_per_unit.values()))
        rows.append([str(row.merges), f"{row.units_per_sentence:.1f}", *ratios])
    return rows


def _get_word_boundary_mask(tokenizer: Tokenizer) -> np.ndarray:
    """Return which token IDs include a word's space: a leading one in lossless BPE, a trailing one in subword-nmt."""
    if not tokenizer.is_external:
        return np.array([token.startswith(SPACE) for token in tokenizer.data_bin_tokens])
    return np.array([tokenizer.count_characters(token) > len(token) for token in tokenizer.data_bin_tokens])
