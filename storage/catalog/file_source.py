"""Where a catalog finds the files that are not on its disk."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from promlake.storage.parquet.parts import Part, PartFile

_Result = TypeVar("_Result")


class FileSource:
    """By itself it suits a directory without a bucket: what the disk lacks is nowhere. `Tier` extends it.

    Any thread may call it. `fetchers` read ahead where reads are slow.
    """

    has_bucket = False
    fetchers: Executor | None = None

    def holds(self, part: Part) -> bool:
        """Whether it has the part, which then need not be on the disk."""
        return False

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result:
        raise FileNotFoundError(part.name)

    def segment(self, day: int, name: str) -> Any:
        """The index's `Segment` of that name, read in place; or None."""

    def is_evicted(self, day: int) -> bool:
        """Whether any of the day's series files would have to be fetched."""
        return False

    def restore_series(self, day: int, wait_seconds: float | None = None) -> None:
        """Bring the day's series files back to the disk."""

    def note_change(self, day: int) -> None:
        """The disk's files of that day may now differ from its own."""
