"""Counts the changes to stored rows, and knows how far back in time the latest ones reached."""

import threading
from bisect import bisect_left, bisect_right

from promlake.common.units import MAX_TIME_MS

# Live writes then leave one mark a second, so the record is exact to a second for over half an hour.
_GRAIN_MS = 1000
_MOST_MARKS = 4096


class Changes:
    """Thread-safe. Note a change after readers can see it, and before it is acknowledged."""

    def __init__(self) -> None:
        self.count = 0
        self.deletes = 0  # The writer's lock guards it.
        self._lock = threading.Lock()
        # Both rise. No change after `_counts[i - 1]` touched a time before `_earliest_ms[i]`.
        self._counts: list[int] = []
        self._earliest_ms: list[int] = []

    def note(self, earliest_ms: int = MAX_TIME_MS) -> None:
        """Samples at this time or later were added or removed."""
        earliest_ms -= earliest_ms % _GRAIN_MS
        with self._lock:
            self.count += 1
            overtaken = bisect_left(self._earliest_ms, earliest_ms)
            self._counts[overtaken:], self._earliest_ms[overtaken:] = [self.count], [earliest_ms]
            if len(self._counts) == _MOST_MARKS:
                # Each pair becomes its later count with its earlier time, which errs on the safe side.
                self._counts, self._earliest_ms = self._counts[1::2], self._earliest_ms[::2]

    def earliest_ms_since(self, count: int) -> int:
        """No sample before this time has changed since `self.count` had that value."""
        with self._lock:
            mark = bisect_right(self._counts, count)
            return self._earliest_ms[mark] if mark < len(self._counts) else MAX_TIME_MS
