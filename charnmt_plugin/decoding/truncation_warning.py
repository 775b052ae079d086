"""The warning about translations that reach the maximum output length.

`charnmt export` copies this module, so it imports only other copied modules.
"""

import logging
from collections.abc import Iterable
from itertools import compress, groupby

logger = logging.getLogger(__name__)


def warn_about_truncation(numbers: Iterable[int], is_truncated: Iterable[bool], label: str = "line") -> None:
    """Log the `numbers` whose flag in `is_truncated` is set, as ranges. `label` is "line" or "sample ID"."""
    if not (truncated := sorted(compress(numbers, is_truncated))):
        return
    runs = ([number for _, number in run] for _, run in groupby(enumerate(truncated), lambda item: item[1] - item[0]))
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    labels = f"{label}s" if len(truncated) > 1 else label
    logger.warning(f"The output reached the maximum length and was truncated for {labels} {ranges}.")
