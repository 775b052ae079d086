"""Character-level machine translation for fairseq."""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

from charnmt_plugin.errors import InputError

if TYPE_CHECKING:
    from charnmt_plugin.decoding.translations import Translation
    from charnmt_plugin.models.precision import Precision
    from charnmt_plugin.translator import Translator

__all__ = ["InputError", "Translation", "Translator", "__version__", "load"]
__version__ = "0.1.0"

# Imported on first use, because most commands need neither NumPy nor Numba.
_LAZY_EXPORTS = {"Translation": "decoding.translations", "Translator": "translator"}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)


def load(
    model: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    device: str | None = None,
    precision: "Precision" = "auto",
) -> "Translator":
    """Load a model or an ensemble for translation.

    Args:
        model: The path of a checkpoint or model directory, or several for an ensemble with one vocabulary.
        device: A torch device, such as `"cpu"` or `"cuda:1"`. The default is the GPU, if the machine has one.
        precision: `"int8"`, `"fp16"`, `"bf16"` or `"fp32"`. `"auto"` selects by the hardware.
    """
    from charnmt_plugin.translator import Translator

    return Translator(model, device=device, precision=precision)
