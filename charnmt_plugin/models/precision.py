"""The values of --precision. This module does not import torch."""

from typing import Literal, get_args

Precision = Literal["auto", "int8", "fp16", "bf16", "fp32"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
TRAINING_PRECISIONS: tuple[Precision, ...] = "auto", "bf16", "fp32"
