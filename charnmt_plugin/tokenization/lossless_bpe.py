"""Libovický and Fraser's lossless BPE, learned and applied by SentencePiece.

The vocabulary order is special tokens, bytes, characters, then merges by rank, so the vocabulary with N merges is a
prefix of the full one.
"""

from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import TypedDict

import regex
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS

SPACE = "▁"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
LINE_BREAKS = "<0x0A>", "<0x0D>"
_BYTE_VALUES = {token: bytes([byte]) for byte, token in enumerate(BYTE_TOKENS)}
_SPACE_MARKER_BYTE_IDS = [len(SPECIAL_TOKENS) + byte for byte in SPACE.encode()]
_MAX_SINGLE_THREAD_LINES = 100

# The paper's pre-tokenization splits before every non-alphanumeric character. Combining marks count as letters.
_PRETOKEN = regex.compile(r".[\p{L}\p{M}\p{N}]*", regex.DOTALL)
# Always encoded as bytes: fairseq's files and logs separate tokens by whitespace, and
# SentencePiece reserves the two block characters.
_BYTE_ONLY_CHARACTER = regex.compile(r"[\s\p{Cc}▁▅]")


class LosslessBpeState(TypedDict):
    alphabet: list[str]
    merged: list[str]


def join_tokens(tokens: Sequence[str]) -> str:
    """Concatenate SentencePiece tokens, decoding byte tokens and space markers."""
    if "<0x" not in (text := "".join(tokens)):
        return text.replace(SPACE, " ")
    encoded = b"".join([_BYTE_VALUES.get(token) or token.replace(SPACE, " ").encode() for token in tokens])
    return encoded.decode(errors="replace")


def count_sentencepiece_characters(token: str) -> int:
    if token in _BYTE_VALUES:
        return int(not b"\x80" <= _BYTE_VALUES[token] < b"\xc0")  # A UTF-8 continuation byte counts as 0.
    return len(token)


