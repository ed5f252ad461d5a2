"""The files that one query reads from a data directory.

DuckDB reaches all of them through a scratch folder laid out as `date=…/hour=…`: `data` is a link to the
data directory, whose own path may look like a glob or a partition, and `held` has links to open files and
copies of the log's rows. Those names are never reused, so a query that outlives its snapshot fails rather
than reading something else.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...storage.damage import DamageLog
from ...storage.durable import list_names
from ...storage.errors import DataDirectoryError
from ...storage.external import open_view
from ...storage.layout import SERIES, Layout
from ...storage.tables import Table
from ...storage.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from .lake.remote_file import open_parquet
from .logged import MetricsById, logged_hours, positions_by_key, with_metrics, write_copy
from .partitions import date_folder, hour_folder, parquet_names, stored_days, stored_hours
from .sources import REMOTE, Ask, Partition, Source

if TYPE_CHECKING:
    from ...storage.tombstones import Tombstone

_ATTEMPTS = 4
_serials = itertools.count()


class DirectorySnapshot:
    """A `Snapshot`, and its only `Source`.

    Up to `files_to_hold` sealed files are kept open, the newest first, so that they outlive a rewrite.
    Where sealed files may have left for a bucket, `tier` lists them in place of the folders.
    """

    def __init__(self, directory: Path, scratch: str, files_to_hold: int, tier: Ask | None = None) -> None:
        self._scratch = scratch
        self._files_to_hold = files_to_hold
        self._tier = tier
        self._layout = Layout(directory)
        if tier is None and self._layout.attachment.exists():
            raise DataDirectoryError(f"{directory} has begun to keep its history in a bucket: connect again.")
        self._stamp = _stamp_of(self._layout)
        self._resources = ExitStack()
        self._view = self._resources.enter_context(open_view(directory))
        self.group: str | None = None
        self.tombstones: Sequence[Tombstone] = self._view.tombstones
        self._damage_log = DamageLog(self._layout, read_only=True)
        if spans_ms := [span for span in self._view.damaged_spans_ms if span[0] <= span[1]]:
            starts_ms, ends_ms = zip(*spans_ms, strict=True)  # No server has noted these yet.
            self._damage_log.record(self._layout.log, "has a damaged record", (min(starts_ms), max(ends_ms)))
        self._damage: list[str] = []
        self.held_paths: list[str] = []
        self._hours: dict[tuple[Table, int], Partition] = {}
        self._recent: dict[tuple[Table, int], list[str]] = {}
        self._logged: dict[Table, dict[int, str]] = {}
        self._logged_series: dict[int, str] = {}
        self._held_sealed: dict[str, str] = {}

    def close(self) -> None:
        self._resources.close()

    def renew(self) -> bool:
        """True if nothing was written or deleted since, which saves reading the log again."""
        if len(self._held_sealed) >= self._files_to_hold or _stamp_of(self._layout) != self._stamp:
            return False
        self._hours.clear()
        self._damage.clear()
        if self._tier:
            self._tier("forget")
        return True

    def sources(self) -> Sequence[Source]:
        return [self]

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._damage + (self._tier("warnings") if self._tier else [])))

    def metadata(self) -> list[tuple[str, ...]]:
        return [(metric, *fields) for metric, fields in sorted(self._view.metadata.items())]

    def hours(self, table: Table, wanted: range) -> dict[int, Partition]:
        self._note_damage(wanted.start * HOUR_MS, wanted.stop * HOUR_MS - 1)
        hours = self._unsealed_hours(table, wanted)
        listed = dict(self._tier("sealed", table, wanted.start, wanted.stop)) if self._tier else None
        hours.update(stored_hours(self.public_folder(table), wanted) if listed is None else listed)
        for hour in sorted(hours, reverse=True):
            if (table, hour) not in self._hours:
                sealed = self._sealed_files(
                    table, hour_folder(hour), None if listed is None else listed.get(hour, [])
                )
                self._hours[table, hour] = Partition(sealed, self._unsealed_files(table, hour))
        return {hour: found for hour in sorted(hours) if (found := self._hours[table, hour]).files}

    def series(self, days: Iterable[int]) -> list[Partition]:
        return [
            Partition(
                self._sealed_files(
                    SERIES, date_folder(day), self._tier("series", day) if self._tier else None
                ),
                self._logged_series_files(day),
            )
            for day in sorted(set(days), reverse=True)
        ]

    def series_days(self, wanted: range) -> set[int]:
        self._note_damage(wanted.start * DAY_MS, wanted.stop * DAY_MS - 1)
        days = self._tier("days") if self._tier else stored_days(self.public_folder(SERIES), wanted)
        return {day for day in (*self._view.logged_series_days(), *days) if day in wanted}

    def open_file(self, path: str) -> pq.ParquetFile:
        if self._tier and path.startswith(REMOTE):
            return open_parquet(self._tier, path)
        return pq.ParquetFile(path)

    def prepare_all(self) -> None:
        """Make every link and copy now, for a process that is about to lose the right to write."""
        for table in Table:
            for hour in self._unsealed_hours(table, range(MIN_TIME_MS, MAX_TIME_MS)):
                self._unsealed_files(table, hour)
        for day in self._view.logged_series_days():
            self._logged_series_files(day)

    def public_folder(self, name: str) -> str:
        return f"{self._scratch}/data/{name}"

    def _note_damage(self, start_ms: int, end_ms: int) -> None:
        if start_ms <= end_ms:
            self._damage += self._damage_log.warnings(start_ms, end_ms)

    def _sealed_files(self, table_name: str, folder: str, listed: list[str] | None) -> list[str]:
        path = f"{self.public_folder(table_name)}/{folder}"
        if listed is not None:
            return [self._local_or(remote, f"{path}/{os.path.basename(remote)}", folder) for remote in listed]
        while True:
            # A file that is gone was replaced just now, along with the rest of the listing.
            with suppress(_ReplacedError):
                return [self._hold(f"{path}/{name}", folder) for name in parquet_names(path)]

    def _local_or(self, remote: str, path: str, folder: str) -> str:
        with suppress(_ReplacedError):
            if path in self._held_sealed or os.path.exists(path):
                return self._hold(path, folder)
        return remote

    def _hold(self, path: str, folder: str) -> str:
        if path not in self._held_sealed and len(self._held_sealed) < self._files_to_hold:
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                if os.path.lexists(path):
                    raise
                raise _ReplacedError from None
            self._resources.callback(os.close, descriptor)
            self._held_sealed[path] = self._link(f"/dev/fd/{descriptor}", folder)
        return self._held_sealed.get(path, path)

    def _unsealed_hours(self, table: Table, wanted: range) -> set[int]:
        span = self._view.logged_span(table)
        is_needed = span and span[0] // HOUR_MS < wanted.stop and span[1] // HOUR_MS >= wanted.start
        if is_needed and table not in self._logged:
            self._logged[table] = self._copy_logged(table)
        hours = (*self._logged.get(table, ()), *(file.hour for file in self._view.unsealed_files(table)))
        return {hour for hour in hours if hour in wanted}

    def _copy_logged(self, table: Table) -> dict[int, str]:
        copies = {}
        hours = logged_hours(table, self._view.points[table])
        for day, of_day in itertools.groupby(hours, lambda found: found[0] // 24):
            metrics = self._metrics_by_id(day)
            for hour, rows in of_day:
                copies[hour] = self._copy(with_metrics(rows, metrics), hour_folder(hour))
        self._view.points[table] = []  # A snapshot may be kept for minutes.
        return copies

    def _metrics_by_id(self, day: int) -> MetricsById:
        attempts_left = _ATTEMPTS
        while True:
            try:
                return MetricsById(map(self.open_file, self.series([day])[0].files))
            except FileNotFoundError:  # The day's series files were merged just now.
                attempts_left -= 1
                if not attempts_left:
                    raise
                if self._tier:
                    self._tier("forget")

    def _unsealed_files(self, table: Table, hour: int) -> list[str]:
        """Call this after `_unsealed_hours` for that hour."""
        if (table, hour) not in self._recent:
            files = sorted((f.sequence, f.path) for f in self._view.unsealed_files(table) if f.hour == hour)
            self._recent[table, hour] = [self._link(path, hour_folder(hour)) for _, path in files]
        logged = self._logged.get(table, {}).get(hour)
        return self._recent[table, hour] + ([logged] if logged else [])

    def _logged_series_files(self, day: int) -> list[str]:
        if not self._logged_series and day in self._view.logged_series_days():
            rows = self._view.logged_series()
            self._logged_series = {
                other: self._copy(rows.drop_columns("date").take(positions), date_folder(other))
                for other, positions in positions_by_key(np.asarray(rows["date"].cast(pa.int32())))
            }
        return [self._logged_series[day]] if day in self._logged_series else []

    def _link(self, target: str, folder: str) -> str:
        path = self._new_path(folder)
        os.symlink(target, path)
        return path

    def _copy(self, rows: pa.Table, folder: str) -> str:
        path = self._new_path(folder)
        write_copy(rows, path)
        return path

    def _new_path(self, folder: str) -> str:
        parent = f"{self._scratch}/held/{folder}"
        if not os.path.isdir(parent):
            os.makedirs(parent, exist_ok=True)
        path = f"{parent}/{next(_serials)}.parquet"
        self._resources.callback(_remove, path)
        self.held_paths.append(path)
        return path


def link_data_directory(directory: Path, scratch: str) -> None:
    os.symlink(directory.resolve(), f"{scratch}/data")


def _stamp_of(layout: Layout) -> list[object]:
    """Changes with a delete, and with any write whose rows are not sealed yet.

    It looks in the order in which rows move: the log, which only grows, and then the recent files.
    """
    stamp: list[object] = []

    def add(path: str | Path) -> None:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            stamp.append((path, status.st_ino, status.st_size, status.st_mtime_ns))

    for path in (layout.tombstones, layout.metadata, layout.quarantine, layout.attachment):
        add(path)
    for name in list_names(layout.log):
        add(layout.log / name)
    for folder in map(layout.recent, sorted(layout.days_in("recent"))):
        stamp += list_names(folder)
        add(folder)
    return stamp


class _ReplacedError(Exception):
    pass


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
