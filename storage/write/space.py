"""Keeps writes from taking the room that flushes, merges and seals need, and warns of a filling disk."""

import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import Sequence

from promlake.common import durable
from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, KIB, MIB, format_bytes
from promlake.model.batch import WriteBatch
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.forecast import WARNING_DAYS, days_until_full
from promlake.storage.catalog.policy import Policy
from promlake.storage.metrics import StorageMetrics

from .writer import Writer

logger = logging.getLogger(__name__)

_LOG_BYTES_A_ROW = 24
_FILE_BYTES = 16 * KIB  # The blocks that even the smallest file takes, with its folder and manifest.
_MOST_MARGIN_BYTES = 256 * MIB
_RETRY_AFTER_SECONDS = 2.0
_FULL_FOR_SECONDS = 60.0
_WARN_EVERY_SECONDS = 3600.0
_REMEDY = "Grow it, or set a lower retention or retention_size."


def reserve_bytes(catalog: Catalog) -> int:
    """Room to rewrite the largest hour and a day's series, which are on disk twice for a while."""
    unsealed = {part.location.hour for part in catalog.recent_parts()}
    sizes: Counter[int] = Counter()
    days = sorted({*sorted(catalog.days)[-1:], *(hour // 24 for hour in unsealed)})
    for day in days:
        for part in catalog.manifest(day).all_parts():
            sizes[part.location.hour] += part.size_bytes
    layout = catalog.layout
    # Only deletes, overrides and late rows rewrite a sealed hour, so it may not claim most of a small disk.
    most_bytes = shutil.disk_usage(layout.root).total // 4
    hours = [size if hour in unsealed else min(size, most_bytes) for hour, size in sizes.items()]
    series = [
        durable.folder_bytes(layout.series(d)) + durable.folder_bytes(layout.index(d)) for d in days[-2:]
    ]
    margin_bytes = 4 * _FILE_BYTES + min(sizes.total() // 16, _MOST_MARGIN_BYTES)
    return max(hours, default=0) + max(series, default=0) + margin_bytes


class Space:
    """`most_bytes` is the size at which a setting stops the directory's growth."""

    def __init__(
        self, catalog: Catalog, writer: Writer, policy: Policy, metrics: StorageMetrics, most_bytes: float
    ) -> None:
        self._catalog = catalog
        self._writer = writer
        self._policy = policy
        self._most_bytes = most_bytes
        self._reserve_bytes = 0
        self._unchecked_rows = 0  # So many may be written before the disk is asked again.
        self._full_at = -math.inf
        self._warned_at = -math.inf
        self._full_in_days = math.inf
        metrics.watch(
            "storage_room_bytes",
            "Disk that the data can still grow into before writes are refused.",
            lambda: max(self._room_bytes(), 0),
        )
        metrics.watch(
            "storage_full_in_seconds",
            "When the disk is forecast to be full, given retention; +Inf if not within 30 days.",
            lambda: 0.0 if self._is_full else self._full_in_days * DAY_MS / 1000,
        )

    @property
    def wants_flush(self) -> bool:
        """A flush shrinks the log severalfold, so it comes early where the log would crowd out writes."""
        return self._room_bytes() < 4 * self._log_bytes()

    def require_room(self, batches: Sequence[WriteBatch]) -> None:
        """For the log with these rows in it, and again as much for its flush."""
        rows = sum(len(points) for batch in batches for points in batch.points.values())
        self._unchecked_rows -= rows
        if self._unchecked_rows > 0:
            return
        hours = sum(len(head.hours) for view in self._writer.views() for head in view.heads.values())
        log_bytes = self._log_bytes()
        left_bytes = self._room_bytes() - 2 * (log_bytes + rows * _LOG_BYTES_A_ROW) - hours * _FILE_BYTES
        if left_bytes >= 0:
            self._unchecked_rows = left_bytes // _FILE_BYTES  # Even if each row needs a file of its own.
            return
        if log_bytes:
            self._writer.cut()
        else:
            self._note_full()
        raise RetryLaterError(
            "The write was not stored: No space left on the disk, beyond what flushes and compaction need. "
            "Grow it or lower the retention; writing then resumes by itself.",
            _RETRY_AFTER_SECONDS,
        )

    def measure(self) -> None:
        self._reserve_bytes = reserve_bytes(self._catalog)
        self._unchecked_rows = 0

    def forecast(self) -> None:
        room_bytes = self._room_bytes()
        days = days_until_full(self._catalog, self._policy.retention, room_bytes, self._most_bytes)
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

    def _log_bytes(self) -> int:
        return sum(generation.log_bytes for generation in self._writer.generations)

    def _room_bytes(self) -> int:
        """As if the log were empty."""
        return shutil.disk_usage(self._catalog.layout.root).free + self._log_bytes() - self._reserve_bytes