class LosslessBpe:
    kind = "lossless"
    is_ranked = True
    is_external = uses_moses = False
    separator: str | None = None

    def __init__(self, alphabet: list[str], merged: list[str]) -> None:
        self.alphabet = alphabet
        self.merged = merged
        self.merges = len(merged)
        self.data_bin_tokens = self.list_tokens(self.merges)
        self._processors: dict[int, sentencepiece.SentencePieceProcessor] = {}

    @classmethod
    def learn(
        cls, word_counts: Counter[str], *, merges: int, alphabet_size: int, character_counts: Counter[str] | None = None
    ) -> "LosslessBpe":
        """Learn merges from the counts of space-separated words. A small corpus may allow fewer merges.

        If the words are a sample, pass the whole corpus's `character_counts`, so that the alphabet has rare characters.
        """
        alphabet = _select_alphabet(character_counts or _count_characters(word_counts), alphabet_size)
        return cls(alphabet, _learn_merges(word_counts, alphabet, merges) if merges else [])

    def list_tokens(self, merges: int) -> list[str]:
        return [*SPECIAL_TOKENS, *BYTE_TOKENS, *self.alphabet, *self.merged[:merges]]

    def encode(self, lines: Sequence[str], merges: int) -> list[list[int]]:
        """Return the token IDs of each line, without EOS."""
        processor = self._get_processor(merges)
        texts = [" " + line if line else "" for line in lines]
        # Encoding a list starts threads, which takes longer than encoding a few lines.
        encoded = (
            processor.encode(texts) if len(lines) > _MAX_SINGLE_THREAD_LINES else list(map(processor.encode, texts))
        )
        for index, line in enumerate(lines):
            if SPACE in line:  # SentencePiece would decode a literal U+2581 as a space.
                parts = processor.encode((" " + line).split(SPACE))
                token_ids = [token_id for part in parts for token_id in _SPACE_MARKER_BYTE_IDS + part]
                encoded[index] = token_ids[len(_SPACE_MARKER_BYTE_IDS) :]
        return encoded

    def tokenize(self, lines: Sequence[str], merges: int) -> list[list[str]]:
        return [[self.data_bin_tokens[token_id] for token_id in line] for line in self.encode(lines, merges)]

    def split_tokens(self, tokens: Sequence[str], merges: int) -> list[list[str]]:
        dropped_tokens = self.merged[merges:]
        parts = dict(zip(dropped_tokens, self._get_processor(merges).encode(dropped_tokens, out_type=str), strict=True))
        return [parts.get(token, [token]) for token in tokens]

    def detokenize(self, tokens: Sequence[str]) -> str:
        return join_tokens(tokens).removeprefix(" ")

    def count_characters(self, token: str) -> int:
        return count_sentencepiece_characters(token)

    def get_token_text(self, token: str) -> str:
        return "" if token in _BYTE_VALUES else token.removeprefix(SPACE) or token

    def is_allowed_in_output(self, token: str) -> bool:
        return token not in ("<s>", "<pad>", "<unk>", *LINE_BREAKS)

    def get_state(self) -> LosslessBpeState:
        return {"alphabet": self.alphabet, "merged": self.merged}

    @classmethod
    def from_state(cls, state: LosslessBpeState) -> "LosslessBpe":
        return cls(state["alphabet"], state["merged"])

    def export_files(self, merges: int) -> dict[str, bytes]:
        return {"sentencepiece.model": self._serialize_model(merges, add_dummy_prefix=True)}

    def _get_processor(self, merges: int) -> sentencepiece.SentencePieceProcessor:
        if merges not in self._processors:
            model = self._serialize_model(merges, add_dummy_prefix=False)
            self._processors[merges] = sentencepiece.SentencePieceProcessor(model_proto=model)
        return self._processors[merges]

    def _serialize_model(self, merges: int, *, add_dummy_prefix: bool) -> bytes:
        """Serialize a SentencePiece model of the first `merges` merges, with the same token IDs as `list_tokens`."""
        proto: ModuleType = sentencepiece_model_pb2
        model, types = proto.ModelProto(), proto.ModelProto.SentencePiece
        model.trainer_spec.model_type = proto.TrainerSpec.BPE
        model.trainer_spec.byte_fallback = True
        model.normalizer_spec.add_dummy_prefix = add_dummy_prefix
        model.normalizer_spec.remove_extra_whitespaces = False
        type_by_token = dict.fromkeys(SPECIAL_TOKENS, types.CONTROL) | dict.fromkeys(BYTE_TOKENS, types.BYTE)
        type_by_token["<unk>"] = types.UNKNOWN
        for rank, token in enumerate(self.list_tokens(merges)):
            model.pieces.add(piece=token, score=-rank, type=type_by_token.get(token, types.NORMAL))
        return model.SerializeToString()


def _count_characters(word_counts: Counter[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for character in word:
            counts[character] += count
    return counts


def _select_alphabet(counts: Counter[str], alphabet_size: int) -> list[str]:
    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    return [SPACE, *(character for character in ranked if not _BYTE_ONLY_CHARACTER.match(character))][:alphabet_size]


def _learn_merges(word_counts: Counter[str], alphabet: list[str], merges: int) -> list[str]:
    from charnmt_plugin.tokenization.bpe_trainer import train_bpe  # Imported lazily: translation does not need it.

    # Characters encoded as bytes are never merged, so they also split a pretoken. The upper bound
    # keeps a very long run of letters within SentencePiece's maximum sentence length.
    alphabet_run = regex.compile(f"[ {regex.escape(''.join(alphabet[1:]))}]{{2,1000}}")
    run_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for pretoken in _PRETOKEN.findall(" " + word):
            for run in alphabet_run.findall(pretoken):
                run_counts[run.replace(" ", SPACE)] += count
    tokens = train_bpe(run_counts, len(SPECIAL_TOKENS) + len(alphabet) + merges, merges) if run_counts else []
    return [token for token in tokens if len(token) > 1 and token not in SPECIAL_TOKENS][:merges]
