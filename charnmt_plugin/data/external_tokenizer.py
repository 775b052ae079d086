"""The tokenizer that produced an upstream data-bin, configured by fairseq's own flags."""

import logging
from dataclasses import dataclass, fields

from charnmt_plugin.data.indexed_dataset import MMapIndexedDataset
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.moses import MosesTokenizerWrapper
from charnmt_plugin.tokenization.sentencepiece import SentencePieceModel, read_model
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe, read_codes
from charnmt_plugin.tokenization.tokenizer import UNK, Tokenizer

logger = logging.getLogger(__name__)

_SAMPLE_LINE_COUNT = 1_000
_MAX_UNSEEN_TOKEN_FRACTION = 0.001
TOKENIZER_FLAGS_HINT = "--bpe subword_nmt --bpe-codes FILE, or --bpe sentencepiece --sentencepiece-model FILE"
_MAX_UNMATCHED_TOKEN_FRACTION = 0.1  # Glossaries and tags cause a few mismatches; wrong codes cause many.


@dataclass(frozen=True)
class ExternalTokenizerConfig:
    bpe_codes: str | None = None
    bpe_separator: str = "@@"
    sentencepiece_model: str | None = None
    tokenizer: str | None = None
    moses_no_dash_splits: bool = False
    moses_no_escape: bool = False

    def __post_init__(self) -> None:
        if self.bpe_codes and self.sentencepiece_model:
            raise InputError("--bpe-codes conflicts with --sentencepiece-model. Pass only the data-bin's tokenizer.")

    @classmethod
    def from_args(cls, args: object) -> "ExternalTokenizerConfig":
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls) if hasattr(args, field.name)})

    @property
    def file(self) -> str | None:
        return self.bpe_codes or self.sentencepiece_model

    def build_tokenizer(
        self, language: str, data_bin_tokens: list[str], train: MMapIndexedDataset | None, data_bin: str
    ) -> Tokenizer:
        tokenizer: SubwordNmtBpe | SentencePieceModel
        if self.bpe_codes:
            tokenizer = SubwordNmtBpe(read_codes(self.bpe_codes), data_bin_tokens, self.bpe_separator)
        elif self.sentencepiece_model:
            tokenizer = SentencePieceModel(read_model(self.sentencepiece_model), data_bin_tokens)
        else:
            raise InputError(
                f"{data_bin} is an upstream data-bin, which does not include its merges. Pass {TOKENIZER_FLAGS_HINT}. "
                "Or run `charnmt prepare` on the raw text."
            )
        if (fraction := tokenizer.get_unmatched_token_fraction()) > _MAX_UNMATCHED_TOKEN_FRACTION:
            raise InputError(
                f"{self.file} does not produce {fraction:.0%} of the tokens in {data_bin}. "
                "Pass the file that both of its languages were tokenized with"
                + (", and their --bpe-separator." if self.bpe_codes else ".")
            )
        if train and isinstance(tokenizer, SubwordNmtBpe):
            tokenizer = _infer_vocabulary_filter(tokenizer, train)
        if self.tokenizer != "moses":
            return tokenizer
        return MosesTokenizerWrapper(tokenizer, language, not self.moses_no_dash_splits, not self.moses_no_escape)


def _infer_vocabulary_filter(tokenizer: SubwordNmtBpe, train: MMapIndexedDataset) -> SubwordNmtBpe:
    """Detect `--vocabulary-threshold`: the codes alone then produce tokens that the training data lacks."""
    tokens = tokenizer.data_bin_tokens
    sample = (train[index] for index in range(0, len(train), len(train) // _SAMPLE_LINE_COUNT + 1))
    texts = [tokenizer.detokenize([tokens[token_id] for token_id in ids[:-1]]) for ids in sample if UNK not in ids]
    used_tokens = [token for token, count in zip(tokens, train.count_ids(len(tokens)), strict=True) if count]
    produced_tokens = [token for line in tokenizer.tokenize(texts, tokenizer.merges) for token in line]
    known_tokens = set(used_tokens)
    if sum(token not in known_tokens for token in produced_tokens) <= _MAX_UNSEEN_TOKEN_FRACTION * len(produced_tokens):
        return tokenizer
    logger.info(f"{train.prefix} was tokenized with a vocabulary threshold. Its tokens serve as that vocabulary.")
    return SubwordNmtBpe(tokenizer.codes, tokens, tokenizer.separator, used_tokens)
