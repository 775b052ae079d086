"""External subword-nmt codes, with the dictionary of their upstream data-bin. Tokens keep their `@@` separator."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from subword_nmt.apply_bpe import BPE

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import read_raw_lines
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS, is_reserved

_MAX_CACHED_WORDS = 500_000
_END_OF_WORD = "</w>"
_FASTBPE_MERGE = re.compile(r"[^ ]+ [^ ]+ \d+")  # The same merges, each with its count.
_HEADER = re.compile(r"#version: 0\.[12]")


class SubwordNmtState(TypedDict):
    codes: list[str]
    stored: list[str]
    separator: str
    vocabulary: NotRequired[list[str]]


def read_codes(path: str | Path) -> list[str]:
    """Return the version header, then the merges. They are not normalized, so that they match the data-bin."""
    lines = [line.strip("\r ") for line in read_raw_lines(path)]
    if any(lines) and all(_FASTBPE_MERGE.fullmatch(line) for line in lines if line):
        return ["#version: 0.2", *(line.rpartition(" ")[0] for line in lines if line)]
    for line_number, line in enumerate(lines, 1):
        if line and (line.count(" ") != 1 or (line.startswith("#version:") and not _HEADER.fullmatch(line))):
            raise InputError(f"Line {line_number:,} of {path} is not a subword-nmt merge of two tokens: {line!r}.")
    codes = [line for line in lines if line]
    if not codes:
        raise InputError(f"{path} is empty.")
    return codes if _HEADER.fullmatch(codes[0]) else ["#version: 0.1", *codes]


class SubwordNmtBpe:
    kind = "subword_nmt"
    is_ranked = is_external = True
    uses_moses = False

    def __init__(
        self, codes: list[str], data_bin_tokens: list[str], separator: str, vocabulary: list[str] | None = None
    ) -> None:
        """With `vocabulary`, split other tokens until their parts are in it, like `apply-bpe --vocabulary`."""
        self.vocabulary = vocabulary
        self.codes = codes
        self.data_bin_tokens = data_bin_tokens
        self.separator = separator
        self.merges = len(codes) - 1
        self._encoders: dict[int, BPE] = {}

    def list_tokens(self, merges: int) -> list[str]:
        if merges == self.merges:
            return self.data_bin_tokens  # Identical to an upstream parent's output vocabulary.
        # The tokens seen in a corpus are not nested across merge counts, but the alphabet plus merged tokens is.
        texts = [self.get_token_text(token) for token in self.data_bin_tokens if not is_reserved(token)]
        alphabet = set("".join(texts))
        tokens = [character + suffix for character in sorted(alphabet) for suffix in ("", self.separator)]
        if self.separator in self.data_bin_tokens:
            tokens.append(self.separator)
        for merged_token in self._list_merged_tokens(merges):
            if alphabet.issuperset(self.get_token_text(merged_token)):
                tokens.append(merged_token)
        return list(dict.fromkeys([*SPECIAL_TOKENS, *tokens]))

    def get_unmatched_token_fraction(self) -> float:
        """Return the fraction of multi-character dictionary tokens that no merge produces: near 0 if they match."""
        tokens = [
            token for token in self.data_bin_tokens if len(self.get_token_text(token)) > 1 and not is_reserved(token)
        ]
        return len(set(tokens).difference(self._list_merged_tokens(self.merges))) / max(len(tokens), 1)

    def tokenize(self, lines: Sequence[str], merges: int) -> list[list[str]]:
        if self.vocabulary and 0 < merges < self.merges:  # Training splits the data-bin's tokens, so do the same.
            fully_merged = self.tokenize(lines, self.merges)
            return [[part for parts in self.split_tokens(tokens, merges) for part in parts] for tokens in fully_merged]
        encoder = self._get_encoder(merges)
        if len(encoder.cache) > _MAX_CACHED_WORDS:  # Noise augmentation would grow the cache without bound.
            encoder.cache.clear()
        return [encoder.segment(line).split() for line in lines]  # As in fairseq, a no-break space leaves a bare `@@`.

    def split_tokens(self, tokens: Sequence[str], merges: int) -> list[list[str]]:
        if merges == self.merges:
            return [[token] for token in tokens]
        return [self._split_token(token, self._get_encoder(merges)) for token in tokens]

    def detokenize(self, tokens: Sequence[str]) -> str:
        return (" ".join(tokens) + " ").replace(self.separator + " ", "").rstrip()

    def count_characters(self, token: str) -> int:
        text = self.get_token_text(token)
        return len(text) + (text == token)

    def get_token_text(self, token: str) -> str:
        return token.removesuffix(self.separator) or token

    def is_allowed_in_output(self, token: str) -> bool:
        return token in ("</s>", "<unk>") or not is_reserved(token)

    def get_state(self) -> SubwordNmtState:
        state = SubwordNmtState(codes=self.codes, stored=self.data_bin_tokens, separator=self.separator)
        if self.vocabulary:
            state["vocabulary"] = self.vocabulary
        return state

    @classmethod
    def from_state(cls, state: SubwordNmtState) -> "SubwordNmtBpe":
        return cls(state["codes"], state["stored"], state["separator"], state.get("vocabulary"))

    def export_files(self, merges: int) -> dict[str, bytes]:
        if self.vocabulary and merges:
            raise InputError("An export cannot apply the model's --vocabulary-threshold. Use `charnmt translate`.")
        # subword-nmt cannot read codes without a merge. This one never applies: no word contains a tab.
        codes = self.codes[: merges + 1] if merges else [self.codes[0], "\t \t"]
        return {"bpe.codes": "".join(f"{code}\n" for code in codes).encode()}

    def _split_token(self, token: str, encoder: BPE) -> list[str]:
        if is_reserved(token) or token == self.separator:
            return [token]
        text = self.get_token_text(token)
        if text == token:
            return encoder.segment_tokens([token])
        # No merge contains a space, so a trailing space takes the end-of-word marker in place of the last letter.
        return encoder.segment_tokens([text + " "])[:-1]

    def _list_merged_tokens(self, merges: int) -> list[str]:
        tokens = []
        for code in self.codes[1 : merges + 1]:
            merged_token = code.replace(" ", "")
            if merged_token.endswith(_END_OF_WORD):
                tokens.append(merged_token.removesuffix(_END_OF_WORD))
                continue
            tokens.append(merged_token + self.separator)
            # In version 0.1 the end-of-word marker is a separate token, so any token can be word-final.
            if self.codes[0].endswith("0.1"):
                tokens.append(merged_token)
        return tokens

    def _get_encoder(self, merges: int) -> BPE:
        if merges not in self._encoders:
            codes = io.StringIO("\n".join(self.codes))
            allowed_tokens = set(self.vocabulary) if self.vocabulary and merges == self.merges else None
            self._encoders[merges] = BPE(codes, merges=merges, separator=self.separator, vocab=allowed_tokens)
        return self._encoders[merges]
