"""The tokenizer protocol and fairseq's special tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]  # In the order of fairseq's token IDs.
BOS, PAD, EOS, UNK = range(len(SPECIAL_TOKENS))
_PADDING_TOKEN = re.compile(r"madeupword\d{4}")  # fairseq pads a dictionary with these.


def is_reserved(token: str) -> bool:
    """Return whether `token` is a special token or dictionary padding."""
    return token in SPECIAL_TOKENS or bool(_PADDING_TOKEN.fullmatch(token))


class Tokenizer(Protocol):
    kind: str
    merges: int  # The total merge count.
    is_ranked: bool  # Whether any prefix of the merges is a valid model. If not, only all merges or none are.
    is_external: bool  # Whether it comes from the user's own codes or model, with an upstream data-bin.
    uses_moses: bool  # Whether text is tokenized with Moses first.
    data_bin_tokens: list[str]  # Indexed by the data-bin's token IDs.

    @property
    def separator(self) -> str | None:
        """Return subword-nmt's suffix for non-final tokens of a word, or None for other tokenizers."""

    def list_tokens(self, merges: int) -> list[str]:
        """Return the special tokens, then every token that the first `merges` merges can produce."""

    def tokenize(self, lines: Sequence[str], merges: int) -> list[list[str]]: ...

    def split_tokens(self, tokens: Sequence[str], merges: int) -> list[list[str]]:
        """Return the tokens that each of `tokens` splits into when only the first `merges` merges are kept."""

    def detokenize(self, tokens: Sequence[str]) -> str: ...

    def count_characters(self, token: str) -> int:
        """Return the character count of `token`. A line's counts sum to its length plus one space."""

    def get_token_text(self, token: str) -> str:
        """Return `token` without its word boundary marker. The result is empty for a byte or a tag."""

    def is_allowed_in_output(self, token: str) -> bool:
        """Return whether a translation may contain `token`."""

    def export_files(self, merges: int) -> dict[str, bytes]:
        """Return the first `merges` merges in the tokenizer's native file format, by file name."""

    def get_state(self) -> Mapping[str, object]:
        """Return the stored form, in plain types. Its keys are part of the checkpoint and data-bin formats."""
