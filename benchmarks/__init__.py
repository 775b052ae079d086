"""Benchmarks of charnmt against upstream fairseq and CTranslate2, measured in one run."""
