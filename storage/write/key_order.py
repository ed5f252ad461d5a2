"""Lists marked series of many index segments in key order, without holding all their keys at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.model.keys import Key, Keys, unite
from promlake.storage.index.segment import Segment


class Marked(NamedTuple):
    """At least one of a segment's rows."""

    segment: Segment
    is_marked: NDArray[np.bool_]

    @property
    def series(self) -> int:
        return int(np.count_nonzero(self.is_marked))

    def keys(self) -> Keys:
        return self.segment.keys(np.flatnonzero(self.is_marked))


def united_in_parts(sources: Sequence[Marked], step: int) -> Iterator[Keys]:
    """Every key once, in parts that take about `step` at most from each source."""
    cursors = [_Cursor(source, step) for source in sources]
    while cursors := [cursor for cursor in cursors if cursor.fill()]:
        frontier = min(cursor.last_key for cursor in cursors)
        yield unite([keys for cursor in cursors if len(keys := cursor.take_through(frontier))])[0]


class _Cursor:
    """Holds the keys of a stretch of rows, and moves on once half of them are taken."""

    def __init__(self, source: Marked, step: int) -> None:
        self._segment, self._is_marked = source
        self._stretch = step * len(self._is_marked) // source.series
        self._rows = np.empty(0, np.int64)
        self._taken = self._end_row = 0

    def fill(self) -> bool:
        while 2 * self._taken >= len(self._rows) and self._end_row < len(self._is_marked):
            first = int(self._rows[self._taken]) if self._taken < len(self._rows) else self._end_row
            self._taken, self._end_row = 0, first + self._stretch
            self._rows = first + np.flatnonzero(self._is_marked[first : self._end_row])
            if len(self._rows):
                self._keys = self._segment.keys(self._rows)
                self.last_key = self._keys[-1]
        return self._taken < len(self._rows)

    def take_through(self, key: Key) -> Keys:
        first, self._taken = self._taken, self._keys.count_through(key)
        return self._keys.take(slice(first, self._taken))
