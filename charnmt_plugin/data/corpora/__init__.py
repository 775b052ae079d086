"""Readers of parallel corpora: aligned text files, CSV, TSV, JSON Lines and TMX."""
