"""The files that one query reads from a data directory.

It owns the open files and the copies of the log's rows, until `close`. DuckDB checks no checksums, so it
opens no file itself: it reads through `ask`, which does. Only `ask` may be called by several threads at once.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from promlake.common.durable import list_names
from promlake.common.errors import DataDirectoryError, IncompleteAnswerError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, date_of
from promlake.model.tables import Table
from promlake.storage.catalog.damage import DamageLog, Finding
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.layout import SERIES, Layout
from promlake.storage.parquet.checked_file import Expected
from promlake.storage.read.external import open_view

from .disk_listing import DiskListing
from .logged import MetricsById, logged_hours, positions_by_key, with_metrics, write_copy
from .remote_file import open_parquet
from .snapshot import Ask, Partition, WriterFiles, date_folder, hour_folder
from .stored_files import FolderFiles, StoredFiles, file_stamp

_ATTEMPTS = 4
# Damage to more hours of a range than this fails every query of that range, whatever its filters.
_MOST_STAND_INS = 1000
_serials = itertools.count()


class DirectorySnapshot:
    """A `Snapshot`, and its only `WriterFiles`. The log's rows are copied to files in `scratch`.

    Up to `files_to_hold` sealed files are kept open, the newest first, so that they outlive a rewrite.
    Where sealed files may have left for a bucket, `tier` asks a `TierListing` about those.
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
        self._disk = self._resources.enter_context(closing(DiskListing()))
        self._stored = StoredFiles(self._layout, self._uploaded)
        self.group: str | None = None
        self.tombstones: Sequence[Tombstone] = self._view.tombstones
        self._damage_log = DamageLog(self._layout)
        if spans_ms := [span for span in self._view.damaged_spans_ms if span[0] <= span[1]]:
            starts_ms, ends_ms = zip(*spans_ms, strict=True)  # No server has noted these yet.
            for name in sorted(self._view.damaged_log_files):
                span_ms = (min(starts_ms), max(ends_ms))
                self._damage_log.record(self._layout.log / name, "has a damaged or lost record", span_ms)
        self._hours: dict[tuple[Table, int], Partition] = {}
        self._recent: dict[tuple[Table, int], list[str]] = {}
        self._logged: dict[Table, dict[int, str]] = {}
        self._logged_series: dict[int, str] = {}
        self._held_sealed: dict[str, str] = {}
        self._gaps: list[str] = []
        self._has_failed = False

    def close(self) -> None:
        self._resources.close()

    def renew(self) -> bool:
        """True if nothing was written or deleted since, which saves reading the log again."""
        is_spent = self._has_failed or len(self._held_sealed) >= self._files_to_hold
        if is_spent or _stamp_of(self._layout) != self._stamp:
            return False
        self._hours.clear()
        self._gaps.clear()
        self._stored = StoredFiles(self._layout, self._uploaded)
        return True

    def writers(self) -> Sequence[WriterFiles]:
        return [self]

    def warnings(self) -> list[str]:
        """Of known gaps. A damaged file is an error instead."""
        return list(dict.fromkeys(self._gaps + self._stored.warnings))

    def metadata(self) -> list[tuple[str, ...]]:
        if self._view.metadata_damage:
            raise IncompleteAnswerError(f"{self._view.metadata_damage}. Run `promlake check`.")
        return [(metric, *fields) for metric, fields in sorted(self._view.metadata.items())]

    def hours(self, table: Table, wanted: range) -> dict[int, Partition]:
        hours = self._unsealed_hours(table, wanted) | self._stored.hours(table, wanted)
        for hour in sorted(hours, reverse=True):
            if (table, hour) not in self._hours:
                look = partial(self._stored.sealed, table, hour)
                stored, may_repeat = self._sealed_files(f"{table}/{hour_folder(hour)}", look)
                self._hours[table, hour] = Partition.of(stored, may_repeat, self._unsealed_files(table, hour))
        found = {hour: self._hours[table, hour] for hour in hours}
        for finding in self._damage_within(table, wanted.start * HOUR_MS, wanted.stop * HOUR_MS - 1):
            first, last = finding.start_ms // HOUR_MS, finding.end_ms // HOUR_MS
            touched = range(max(first, wanted.start), min(last + 1, wanted.stop))
            if len(touched) > _MOST_STAND_INS:
                raise IncompleteAnswerError(finding.warning())
            found |= {
                hour: Partition([self._disk.lost(hour_folder(hour), finding.warning())]) for hour in touched
            }
        return {hour: found[hour] for hour in sorted(found) if found[hour].files}

    def series(self, days: Iterable[int]) -> list[Partition]:
        return [self._series_of(day) for day in sorted(set(days), reverse=True)]

    def series_days(self, wanted: range) -> set[int]:
        days = self._stored.days(wanted)
        if findings := self._damage_within(SERIES, wanted.start * DAY_MS, wanted.stop * DAY_MS - 1):
            raise IncompleteAnswerError(findings[0].warning())
        return {day for day in (*self._view.logged_series_days(), *days) if day in wanted}

    def lists(self, path: str) -> bool:
        return self._disk.lists(path)

    def ask(self, method: str, path: str, *arguments: int) -> Any:
        """About a file that it gave out. Thread-safe."""
        ask = self._tier if self._tier and not self.lists(path) else self._disk.ask
        try:
            return ask(method, path, *arguments)
        except IncompleteAnswerError:
            self._has_failed = True  # It may hold a file that is then repaired.
            raise

    def prepare_all(self) -> None:
        """Make every copy now, for a process that is about to lose the right to write."""
        for table in Table:
            for hour in self._unsealed_hours(table, range(MIN_TIME_MS, MAX_TIME_MS)):
                self._unsealed_files(table, hour)
        for day in self._view.logged_series_days():
            self._logged_series_files(day)

    def _damage_within(self, table: str, start_ms: int, end_ms: int) -> list[Finding]:
        """Also notes the gaps. Call it after listing: a server notes a file before it takes it away."""
        self._damage_log.refresh()
        others = [other for other in Table if other != table]
        findings = [
            finding
            for finding in self._damage_log.findings.values()
            if max(finding.start_ms, start_ms) <= min(finding.end_ms, end_ms)
            and not any(
                finding.file.startswith(f"{other}/") or f"/{other}-" in finding.file for other in others
            )
        ]
        self._gaps += [finding.warning() for finding in findings if _is_gap(finding)]
        return [finding for finding in findings if not _is_gap(finding)]

    def _uploaded(self, day: int) -> dict[str, str]:
        return self._tier("uploaded", day) if self._tier else {}

    def _series_of(self, day: int) -> Partition:
        look = partial(self._stored.series, day)
        stored, may_repeat = self._sealed_files(f"{SERIES}/{date_folder(day)}", look)
        return Partition.of(stored, may_repeat, self._logged_series_files(day))

    def _sealed_files(self, folder: str, look: Callable[[], FolderFiles]) -> tuple[list[str], bool]:
        """Their paths for DuckDB, and whether they may repeat rows."""
        while True:
            found = look()
            # A file that is gone was replaced or moved to the bucket just now, so look again.
            with suppress(FileNotFoundError):
                local = [self._local(folder, name, found.expected) for name in found.on_disk]
                lost = [self._disk.missing(folder, f"{folder}/{name}") for name in found.lost]
                return local + found.in_bucket + lost, found.may_repeat

    def _local(self, folder: str, name: str, manifest: dict[str, Expected]) -> str:
        path = f"{self._layout.root}/{folder}/{name}"
        if path in self._held_sealed:
            return self._held_sealed[path]
        hold = len(self._held_sealed) < self._files_to_hold
        try:
            listed = self._disk.stored(folder, f"{folder}/{name}", path, manifest, hold)
        except FileNotFoundError:
            if os.path.islink(path):
                return self._disk.missing(folder, f"{folder}/{name}")
            raise
        if hold:
            self._held_sealed[path] = listed
        return listed

    def _unsealed_hours(self, table: Table, wanted: range) -> set[int]:
        span = self._view.logged_span(table)
        is_needed = span and span[0] // HOUR_MS < wanted.stop and span[1] // HOUR_MS >= wanted.start
        if is_needed and table not in self._logged:
            self._logged[table] = self._copy_logged(table)
        hours = (*self._logged.get(table, ()), *(file.hour for file in self._view.unsealed_files(table)))
        return {hour for hour in hours if hour in wanted}

    def _copy_logged(self, table: Table) -> dict[int, str]:
        copies: dict[int, str] = {}
        hours = logged_hours(table, self._view.points[table])
        for day, of_day in itertools.groupby(hours, lambda found: found[0] // 24):
            try:
                metrics = self._metrics_by_id(day)
            except IncompleteAnswerError as error:
                copies |= {hour: self._disk.lost(hour_folder(hour), str(error)) for hour, _ in of_day}
                continue
            for hour, rows in of_day:
                copies[hour] = self._copy(with_metrics(rows, metrics), hour_folder(hour))
        self._view.points[table] = []  # A snapshot may be kept for minutes.
        return copies

    def _metrics_by_id(self, day: int) -> MetricsById:
        attempts_left = _ATTEMPTS
        while True:
            try:
                return MetricsById(open_parquet(self.ask, path) for path in self._series_of(day).files)
            except FileNotFoundError:  # The day's series files were merged just now.
                attempts_left -= 1
                if not attempts_left:
                    raise

    def _unsealed_files(self, table: Table, hour: int) -> list[str]:
        """Call this after `_unsealed_hours` for that hour."""
        folder, recent = hour_folder(hour), f"recent/{date_of(hour // 24)}"
        files = [file for file in self._view.unsealed_files(table) if file.hour == hour]
        stored = self._stored.recent(table, hour, {file.name for file in files})
        if (table, hour) not in self._recent:
            self._recent[table, hour] = [
                self._disk.stored(folder, f"{recent}/{file.name}", file.path, stored.expected, hold=True)
                for file in sorted(files, key=lambda file: file.sequence)
            ]
        logged = self._logged.get(table, {}).get(hour)
        return [
            *self._recent[table, hour],
            *(self._disk.missing(folder, f"{recent}/{name}") for name in stored.lost),
            *([logged] if logged else []),
        ]

    def _logged_series_files(self, day: int) -> list[str]:
        if not self._logged_series and day in self._view.logged_series_days():
            rows = self._view.logged_series()
            self._logged_series = {
                other: self._copy(rows.drop_columns("date").take(positions), date_folder(other))
                for other, positions in positions_by_key(np.asarray(rows["date"].cast(pa.int32())))
            }
        return [self._logged_series[day]] if day in self._logged_series else []

    def _copy(self, rows: pa.Table, folder: str) -> str:
        path = Path(copies_folder(self._scratch), f"{next(_serials)}.parquet")
        path.parent.mkdir(exist_ok=True)
        self._resources.callback(path.unlink, missing_ok=True)
        write_copy(rows, str(path))
        return self._disk.copied(folder, str(path))


def copies_folder(scratch: str) -> str:
    return f"{scratch}/logged"


def folders_read(directory: Path) -> list[Path]:
    """What a snapshot still reads after `prepare_all`."""
    return [
        directory / name
        for name in (*Table, SERIES, "recent", "manifests", "published", "staging", "quarantine")
    ]


def _is_gap(finding: Finding) -> bool:
    """What a writer lost with its disk is noted under a name in `log/` that no file ever had."""
    return finding.file.startswith("log/") and not finding.file.endswith(".log")


def _stamp_of(layout: Layout) -> list[object]:
    """Changes with a delete, and with any write whose rows are not sealed yet.

    It looks in the order in which rows move: the log, which only grows, and then the recent files.
    """
    paths = (layout.tombstones, layout.metadata, layout.quarantine, layout.attachment)
    stamp: list[object] = list(map(file_stamp, paths))
    stamp += [(name, file_stamp(layout.log / name)) for name in list_names(layout.log)]
    for folder in map(layout.recent, sorted(layout.days_in("recent"))):
        stamp += [list_names(folder), file_stamp(folder)]
    return stamp
