"""Experiments defined by one TOML file: validation, pipeline stages and the report."""
