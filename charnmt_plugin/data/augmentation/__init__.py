"""Data augmentation of training batches, resampled each epoch."""
