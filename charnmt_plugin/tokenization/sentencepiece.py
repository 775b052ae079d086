"""An external SentencePiece model, with the dictionary of its upstream data-bin."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TypedDict

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.lossless_bpe import LINE_BREAKS, SPACE, count_sentencepiece_characters, join_tokens
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS, is_reserved

_PROTO: ModuleType = sentencepiece_model_pb2
_NORMAL_TYPE = _PROTO.ModelProto.SentencePiece.NORMAL


class SentencePieceState(TypedDict):
    model: bytes
    stored: list[str]


def read_model(path: str | Path) -> bytes:
    """Read and validate a serialized SentencePiece model."""
    try:
        model = Path(path).read_bytes()
        if _PROTO.ModelProto.FromString(model).pieces:
            SentencePieceProcessor(model_proto=model)
            return model
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (DecodeError, RuntimeError):
        pass
    raise InputError(f"{path} is not a SentencePiece model. Pass the .model file, not the .vocab.")


class SentencePieceModel:
    """Multi-character tokens count as merges. BPE orders them by rank; a unigram model keeps all of them or none."""

    kind = "sentencepiece"
    is_external, uses_moses = True, False
    separator: str | None = None

    def __init__(self, model: bytes, data_bin_tokens: list[str]) -> None:
        self.model = model
        self.data_bin_tokens = data_bin_tokens
        proto = _PROTO.ModelProto.FromString(model)
        if proto.trainer_spec.model_type == _PROTO.TrainerSpec.WORD or proto.trainer_spec.treat_whitespace_as_suffix:
            raise InputError(
                "SentencePiece's --model_type word and --treat_whitespace_as_suffix are not supported. "
                "Run `charnmt prepare` on the raw text."
            )
        self.is_ranked = proto.trainer_spec.model_type == _PROTO.TrainerSpec.BPE
        self._model_tokens = {piece.piece for piece in proto.pieces}
        self._merged_tokens = [
            piece.piece for piece in proto.pieces if piece.type == _NORMAL_TYPE and len(piece.piece) > 1
        ]
        self._atomic_tokens = {piece.piece for piece in proto.pieces if piece.type != _NORMAL_TYPE}  # Bytes and tags.
        self.merges = len(self._merged_tokens)
        self._processors: dict[tuple[int, bool], SentencePieceProcessor] = {}

    def list_tokens(self, merges: int) -> list[str]:
        if merges == self.merges:
            return self.data_bin_tokens  # Identical to an upstream parent's output vocabulary.
        if merges and not self.is_ranked:
            raise InputError(f"--merges {merges} cannot truncate a unigram model. Pass --merges 0 for characters.")
        tokens = [token for token in self.data_bin_tokens if not is_reserved(token)]
        alphabet = set("".join(token for token in tokens if token not in self._atomic_tokens))
        merged = [token for token in self._merged_tokens[:merges] if alphabet.issuperset(token)]
        return [*SPECIAL_TOKENS, *sorted(alphabet | self._atomic_tokens.intersection(tokens)), *merged]

    def get_unmatched_token_fraction(self) -> float:
        """Return the fraction of multi-character dictionary tokens not in the model: near 0 if the two match."""
        tokens = [token for token in self.data_bin_tokens if len(token) > 1 and not is_reserved(token)]
        return len(set(tokens) - self._model_tokens) / max(len(tokens), 1)

    def tokenize(self, lines: Sequence[str], merges: int) -> list[list[str]]:
        return self._encode(lines, merges, is_text=True)

    def split_tokens(self, tokens: Sequence[str], merges: int) -> list[list[str]]:
        if merges == self.merges:
            return [[token] for token in tokens]
        splits = zip(tokens, self._encode(tokens, merges, is_text=False), strict=True)
        return [[token] if is_reserved(token) or token in self._atomic_tokens else parts for token, parts in splits]

    def detokenize(self, tokens: Sequence[str]) -> str:
        return join_tokens(tokens).strip(" ")

    def count_characters(self, token: str) -> int:
        return count_sentencepiece_characters(token)

    def get_token_text(self, token: str) -> str:
        return "" if token in self._atomic_tokens else token.removeprefix(SPACE) or token

    def is_allowed_in_output(self, token: str) -> bool:
        return token in ("</s>", "<unk>") or not (is_reserved(token) or token in LINE_BREAKS)

    def get_state(self) -> SentencePieceState:
        return {"model": self.model, "stored": self.data_bin_tokens}

    @classmethod
    def from_state(cls, state: SentencePieceState) -> "SentencePieceModel":
        return cls(state["model"], state["stored"])

    def export_files(self, merges: int) -> dict[str, bytes]:
        return {"sentencepiece.model": self._serialize_model(merges, is_text=True)}

    def _encode(self, texts: Sequence[str], merges: int, *, is_text: bool) -> list[list[str]]:
        if (merges, is_text) not in self._processors:
            self._processors[merges, is_text] = SentencePieceProcessor(
                model_proto=self._serialize_model(merges, is_text=is_text)
            )
        encoded = self._processors[merges, is_text].encode(list(texts), out_type=str, num_threads=1)
        if merges == self.merges:
            return encoded
        # SentencePiece returns a run of unknown characters as one token.
        return [
            [part for token in line for part in ([token] if token in self._model_tokens else token)] for line in encoded
        ]

    def _serialize_model(self, merges: int, *, is_text: bool) -> bytes:
        """Serialize the first `merges` merges. Without `is_text`, inputs are tokens: no normalization or prefix."""
        proto, dropped_tokens = _PROTO.ModelProto.FromString(self.model), set(self._merged_tokens[merges:])
        kept_pieces = [piece for piece in proto.pieces if piece.piece not in dropped_tokens]
        identity_spec = _PROTO.NormalizerSpec(add_dummy_prefix=False, remove_extra_whitespaces=False)
        specs = {
            "trainer_spec": proto.trainer_spec,
            "normalizer_spec": proto.normalizer_spec if is_text else identity_spec,
        }
        return _PROTO.ModelProto(pieces=kept_pieces, **specs).SerializeToString()
