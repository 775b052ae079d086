"""Tokenizers, vocabularies and sentence splitting. Nothing here imports torch or fairseq."""
