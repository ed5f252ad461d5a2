"""Keeps writes from taking the room that flushes, merges and seals need, and warns of a filling disk."""

import logging
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promlake.common import durable
from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, KIB, MIB, format_bytes
from promlake.model.batch import WriteBatch
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.catalog.forecast import WARNING_DAYS, days_until_full
from promlake.storage.catalog.policy import Policy
from promlake.storage.metrics import StorageMetrics

from .writer import Writer

logger = logging.getLogger(__name__)

_LOG_BYTES_A_ROW = 24
_FILE_BYTES = 16 * KIB  # The blocks that even the smallest file takes, with its folder and manifest.
_DAY_BYTES = 2 * _FILE_BYTES  # The same for a day's new segment, which is three files.
_SERIES_KEY_BYTES = 24  # Its id and fingerprint.
_MOST_MARGIN_BYTES = 256 * MIB
_RETRY_AFTER_SECONDS = 2.0
_FULL_FOR_SECONDS = 60.0
_WARN_EVERY_SECONDS = 3600.0
_REMEDY = "Grow it, or set a lower retention or retention_size."


def reserve_bytes(catalog: CatalogReader) -> int:
    """Room to rewrite the largest hour and a day's series, which are on disk twice for a while."""
    unsealed = {part.location.hour for part in catalog.recent_parts()}
    days = sorted({*sorted(catalog.days)[-1:], *(hour // 24 for hour in unsealed)})
    sizes, layout = catalog.hour_bytes(days), catalog.layout
    # Only deletes, overrides and late rows rewrite a sealed hour, so it may not claim most of a small disk.
    most_bytes = shutil.disk_usage(layout.root).total // 4
    hours = [size if hour in unsealed else min(size, most_bytes) for hour, size in sizes.items()]
    series = [durable.folder_bytes(layout.series(d)) + durable.folder_bytes(layout.index(d)) for d in days]
    margin_bytes = 4 * _FILE_BYTES + min(sizes.total() // 16, _MOST_MARGIN_BYTES)
    return max(hours, default=0) + max(series, default=0) + margin_bytes


def _backfill_bytes(batch: WriteBatch) -> int:
    """What a write over many days may need beyond its rows, since its series may be new to each of them."""
    times_ms = [points.ts_ms for points in batch.points.values() if len(points)]
    if not times_ms or int(max(map(np.max, times_ms))) - int(min(map(np.min, times_ms))) < DAY_MS:
        return 0
    days = len(np.unique(np.concatenate(times_ms) // DAY_MS))
    series = np.unique(np.concatenate([points.series for points in batch.points.values()])).astype(np.int64)
    bytes_a_series = _SERIES_KEY_BYTES + batch.labels_of(series).size_bytes // len(series)
    # Each is twice in the log, and then in a public file and an index.
    series_bytes = 4 * bytes_a_series * min(len(series) * days, sum(map(len, times_ms)))
    return series_bytes + days * (_DAY_BYTES + _FILE_BYTES)


@dataclass(eq=False)
class Space:
    catalog: Catalog
    writer: Writer
    policy: Policy
    metrics: StorageMetrics
    most_bytes: float  # The size at which a setting stops the directory's growth.

    def __post_init__(self) -> None:
        self._reserve_bytes = 0
        self._unchecked_rows = 0  # So many may be written before the disk is asked again.
        self._full_at = -math.inf
        self._warned_at = -math.inf
        self._full_in_days = math.inf
        self.metrics.watch(
            "storage_room_bytes",
            "Disk that the data can still grow into before writes are refused.",
            lambda: max(self._lasting_room_bytes(), 0),
        )
        self.metrics.watch(
            "storage_full_in_seconds",
            "When the disk is forecast to be full, given retention; +Inf if not within 30 days.",
            lambda: 0.0 if self._is_full else self._full_in_days * DAY_MS / 1000,
        )

    @property
    def wants_flush(self) -> bool:
        """A flush shrinks the log severalfold, so it comes early where the log would crowd out writes."""
        return self._room_bytes() < 4 * self.writer.log_bytes

    def require_room(self, batches: Sequence[WriteBatch]) -> None:
        """For the log with these rows in it, and again as much for its flush."""
        rows = sum(len(points) for batch in batches for points in batch.points.values())
        self._unchecked_rows -= rows
        if self._unchecked_rows > 0:
            return
        log_bytes = self.writer.log_bytes
        needed_bytes = self._flush_bytes() + 2 * rows * _LOG_BYTES_A_ROW + sum(map(_backfill_bytes, batches))
        if (left_bytes := self._room_bytes() - log_bytes - needed_bytes) >= 0:
            # Even if each row needs files of its own.
            self._unchecked_rows = left_bytes // (_FILE_BYTES + _DAY_BYTES)
            return
        if log_bytes:
            self.writer.cut()
        else:
            self._note_full()
        raise RetryLaterError(
            "The write was not stored: No space left on the disk, beyond what flushes and compaction need. "
            "Grow it or lower the retention; writing then resumes by itself.",
            _RETRY_AFTER_SECONDS,
        )

    def is_short(self) -> bool:
        """Whether files that were just replaced, or others', have taken the room that was held back."""
        return self._room_bytes() - self.writer.log_bytes < self._flush_bytes()

    def spare_bytes(self) -> int:
        """The room beyond what brings a flush forward."""
        return self._room_bytes() - 4 * self.writer.log_bytes

    def measure(self) -> None:
        self._reserve_bytes = reserve_bytes(self.catalog)
        self._unchecked_rows = 0

    def forecast(self) -> None:
        room_bytes = self._lasting_room_bytes()
        days = days_until_full(self.catalog, self.policy.retention, room_bytes, self.most_bytes)
        self._full_in_days = days
        if days <= WARNING_DAYS and time.monotonic() - self._warned_at >= _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "At this rate the disk will be full in %.1f days, and writes refused. %s are left. %s",
                days,
                format_bytes(max(room_bytes, 0)),
                _REMEDY,
            )

    @property
    def _is_full(self) -> bool:
        return time.monotonic() - self._full_at < _FULL_FOR_SECONDS

    def _note_full(self) -> None:
        if not self._is_full:
            logger.error(
                "The disk is full, so writes are refused. Its last %s are for flushes and compaction. %s",
                format_bytes(self._reserve_bytes),
                _REMEDY,
            )
        self._full_at = time.monotonic()

    def _flush_bytes(self) -> int:
        """At most what flushing the log would write. Each day gets series files, and each hour rows."""
        hours = sum(len(head.hours) for _, head in self.writer.heads())
        days = sum(len(generation.new_series) for generation in self.writer.generations)
        return self.writer.log_bytes + hours * _FILE_BYTES + days * _DAY_BYTES

    def _lasting_room_bytes(self) -> int:
        """Hot copies give way to the data."""
        return self._room_bytes() + self.catalog.hot_copies.size_bytes

    def _room_bytes(self) -> int:
        """As if the log were empty."""
        return shutil.disk_usage(self.catalog.layout.root).free + self.writer.log_bytes - self._reserve_bytes
