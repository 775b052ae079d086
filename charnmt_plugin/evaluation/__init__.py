"""Metrics, noise, morphology and contrastive pairs. This package does not import torch."""
