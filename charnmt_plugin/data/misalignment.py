"""Detection of misaligned pairs from their lengths, which are nearly proportional in a translation."""

import numpy as np

_LENGTH_SMOOTHING = 10  # In characters of the longer language. Short sentences have widely varying ratios.
_MAX_LENGTH_RATIO = 2.5
_BLOCK_SIZE = 100
_MAX_SHIFT = 3
_MAX_SHIFTED_ERROR_RATIO = 0.6
_ERROR_RANGE = 0.02, 0.5  # Clipping keeps one outlier from deciding a block.


def find_misaligned_pairs(source_lengths: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
    """Return the mask of pairs with an extreme length ratio, or in a block whose sides are shifted by a few lines."""
    is_complete = (source_lengths > 0) & (target_lengths > 0)
    if not is_complete.any():
        return is_complete
    median_ratio = float(np.median(np.divide(target_lengths[is_complete], source_lengths[is_complete], dtype="f4")))
    source = np.log(source_lengths.astype("f4") * max(median_ratio, 1) + _LENGTH_SMOOTHING)
    target = np.log(target_lengths.astype("f4") * max(1 / median_ratio, 1) + _LENGTH_SMOOTHING)
    return is_complete & ((abs(source - target) > np.log(_MAX_LENGTH_RATIO)) | _find_shifted_blocks(source, target))


def _find_shifted_blocks(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the mask of the blocks whose log lengths match much better at another offset, as after a lost line."""
    block_count = len(source) // _BLOCK_SIZE
    if not block_count:
        return np.zeros(len(source), bool)
    starts = np.arange(block_count) * _BLOCK_SIZE  # The last block includes the remainder.

    def compute_block_errors(shift: int) -> np.ndarray:
        return np.add.reduceat(abs(source - np.roll(target, shift)).clip(*_ERROR_RANGE), starts)

    shifts = [shift for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1) if shift]
    min_errors = np.min([compute_block_errors(shift) for shift in shifts], axis=0)
    is_shifted = min_errors < _MAX_SHIFTED_ERROR_RATIO * compute_block_errors(0)
    return is_shifted.repeat(np.diff(starts, append=len(source)))
