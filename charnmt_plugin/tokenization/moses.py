"""Moses tokenization around an external tokenizer, so that a model of tokenized text handles plain text."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from charnmt_plugin.errors import import_extra
from charnmt_plugin.tokenization.tokenizer import Tokenizer


class MosesState(TypedDict):
    language: str
    split_dashes: bool
    escape: bool


class MosesTokenizerWrapper:
    """Applies Moses before `inner` tokenizes and after it detokenizes. Other attributes are delegated to `inner`."""

    uses_moses = True

    def __init__(self, inner: Tokenizer, language: str, split_dashes: bool, escape: bool) -> None:
        self._inner = inner
        self._options: MosesState = {"language": language, "split_dashes": split_dashes, "escape": escape}
        sacremoses = import_extra("sacremoses", "moses", "Moses-tokenized text")
        self._tokenizer, self._detokenizer = sacremoses.MosesTokenizer(language), sacremoses.MosesDetokenizer(language)

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look up attributes before `_inner` is set, where `self._inner` would recurse.
        return getattr(object.__getattribute__(self, "_inner"), name)

    def tokenize(self, lines: Sequence[str], merges: int) -> list[list[str]]:
        options = {"aggressive_dash_splits": self._options["split_dashes"], "escape": self._options["escape"]}
        return self._inner.tokenize(
            [self._tokenizer.tokenize(line, return_str=True, **options) for line in lines], merges
        )

    def detokenize(self, tokens: Sequence[str]) -> str:
        return self._detokenizer.detokenize(self._inner.detokenize(tokens).split())

    @classmethod
    def from_state(cls, inner: Tokenizer, state: MosesState) -> "MosesTokenizerWrapper":
        return cls(inner, state["language"], state["split_dashes"], state["escape"])

    def get_state(self) -> Mapping[str, object]:
        return {**self._inner.get_state(), "moses": self._options}
