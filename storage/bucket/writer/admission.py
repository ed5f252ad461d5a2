"""What a write needs of the bucket before it is stored. Live writes need nothing.

A write to an old day needs that day's series. One to an old hour is first announced in the writer's
document, so that query nodes know what they lack if the writer dies at once. Either wait is short, and apart
from live writes. Ingest's threads call this; the lock guards what it notes of their batches.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MAX_TIME_MS, MINUTE_MS, now_ms
from promlake.model.batch import WriteBatch
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.tables import Table
from promlake.storage.bucket.object_store.documents import IN_FLIGHT_MS
from promlake.storage.bucket.object_store.gaps import Absence
from promlake.storage.catalog.catalog import Catalog

from .claim import Claim
from .tier import WRITE_WAITS_SECONDS, Tier, days_of

# The horizon moves on while a write is on its way to the head.
_HORIZON_MARGIN_MS = MINUTE_MS
_EXPECTED_SECONDS = 30.0


class Admission:
    """Thread-safe. `announce` rewrites the writer's document."""

    def __init__(
        self, claim: Claim, tier: Tier, catalog: Catalog, newest_ts_ms: int, announce: Callable[[], None]
    ) -> None:
        self._claim = claim
        self._tier = tier
        self._catalog = catalog
        self._announce = announce
        self._announcer = ThreadPoolExecutor(1, "promlake-announce")
        self._lock = threading.Lock()
        # Old hours for which a write is on its way, and since when.
        self._expected: dict[int, float] = {}
        self.first_write_ms = 0 if catalog.days else MAX_TIME_MS
        # The time before this start. It shrinks as senders deliver what they kept.
        self.absence = Absence(newest_ts_ms + 1, now_ms(), now_ms())

    def close(self) -> None:
        self._announcer.shutdown(wait=False, cancel_futures=True)

    def must_wait_for(self, batch: WriteBatch) -> bool:
        """Never blocks. It raises if the write needs the bucket, and that is failing."""
        if not batch.points:
            return False
        is_fetching = [self._tier.start_restoring(day) for day in days_of([batch]) & self._catalog.days]
        hours = self._late_hours(batch)
        with self._lock:
            self._expected.update(dict.fromkeys(hours, time.monotonic()))
            self.first_write_ms = min(self.first_write_ms, now_ms())
            self._shorten_absence(batch)
        return any(is_fetching) or self._lacks_announcement(hours)

    def has_evicted_neighbours(self, batch: WriteBatch) -> bool:
        """Whether stored rows close to its late samples may be only in the bucket."""
        hours = set()
        for ts_ms in _times_before(batch, now_ms() - _HORIZON_MARGIN_MS):
            for shift_ms in (-LONGEST_SPACING_MS, LONGEST_SPACING_MS):
                hours.update(np.unique((ts_ms + shift_ms) // HOUR_MS).tolist())
        return any(
            self._tier.is_evicted(hour // 24)
            or any(map(self._catalog.is_evicted, self._catalog.manifest(hour // 24).parts_of(table, hour)))
            for hour in hours
            if hour // 24 in self._catalog.days
            for table in (Table.SAMPLES, Table.HISTOGRAMS)
        )

    def wait_for(self, batch: WriteBatch, arrived_at: float) -> None:
        """A write that cannot be announced is taken all the same: a bucket's outage must not stop senders."""
        deadline, hours = arrived_at + WRITE_WAITS_SECONDS, self._late_hours(batch)
        announcing = self._announcer.submit(lambda: self._lacks_announcement(hours) and self._announce())
        for day in days_of([batch]) & self._catalog.days:
            self._tier.restore_series(day, deadline - time.monotonic())
        wait([announcing], max(deadline - time.monotonic(), 0))

    def expected_hours(self, open_hours: set[int]) -> set[int]:
        """Those that writes are about to open."""
        oldest = time.monotonic() - _EXPECTED_SECONDS
        with self._lock:
            self._expected = {
                h: at for h, at in self._expected.items() if at > oldest and h not in open_hours
            }
            return set(self._expected)

    def _lacks_announcement(self, hours: set[int]) -> bool:
        document = self._claim.document
        is_known = hours.issubset(document.open_hours) and document.first_write_ms < MAX_TIME_MS
        return not is_known and self._claim.has_joined and not self._tier.objects.bucket.is_failing

    def _late_hours(self, batch: WriteBatch) -> set[int]:
        horizon_ms = max(self._claim.document.horizon_ms, now_ms() - IN_FLIGHT_MS)  # The next one.
        late = _times_before(batch, horizon_ms + _HORIZON_MARGIN_MS)
        return {hour for ts_ms in late for hour in np.unique(ts_ms // HOUR_MS).tolist()}

    def _shorten_absence(self, batch: WriteBatch) -> None:
        for ts_ms in _times_before(batch, self.absence.end_ms + 1):
            earliest_ms = ts_ms[ts_ms >= self.absence.start_ms].min(initial=self.absence.end_ms + 1)
            self.absence = self.absence._replace(end_ms=int(earliest_ms) - 1)


def _times_before(batch: WriteBatch, end_ms: int) -> Iterator[NDArray[np.int64]]:
    """For each table that has any. Exemplars are often old, and are not worth a wait."""
    for table, points in batch.points.items():
        if table is not Table.EXEMPLARS and len(points) and points.ts_ms.min() < end_ms:
            yield points.ts_ms[points.ts_ms < end_ms]
