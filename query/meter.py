"""What one read costs, and the hook through which it is stopped."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from promlake.common import work
from promlake.common.units import HOUR_MS
from promlake.model.rollups import FIVE_MINUTES_MS


@dataclass(slots=True)
class Cost:
    """`points` is the size of the reply; `memory_bytes` is the peak. `samples` includes the rollup rows."""

    series: int = 0
    samples: int = 0
    points: int = 0
    memory_bytes: int = 0
    hourly_rows: int = 0
    five_minute_rows: int = 0

    @property
    def rows_by_width(self) -> dict[int, int]:
        raw = self.samples - self.hourly_rows - self.five_minute_rows
        return {0: raw, FIVE_MINUTES_MS: self.five_minute_rows, HOUR_MS: self.hourly_rows}

    @property
    def rows_by_resolution(self) -> dict[str, int]:
        return dict(zip(("raw", "5m", "1h"), self.rows_by_width.values(), strict=True))


@dataclass(frozen=True, slots=True)
class RemoteCost:
    """Of tasks on other machines: their time in all, and the highest peak of memory in one."""

    tasks: int = 0
    seconds: float = 0.0
    memory_bytes: int = 0


class Meter:
    """Counts a read's real cost, from any thread. This one has no limits; the guard's subclass raises.

    Work calls `checkpoint` at least every 50 ms, and `reserve` before any allocation that grows with
    the request.
    """

    # The most that this read may scan, return, and hold at once. Work sizes its slices to fit.
    max_samples = max_reply_bytes = memory_limit_bytes = 2**62
    remote = RemoteCost()

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.series = self.samples = self.hourly_rows = self.five_minute_rows = 0
        self.memory_bytes = self.peak_memory_bytes = 0

    @property
    def cost(self) -> Cost:
        return Cost(
            self.series, self.samples, 0, self.peak_memory_bytes, self.hourly_rows, self.five_minute_rows
        )

    @property
    def max_threads(self) -> int:
        """The most threads that this read may keep busy, the calling one included."""
        return 2**16

    def checkpoint(self) -> None:
        """Raise if the work must stop. It may also pause the read's own thread, so hold no shared lock."""

    def add_series(self, count: int) -> None:
        with self._lock:
            self.series += count

    def add_samples(self, count: int) -> None:
        """Samples read from storage, and points computed for subqueries."""
        with self._lock:
            self.samples += count

    def add_rows(self, counts: Mapping[int, int]) -> None:
        """By the width of the rollups that they were read from, or 0 for samples. Each counts as a sample."""
        with self._lock:
            self.hourly_rows += counts.get(HOUR_MS, 0)
            self.five_minute_rows += counts.get(FIVE_MINUTES_MS, 0)
        self.add_samples(sum(counts.values()))

    def add_remote_task(self, seconds: float, peak_memory_bytes: int) -> None:
        """Its samples are added like any others."""
        with self._lock:
            before = self.remote
            self.remote = RemoteCost(
                before.tasks + 1, before.seconds + seconds, max(before.memory_bytes, peak_memory_bytes)
            )

    def reserve(self, size_bytes: int) -> None:
        with self._lock:
            self.memory_bytes += size_bytes
            self.peak_memory_bytes = max(self.peak_memory_bytes, self.memory_bytes)

    def release(self, size_bytes: int) -> None:
        """Whatever is not released is freed when the read ends."""
        with self._lock:
            self.memory_bytes -= size_bytes

    def holding(self, size_bytes: int) -> work.holding:
        return work.holding(size_bytes, self)
