"""Optimizers and training speedups that do not depend on fairseq."""
