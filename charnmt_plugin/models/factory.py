"""Model construction from a `ModelConfig`."""

from charnmt_plugin.errors import InputError
from charnmt_plugin.models.char_rnn import CharRnn
from charnmt_plugin.models.config import ModelConfig, format_flag
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.models.transformer import Transformer
from charnmt_plugin.tokenization.vocabulary import TokenHashTable, VocabularyPair


def build_model(
    config: ModelConfig,
    source_vocab_size: int,
    target_vocab_size: int,
    precision: Precision = "auto",
    hash_tables: tuple[TokenHashTable, TokenHashTable] | None = None,
) -> Seq2SeqModel:
    """Return a randomly initialized model. The word-level options need the source's and target's `hash_tables`."""
    if config.is_recurrent:
        return CharRnn(config, source_vocab_size, target_vocab_size, precision)
    if config.word_options and hash_tables is None:
        raise InputError(f"{format_flag(config.word_options[0], True)} needs --task bpe_truncation.")
    return Transformer(config, source_vocab_size, target_vocab_size, precision, hash_tables)


def build_model_for_vocabularies(
    vocabularies: VocabularyPair, config: ModelConfig, precision: Precision
) -> Seq2SeqModel:
    """Return a randomly initialized model with the sizes and hash tables of `vocabularies`."""
    config.validate_merges(source=vocabularies.source.merges, target=vocabularies.target.merges)
    source, target = vocabularies.source, vocabularies.target
    hash_tables = vocabularies.hash_tables if config.word_options else None
    return build_model(config, len(source), len(target), precision, hash_tables)
