"""A tokenizer at one merge count: the token IDs that a model reads or writes."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple, TypedDict

import numpy as np
import regex

from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.moses import MosesTokenizerWrapper
from charnmt_plugin.tokenization.sentencepiece import SentencePieceModel
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe
from charnmt_plugin.tokenization.tokenizer import EOS, SPECIAL_TOKENS, UNK, Tokenizer

_TOKENIZER_LOADERS: dict[str, Callable[..., Tokenizer]] = {
    tokenizer.kind: tokenizer.from_state for tokenizer in (LosslessBpe, SentencePieceModel, SubwordNmtBpe)
}
# Letters and marks, except in scripts that have no spaces. In bytes, a longer character ends on a continuation byte.
_WORD_CHARACTER = regex.compile(
    r"(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])[\p{L}\p{M}]|<0x[C-F].>"
)


class VocabularyState(TypedDict):
    segmenter: dict[str, Any]  # "kind", that tokenizer's state and, optionally, "moses".
    merges: int
    symbols: list[str]


class VocabularyPairState(TypedDict):
    source_lang: str
    target_lang: str
    source: VocabularyState
    target: VocabularyState


class SplitTable:
    """Maps a data-bin's token IDs to those of a lower merge count. A token's split does not depend on its context."""

    def __init__(self, splits: list[list[int]]) -> None:
        self.sizes = np.array([len(split) for split in splits])
        self._ends = self.sizes.cumsum()
        self._split_ids = np.fromiter(chain.from_iterable(splits), np.int64)

    def __call__(self, data_bin_ids: np.ndarray) -> np.ndarray:
        # Vectorized concatenation: output index i reads `_split_ids[i + shift]`, with one shift per input token.
        sizes = self.sizes[data_bin_ids]
        shifts = np.repeat(self._ends[data_bin_ids] - sizes.cumsum(), sizes)
        return self._split_ids[shifts + np.arange(len(shifts))]


class TokenHashTable(NamedTuple):
    """The inputs of n-gram hashing, indexed by the token IDs of a character vocabulary."""

    hashes: np.ndarray  # A hash of the token's text, so it is the same in every data-bin.
    ends_word: np.ndarray  # Always true for a digit, so that numbers keep their order.


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, merges: int, tokens: list[str] | None = None) -> None:
        self.tokenizer = tokenizer
        self.merges = merges
        self.tokens = tokens or tokenizer.list_tokens(merges)
        self.token_to_id = {token: token_id for token_id, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.get_state() == other.get_state()

    def encode(self, lines: Sequence[str]) -> list[np.ndarray]:
        """Return the token IDs of each normalized line, with EOS appended."""
        if isinstance(self.tokenizer, LosslessBpe):  # Its token IDs are the vocabulary's at every merge count.
            encoded = self.tokenizer.encode(lines, self.merges)
        else:
            encoded = list(map(self._convert_to_ids, self.tokenizer.tokenize(lines, self.merges)))
        return [np.fromiter(chain(token_ids, (EOS,)), np.int64, len(token_ids) + 1) for token_ids in encoded]

    def decode(self, token_ids: Iterable[int], unknown_token: str = SPECIAL_TOKENS[UNK]) -> str:
        """Detokenize `token_ids`, skipping BOS, PAD and EOS."""
        return self.tokenizer.detokenize(
            [unknown_token if token_id == UNK else self.tokens[token_id] for token_id in token_ids if token_id > EOS]
        )

    def count_line_characters(self, token_ids: np.ndarray) -> int:
        """Return the character count of one encoded line."""
        return max(int(self.character_counts[token_ids].sum()) - 1, 0)

    def count_characters(self, lines: Sequence[np.ndarray]) -> np.ndarray:
        """Return the character count of each encoded line."""
        if not lines:
            return np.zeros(0, np.int64)
        starts = np.cumsum([0, *map(len, lines[:-1])])
        return (np.add.reduceat(self.character_counts[np.concatenate(lines)], starts) - 1).clip(0)

    @cached_property
    def split_table(self) -> SplitTable:
        splits = self.tokenizer.split_tokens(self.tokenizer.data_bin_tokens, self.merges)
        return SplitTable([self._convert_to_ids(tokens) for tokens in splits])

    @cached_property
    def suppressed_token_ids(self) -> list[int]:
        return [
            token_id for token, token_id in self.token_to_id.items() if not self.tokenizer.is_allowed_in_output(token)
        ]

    @cached_property
    def character_counts(self) -> np.ndarray:
        return count_token_characters(self.tokenizer, self.tokens)

    @cached_property
    def token_hash_table(self) -> TokenHashTable:
        separator = self.tokenizer.separator or ""
        is_word_character = [
            token.endswith(separator) and _WORD_CHARACTER.fullmatch(token.removesuffix(separator))
            for token in self.tokens
        ]
        hashes = [1 + zlib.crc32(token.encode()) % 2**24 for token in self.tokens]
        return TokenHashTable(np.array(hashes), np.array([not is_match for is_match in is_word_character]))

    def _convert_to_ids(self, tokens: list[str]) -> list[int]:
        return list(map(self.token_to_id.get, tokens, repeat(UNK)))

    def get_state(self) -> VocabularyState:
        tokenizer = {"kind": self.tokenizer.kind, **self.tokenizer.get_state()}
        return {"segmenter": tokenizer, "merges": self.merges, "symbols": self.tokens}

    @classmethod
    def from_state(cls, state: VocabularyState) -> "Vocabulary":
        tokenizer_state = state["segmenter"]
        tokenizer = _TOKENIZER_LOADERS[tokenizer_state["kind"]](tokenizer_state)
        if "moses" in tokenizer_state:
            tokenizer = MosesTokenizerWrapper.from_state(tokenizer, tokenizer_state["moses"])
        return cls(tokenizer, state["merges"], state["symbols"])


def count_token_characters(tokenizer: Tokenizer, tokens: list[str]) -> np.ndarray:
    """Return the character count of each of `tokens`. BOS, PAD and EOS count as 0."""
    return np.array(
        [tokenizer.count_characters(token) if token_id > EOS else 0 for token_id, token in enumerate(tokens)]
    )


@dataclass(frozen=True)
class VocabularyPair:
    source_lang: str
    target_lang: str
    source: Vocabulary
    target: Vocabulary

    @classmethod
    def from_merges(
        cls, languages: Sequence[str], tokenizers: Sequence[Tokenizer], merges: Sequence[int]
    ) -> "VocabularyPair":
        sides = [Vocabulary(*side) for side in zip(tokenizers, merges, strict=True)]
        if tokenizers[0].data_bin_tokens == tokenizers[1].data_bin_tokens:
            # One tied embedding matrix serves both sides if the smaller vocabulary is a prefix of the larger.
            smaller, larger = sorted(sides, key=lambda side: side.merges)
            nested_tokens = list(dict.fromkeys([*smaller.tokens, *larger.tokens]))
            sides[sides.index(larger)] = Vocabulary(larger.tokenizer, larger.merges, nested_tokens)
        return cls(languages[0], languages[1], *sides)

    @property
    def is_nested(self) -> bool:
        """Return whether one vocabulary is a prefix of the other."""
        return all(left == right for left, right in zip(self.source.tokens, self.target.tokens, strict=False))

    @property
    def hash_tables(self) -> tuple[TokenHashTable, TokenHashTable]:
        return self.source.token_hash_table, self.target.token_hash_table

    def __str__(self) -> str:
        source, target = self.source.merges, self.target.merges
        merges = f"{source:,}" if source == target else f"{source:,} source and {target:,} target"
        return f"{self.source_lang}-{self.target_lang} at {merges} merges"

    def get_state(self) -> VocabularyPairState:
        return {
            "source_lang": self.source_lang,
            "target_lang": self.target_lang,
            "source": self.source.get_state(),
            "target": self.target.get_state(),
        }

    @classmethod
    def from_state(cls, state: VocabularyPairState) -> "VocabularyPair":
        sides = map(Vocabulary.from_state, (state["source"], state["target"]))
        return cls(state["source_lang"], state["target_lang"], *sides)
