"""Small state that outlives the log: the next id, the clocks and metric metadata."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import MIN_TIME_MS, now_ms
from promlake.model.batch import MetricMetadata
from promlake.storage import spares
from promlake.storage.layout import Layout

from .metadata import read_metadata, write_metadata

_KIND, _VERSION = "store", 1
_MOST_METADATA_ENTRIES = 100_000

# Each start takes its first id from the clock, so that a restored backup does not issue the ids that the
# original issued since. That holds if the clock is right, and the original created at most 128,000 series a
# second on average. Ids then fill 47 bits. The 6 above them, up to 2^53, are the slot that a writer claimed
# in its bucket, and zero without one.
_ID_EPOCH_MS = 1_767_225_600_000  # 2026-01-01
_IDS_A_MILLISECOND = 128
_LAST_FIRST_ID = 2**47 - 2**40
_SLOT_IDS = 2**47
ID_SLOTS = 2**53 // _SLOT_IDS


class Clocks:
    """Two clocks that a jump of the system's cannot carry away. Both are kept across restarts."""

    def __init__(self, trusted_ms: int, newest_ts_ms: int) -> None:
        self._lock = threading.Lock()
        self.trusted_ms = trusted_ms
        self._trusted_at = time.monotonic()
        self.newest_ts_ms = newest_ts_ms
        self._newest_at = time.monotonic()

    def retention_now_ms(self) -> int:
        """The system's time, but gaining on real time by at most one second a second.

        So a system clock that is a year ahead for an hour expires data one hour early.
        """
        with self._lock:
            wall_ms, now = now_ms(), time.monotonic()
            # With nothing to lose, a clock that is being set is believed.
            if self.newest_ts_ms == MIN_TIME_MS:
                self.trusted_ms, self._trusted_at = wall_ms, now
            elif (elapsed_ms := int((now - self._trusted_at) * 1000)) > 0:
                self.trusted_ms = max(self.trusted_ms, min(wall_ms, self.trusted_ms + 2 * elapsed_ms))
                self._trusted_at = now
            return min(wall_ms, self.trusted_ms)

    def data_now_ms(self) -> int:
        """Where the senders are: the newest timestamp, plus the time since it came."""
        return min(now_ms(), self.newest_ts_ms + int((time.monotonic() - self._newest_at) * 1000))

    def saw(self, ts_ms: int) -> None:
        if ts_ms > self.newest_ts_ms:
            self.newest_ts_ms, self._newest_at = ts_ms, time.monotonic()


class State:
    def __init__(self, layout: Layout, slot: int = 0, published_id: int = 0) -> None:
        self._layout = layout
        stored: dict[str, int] = {}
        with suppress(FileNotFoundError, DamagedFileError):  # `DamageLog.mend_state` reports damage.
            stored = spares.read_either(layout.counters, _KIND, _VERSION)
        by_clock = min(max(now_ms() - _ID_EPOCH_MS, 1) * _IDS_A_MILLISECOND, _LAST_FIRST_ID)
        self.first_id = max(stored.get("next_id", 0), slot * _SLOT_IDS + by_clock, published_id)
        self.clocks = Clocks(stored.get("trusted_ms", now_ms()), stored.get("newest_ts_ms", MIN_TIME_MS))
        # Replaced whole, so readers need no lock.
        self.metadata: Mapping[str, MetricMetadata] = {}
        with suppress(FileNotFoundError, DamagedFileError):
            self.metadata = read_metadata(layout.metadata)
        self._saved_metadata: object = self.metadata

    def update_metadata(self, entries: Mapping[str, MetricMetadata]) -> None:
        merged = {name: entry for name, entry in self.metadata.items() if name not in entries} | dict(entries)
        if len(merged) > _MOST_METADATA_ENTRIES:
            merged = dict(list(merged.items())[-_MOST_METADATA_ENTRIES:])
        self.metadata = merged

    def save(self, next_id: int) -> None:
        if (metadata := self.metadata) is not self._saved_metadata:
            write_metadata(self._layout.metadata, metadata)
            self._saved_metadata = metadata
        self.clocks.retention_now_ms()
        body = {
            "next_id": next_id,
            "trusted_ms": self.clocks.trusted_ms,
            "newest_ts_ms": self.clocks.newest_ts_ms,
        }
        spares.write_both(self._layout.counters, durable.encode_document(_KIND, _VERSION, body))
