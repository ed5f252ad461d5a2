"""A data directory's files as its manifests and folders have them, while a server may be changing both."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from promlake.common.durable import DISPLACED_SUFFIX, list_names
from promlake.common.errors import DamagedFileError
from promlake.common.units import date_of
from promlake.model.tables import Table
from promlake.storage.catalog.manifest_outline import SERIES_FILES, FileSet, Outline, read_outline
from promlake.storage.layout import SERIES, Layout
from promlake.storage.parquet.checked_file import Expected

from .partitions import DAYS_TRIED_BY_NAME, days_of, parquet_names, stored_hours


class Folder(NamedTuple):
    """The names that it has and has lost, and what its manifest knows of the files."""

    names: list[str]
    lost: list[str]
    expected: dict[str, Expected]


class StoredFiles:
    """A folder says what to read, since it is ahead during a change. Its manifest says what is lost."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._outlines: dict[int, tuple[tuple[int, ...], Outline]] = {}
        self._published: dict[int, Outline] = {}

    def days(self, wanted: range) -> list[int]:
        """Those that have a manifest."""
        if len(wanted) <= DAYS_TRIED_BY_NAME:
            return [day for day in wanted if self._stamp(day)]
        return [day for day in self._layout.days_in("manifests") if day in wanted]

    def hours(self, table: Table, wanted: range) -> set[int]:
        days = self.days(days_of(wanted))
        listed = (day * 24 + hour for day in days for kind, hour, _ in self._outline(day) if kind == table)
        in_folders = stored_hours(str(self._layout.root / table), wanted)
        return {hour for hour in (*listed, *in_folders) if hour in wanted}

    def sealed(self, table: Table, hour: int) -> Folder:
        folder = self._layout.sealed(table, hour)
        return self._compare(hour // 24, folder, (table, hour % 24, True), f"{table}_{hour % 24:02d}_")

    def series(self, day: int) -> Folder:
        return self._compare(day, self._layout.series(day), SERIES_FILES, f"{SERIES}_")

    def recent(self, table: Table, hour: int, opened: Collection[str]) -> Folder:
        """Its names are those that are `opened`."""
        day, files = hour // 24, (table, hour % 24, False)
        expected, lost = self._outline(day).get(files, {}), []
        if expected.keys() - opened:
            lost = self._compare(day, self._layout.recent(day), files, f"{table}-{hour % 24:02d}-").lost
        return Folder(list(opened), [name for name in lost if name not in opened], expected)

    def _compare(self, day: int, folder: Path, files: FileSet, staged_as: str) -> Folder:
        while True:
            expected, names = self._outline(day).get(files, {}), parquet_names(str(folder))
            if expected.keys() == set(names):
                return Folder(names, [], expected)
            lost = self._not_in_bucket(day, files, expected.keys() - names)
            # A change shows in the staging folder from before its commit until the manifest is saved.
            prefix, staged = f"{date_of(day)}_{staged_as}", list_names(self._layout.staging) if lost else []
            staged = [name for name in staged if name.startswith(prefix)]
            if self._stamp(day) != self._outlines[day][0]:
                del self._outlines[day]
            elif not lost or parquet_names(str(folder)) == names:
                is_replaced = staged and not any(name.endswith(DISPLACED_SUFFIX) for name in staged)
                return Folder(names, [] if is_replaced else sorted(lost), expected)

    def _not_in_bucket(self, day: int, files: FileSet, names: set[str]) -> set[str]:
        if names - self._published.get(day, {}).get(files, {}).keys():
            with suppress(FileNotFoundError):
                self._published[day] = read_outline(self._layout.published(day))
        return names - self._published.get(day, {}).get(files, {}).keys()

    def _outline(self, day: int) -> Outline:
        """Empty if the manifest is missing or damaged: the folders then stand for it, as for a server."""
        if day not in self._outlines:
            stamp, outline = self._stamp(day), {}
            with suppress(FileNotFoundError, DamagedFileError):
                outline = read_outline(self._layout.manifest(day))
            self._outlines[day] = (stamp, outline)
        return self._outlines[day][1]

    def _stamp(self, day: int) -> tuple[int, ...]:
        with suppress(FileNotFoundError):
            status = os.stat(self._layout.manifest(day))
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()
