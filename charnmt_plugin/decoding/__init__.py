"""Batching, ensembles, long inputs, document rules and forced scoring, on top of the backends."""
