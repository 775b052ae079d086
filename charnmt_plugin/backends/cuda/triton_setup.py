"""Process-wide settings of Triton's compiler."""

import atexit
import logging
import shutil
import tempfile
from functools import cache
from pathlib import Path

from triton import knobs

logger = logging.getLogger(__name__)


@cache
def configure_triton() -> None:
    """Give Triton a writable cache directory, and log its first compilation. Call this before any kernel launch."""
    cache_directory = Path(knobs.cache.dir)
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError as error:
        knobs.cache.dir = tempfile.mkdtemp(prefix="charnmt-triton-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
        logger.warning(
            f"Cannot cache the GPU kernels in {cache_directory}: {error.strerror}. Every run will compile them. "
            "Set TRITON_CACHE_DIR to a writable directory."
        )
    else:
        if knobs.compilation.listener is None:
            knobs.compilation.listener = _log_first_compilation


def _log_first_compilation(*, cache_hit: bool, **_: object) -> None:
    if not cache_hit:
        knobs.compilation.listener = None
        logger.warning("Compiling the GPU kernels. This takes some seconds, and later runs load them from a cache.")
