"""Whether other work in the server keeps senders behind.

The write queue cannot tell: a sender's few shards each wait for their reply, so its backlog stays with it.
Nor can late samples alone, which may come from a slow clock or a long batch deadline.
"""

import time
from collections.abc import Iterable

from promlake.common.units import HOUR_MS, SECOND_MS, now_ms
from promlake.storage.wal.records import PointsRecord

# A sender that keeps up sends a full batch at once. Older samples than the second are an import's.
_LATE_MS = range(5 * SECOND_MS, 4 * HOUR_MS)
_PERIOD_SECONDS = 0.5
_MOST_WAITING_SHARE = 0.1
_LASTING_SECONDS = 3.0


class Crowding:
    """Times how long writes wait for the GIL, a core or a flush. The writer's lock guards changes."""

    def __init__(self) -> None:
        self._started = self._waiting_seconds = self._crowded_until = 0.0
        self._period_started = time.monotonic()
        self._late_less_timely_rows = 0

    @property
    def keeps_senders_behind(self) -> bool:
        return time.monotonic() < self._crowded_until

    def start(self) -> None:
        self._started = _idle_seconds()

    def finish(self, records: Iterable[PointsRecord], disk_seconds: float) -> None:
        self._waiting_seconds += _idle_seconds() - self._started - disk_seconds
        for record in records:
            is_late = now_ms() - record.max_ts_ms in _LATE_MS
            self._late_less_timely_rows += len(record.ids) if is_late else -len(record.ids)
        now = time.monotonic()
        if (seconds := now - self._period_started) >= _PERIOD_SECONDS:
            if self._late_less_timely_rows > 0 and self._waiting_seconds > _MOST_WAITING_SHARE * seconds:
                self._crowded_until = now + _LASTING_SECONDS
            self._period_started, self._waiting_seconds, self._late_less_timely_rows = now, 0.0, 0


def _idle_seconds() -> float:
    """A clock that runs while this thread does not."""
    return time.monotonic() - time.thread_time()
