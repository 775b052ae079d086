"""A progress bar on standard error, shown only if the work takes longer than 3 seconds."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def create_progress_bar(title: str, total: int | None, unit: str, items: Iterable[object] | None = None) -> "tqdm":
    from tqdm import tqdm

    return tqdm(items, title, total, unit=f" {unit}", delay=3, leave=False, mininterval=1)


def track_progress[Item](items: Iterable[Item], title: str, total: int | None) -> Iterable[Item]:
    return create_progress_bar(title, total, "lines", items)
