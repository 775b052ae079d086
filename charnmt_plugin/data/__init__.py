"""Data-bins, their preparation and statistics, and augmentation."""
