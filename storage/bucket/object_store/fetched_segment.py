"""An index segment in a bucket, of which only the pieces that queries use are fetched."""

import numpy as np
from numpy.typing import NDArray

from promlake.model.labels import METRIC_NAME
from promlake.storage.index.partial_segment import FEW_ROWS, PartialSegment
from promlake.storage.index.series_files import decode_hours
from promlake.storage.index.sparse_file import Ranges

from . import keys
from .documents import PublishedIndex
from .object_cache import ObjectCache
from .sparse_object import SparseObject

# Up to this size, fetching everything costs less than the round trips that would save some of it.
WHOLE_BYTES = 128 * 1024


class FetchedSegment(PartialSegment):
    """Round trips are slow, so it fetches ahead what is mostly asked for next."""

    def __init__(
        self, objects: ObjectCache, writer_id: str, day: int, name: str, index: PublishedIndex
    ) -> None:
        key = keys.index_key(writer_id, day, name)
        file = SparseObject(objects, writer_id, key, index)
        super().__init__(name, day, file, decode_hours(index.hours, key), WHOLE_BYTES)
        self.values(METRIC_NAME)

    @property
    def size_bytes(self) -> int:
        """With all that it may yet fetch."""
        return super().size_bytes + len(self._file.memory) - self._file.loaded_bytes

    def names_used(self, rows: NDArray[np.int64]) -> list[str]:
        names = super().names_used(rows)
        lacking = [name for name in names if len(rows) <= FEW_ROWS and self._lacks_dictionary(name)]
        if lacking:
            self._need_pairs(
                np.concatenate([self._first_pair(name) + self.codes(name, rows) for name in lacking])
            )
        return names

    def _lacks_large_dictionary(self, name: str) -> bool:
        return self._lacks_dictionary(name)

    def _need_runs(self, firsts: NDArray[np.int64], ends: NDArray[np.int64], *more: Ranges) -> None:
        keys = (self._file.ranges_of(array, firsts, ends) for array in (self.ids, self.fingerprints))
        super()._need_runs(firsts, ends, *more, *keys)
