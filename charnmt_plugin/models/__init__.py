"""The models, in plain torch. This package does not import fairseq."""
