"""Ranges of time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.ha_rule import LONGEST_SPACING_MS

# An import copies one window after another. This is Prometheus's smallest block, so that a read opens one.
WINDOW_MS = 2 * HOUR_MS


class TimeSpan(NamedTuple):
    """Both ends are included."""

    start_ms: int
    end_ms: int

    def with_neighbours(self) -> "TimeSpan":
        """The HA rule judges a sample by its neighbours."""
        return TimeSpan(self.start_ms - LONGEST_SPACING_MS, self.end_ms + LONGEST_SPACING_MS)

    def first_window(self) -> "TimeSpan":
        return TimeSpan(self.start_ms, min((self.start_ms // WINDOW_MS + 1) * WINDOW_MS - 1, self.end_ms))

    def within(self, other: "TimeSpan") -> "TimeSpan":
        return TimeSpan(max(self.start_ms, other.start_ms), min(self.end_ms, other.end_ms))

    def overlaps(self, other: "TimeSpan") -> bool:
        return max(self.start_ms, other.start_ms) <= min(self.end_ms, other.end_ms)

    def holds(self, ts_ms: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (ts_ms >= self.start_ms) & (ts_ms <= self.end_ms)


EVER = TimeSpan(MIN_TIME_MS, MAX_TIME_MS)
