"""Adapters from a vocabulary to fairseq's Dictionary and BPE interfaces."""

from collections.abc import Iterable

import numpy as np
import torch
from fairseq.data import Dictionary
from torch import Tensor

from charnmt_plugin.fileio.text_reader import normalize_line
from charnmt_plugin.tokenization.tokenizer import BOS, EOS, SPECIAL_TOKENS, UNK
from charnmt_plugin.tokenization.vocabulary import Vocabulary


def attach_text(token_ids: np.ndarray, text: str) -> np.ndarray:
    """Append a line's final `text` to its token IDs, as negative code points after a -1.

    fairseq-interactive derives its D- line from the token IDs alone, which cannot express every output of the
    document rules: the vocabulary may lack a copied character, and detokenization would alter a URL.
    """
    return np.concatenate([token_ids, [-1], np.array([-2 - ord(character) for character in text], np.int64)])


class _TokensWithText(str):
    """The tokens of an H- line, which carry the text of the D- line to `BpeAdapter.decode`."""

    text: str


class VocabularyDictionary(Dictionary):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        for token in vocabulary.tokens[len(SPECIAL_TOKENS) :]:
            self.add_symbol(token, overwrite=True)

    def string(
        self,
        tensor: Tensor | Iterable[int],
        bpe_symbol: str | None = None,
        escape_unk: bool = False,
        extra_symbols_to_ignore: Iterable[int] | None = None,
        unk_string: str | None = None,
        include_eos: bool = False,
        separator: str = " ",
    ) -> str:
        """Return the tokens, or their detokenized text if `bpe_symbol` requests any kind of BPE removal."""
        if not isinstance(tensor, Tensor) or tensor.dim() != 1:
            return super().string(tensor, bpe_symbol, escape_unk, extra_symbols_to_ignore, unk_string, include_eos)
        ignored_ids = {BOS, *(extra_symbols_to_ignore or ()), *(() if include_eos else (EOS,))}
        unknown_token = unk_string or self.unk_string(escape_unk)
        token_ids = tensor.tolist()
        end = token_ids.index(-1) if token_ids and token_ids[-1] < 0 else len(token_ids)
        tokens = [
            unknown_token if token_id == UNK else self.symbols[token_id]
            for token_id in token_ids[:end]
            if token_id not in ignored_ids
        ]
        if end == len(token_ids):
            return self.vocabulary.tokenizer.detokenize(tokens) if bpe_symbol else separator.join(tokens)
        result = _TokensWithText(separator.join(tokens))
        result.text = "".join(chr(-2 - code) for code in token_ids[end + 1 :])  # See `attach_text`.
        return result.text if bpe_symbol else result

    def encode_line(
        self, line: str, add_if_not_exist: bool = True, append_eos: bool = True, **options: object
    ) -> Tensor:
        """Tokenize raw text. fairseq passes `add_if_not_exist` only to assign IDs to words for its own BLEU scorer."""
        if add_if_not_exist:
            return super().encode_line(line, append_eos=append_eos, **options)
        token_ids = self.vocabulary.encode([normalize_line(line)])[0]
        return torch.from_numpy(token_ids if append_eos else token_ids[:-1])


class BpeAdapter:
    """The task's BPE. It leaves encoding to the dictionaries, since each side has its own merge count."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer

    def encode(self, line: str) -> str:
        return line

    def decode(self, tokens: str) -> str:
        return tokens.text if isinstance(tokens, _TokensWithText) else self._tokenizer.detokenize(tokens.split(" "))
