"""Reading, validating, saving and averaging checkpoints, and initializing a child model from a parent."""
