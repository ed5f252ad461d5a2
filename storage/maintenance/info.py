"""What a data directory holds, from its manifests and file sizes."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from promlake.common import durable
from promlake.common.units import date_of, now_ms
from promlake.model.tables import Table
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.catalog.damage import DamageLog
from promlake.storage.catalog.file_source import FileSource
from promlake.storage.catalog.forecast import daily_bytes, days_until_full
from promlake.storage.catalog.remembered_retention import FOR_EVER, RetentionRules, read_retention
from promlake.storage.catalog.rollup_listing import hours_in
from promlake.storage.layout import WIDTH_NAMES, Layout
from promlake.storage.wal.log import opened_log, read_log
from promlake.storage.wal.records import PointsRecord
from promlake.storage.write.space import reserve_bytes

from .metric_sizes import MetricSize, metric_sizes


@dataclass(frozen=True)
class PartitionInfo:
    table: str
    hour: int
    rows: int
    sealed_files: int
    recent_files: int
    size_bytes: int


@dataclass(frozen=True)
class RollupInfo:
    width: str
    rows: int
    files: int
    size_bytes: int


@dataclass(frozen=True)
class DayInfo:
    """`size_bytes` includes the day's series, index and rollups, and files that are only in a bucket.

    In `expired_hours`, rollups are all that is left of some series.
    """

    date: str
    series: int
    size_bytes: int
    partitions: list[PartitionInfo]
    rollups: list[RollupInfo]
    expired_hours: list[int]

    @property
    def samples(self) -> int:
        return sum(partition.rows for partition in self.partitions if partition.table != Table.EXEMPLARS)


@dataclass(frozen=True)
class DirectoryInfo:
    """`full_in_days` leaves retention_size aside. It is None past the horizon, and with a bucket.

    `daily_bytes` is the last day's rate, and `days_that_fit` the longest retention that it allows.
    """

    format: int
    days: list[DayInfo]
    log_rows: int
    log_bytes: int
    damaged_files: int
    retention: str | None
    room_bytes: int
    full_in_days: float | None
    daily_bytes: int | None
    days_that_fit: float | None
    metrics: list[MetricSize]


def describe(directory: Path, *, with_metrics: bool = False) -> DirectoryInfo:
    """This changes nothing, and may run beside a server. Rows that are not yet sealed may include repeats."""
    layout = Layout(Path(directory).absolute())
    layout.require_readable()
    damage = DamageLog(layout)
    with opened_log(layout.log) as files:
        log_rows = sum(
            len(item.ids) for file in files for item in read_log(file) if isinstance(item, PointsRecord)
        )
    catalog = CatalogReader(layout, damage, FileSource())
    days = [_describe_day(catalog, day) for day in sorted(catalog.days)]
    log_bytes, retention = durable.folder_bytes(layout.log), read_retention(layout.retention)
    passing_bytes = log_bytes + durable.folder_bytes(layout.hot)  # Both give way to the data.
    room_bytes = max(shutil.disk_usage(layout.root).free + passing_bytes - reserve_bytes(catalog), 0)
    most_bytes = 0 if layout.attachment.exists() else math.inf
    full_in_days = days_until_full(catalog, retention or RetentionRules(FOR_EVER), room_bytes, most_bytes)
    daily = round(daily_bytes(catalog, now_ms()))
    capacity_bytes = room_bytes + sum(day.size_bytes for day in days)
    return DirectoryInfo(
        layout.stored_format(),
        days,
        log_rows,
        log_bytes,
        len(damage.findings),
        str(retention) if retention else None,
        room_bytes,
        full_in_days if full_in_days < math.inf else None,
        daily or None,
        capacity_bytes / daily if daily and most_bytes else None,
        metric_sizes(catalog) if with_metrics else [],
    )


def _describe_day(catalog: CatalogReader, day: int) -> DayInfo:
    manifest = catalog.manifest(day)
    partitions = [
        PartitionInfo(
            str(table),
            hour % 24,
            sum(part.rows for part in parts),
            sum(part.location.is_sealed for part in parts),
            sum(not part.location.is_sealed for part in parts),
            sum(part.size_bytes for part in parts),
        )
        for (table, hour), parts in manifest.parts.items()
    ]
    rollups = [
        RollupInfo(name, sum(f.rows for f in files), len(files), sum(f.size_bytes for f in files))
        for width_ms, name in WIDTH_NAMES.items()
        if (files := [file for file in manifest.rollups.files() if file.width_ms == width_ms])
    ]
    uploaded = (part for part in manifest.all_files() if not catalog.path_of(part).exists())
    size_bytes = catalog.day_bytes(day) + sum(part.size_bytes for part in uploaded)
    series, expired_hours = sum(f.series for f in manifest.series), hours_in(manifest.rollups.expired_hours)
    return DayInfo(date_of(day), series, size_bytes, partitions, rollups, expired_hours)
