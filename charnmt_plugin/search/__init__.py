"""Beam search, sampling and their options. Nothing here imports torch or fairseq."""
