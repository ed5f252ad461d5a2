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
_PERIOD_SECONDS = 2.0
_MOST_WAITING_SHARE = 0.1
# A writer with more time to spare holds up nobody, however long each write waits.
_LEAST_BUSY_SHARE = 0.3
_LASTING_SECONDS = 6.0


class Crowding:
    """Times how long writes wait for the GIL, a core or a flush. The writer's lock guards changes."""

    def __init__(self) -> None:
        self._started = self._started_cpu = self._crowded_until = 0.0
        self._start_period()

    @property
    def keeps_senders_behind(self) -> bool:
        return time.monotonic() < self._crowded_until

    def start(self) -> None:
        self._started, self._started_cpu = time.monotonic(), time.thread_time()

    def finish(self, records: Iterable[PointsRecord], disk_seconds: float) -> None:
        now, cpu_seconds = time.monotonic(), time.thread_time() - self._started_cpu
        self._busy_seconds += now - self._started
        self._waiting_seconds += now - self._started - cpu_seconds - disk_seconds
        for record in records:
            is_late = now_ms() - record.max_ts_ms in _LATE_MS
            self._late_less_timely_rows += len(record.ids) if is_late else -len(record.ids)
        if (seconds := now - self._period_started) >= _PERIOD_SECONDS:
            if (
                self._late_less_timely_rows > 0
                and self._busy_seconds > _LEAST_BUSY_SHARE * seconds
                and self._waiting_seconds > _MOST_WAITING_SHARE * seconds
            ):
                self._crowded_until = now + _LASTING_SECONDS
            self._start_period()

    def _start_period(self) -> None:
        self._period_started = time.monotonic()
        self._busy_seconds = self._waiting_seconds = 0.0
        self._late_less_timely_rows = 0
