"""Which files a data directory has, while a server may be changing them.

A folder says what to read, since it is ahead of its manifest during a change. The manifest says what else
should be there: such a file has moved to the bucket, has just been replaced, or is lost.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from promlake.common.durable import DISPLACED_SUFFIX, list_names
from promlake.common.errors import DamagedFileError
from promlake.common.units import date_of
from promlake.model.tables import Table
from promlake.storage.catalog.manifest_outline import SERIES_FILES, FileSet, Outline, read_outline
from promlake.storage.layout import PARQUET, SERIES, Layout, day_named
from promlake.storage.parquet.checked_file import Expected

from .snapshot import date_folder, days_of, hour_folder

# Up to this many days are tried by name, so that a short range never lists the history.
_DAYS_TRIED_BY_NAME = 8


def file_stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file is written to or replaced. Empty if there is none."""
    with suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


class FolderFiles(NamedTuple):
    """`on_disk` and `lost` hold names, and `in_bucket` paths for DuckDB.

    Sealed files never share a row, unless one was copied in or restored by hand: then they `may_repeat`.
    """

    on_disk: list[str]
    in_bucket: list[str]
    lost: list[str]
    expected: dict[str, Expected]
    may_repeat: bool


class StoredFiles:
    """For one query. `uploaded` gives a day's files in the bucket: DuckDB's path for each one's key."""

    def __init__(self, layout: Layout, uploaded: Callable[[int], Mapping[str, str]]) -> None:
        self._layout = layout
        self._ask_uploaded = uploaded
        self._uploaded: dict[int, Mapping[str, str]] = {}
        self._outlines: dict[int, tuple[tuple[int, ...], Outline | None]] = {}
        # Of each day whose manifest cannot say whether a file is lost.
        self.warnings: list[str] = []

    def days(self, wanted: range) -> list[int]:
        """Those that may have files."""
        if len(wanted) > _DAYS_TRIED_BY_NAME:
            return [day for day in self._layout.stored_days() if day in wanted]
        return [day for day in wanted if self._outline(day).files or self._has_public_folder(day)]

    def hours(self, table: Table, wanted: range) -> set[int]:
        found = set()
        for day in self.days(days_of(wanted)):
            found |= {day * 24 + hour for kind, hour, _ in self._outline(day).files if kind == table}
            names = (name.removeprefix("hour=") for name in list_names(self._layout.public_day(table, day)))
            found |= {day * 24 + int(name) for name in names if name.isdecimal()}
        return {hour for hour in found if hour in wanted}

    def sealed(self, table: Table, hour: int) -> FolderFiles:
        folder = f"{table}/{hour_folder(hour)}"
        return self._compare(hour // 24, folder, (table, hour % 24, True), f"{table}_{hour % 24:02d}_")

    def series(self, day: int) -> FolderFiles:
        folder = f"{SERIES}/{date_folder(day)}"
        found = self._compare(day, folder, SERIES_FILES, f"{SERIES}_")
        if self._outlines[day][1] is None and self._has_public_folder(day) and not self._names(folder):
            return found._replace(lost=[f"*{PARQUET}"])  # A series is stored before its rows.
        return found

    def recent(self, table: Table, hour: int, opened: Collection[str]) -> FolderFiles:
        """Those on disk are those that are `opened`."""
        day, files = hour // 24, (table, hour % 24, False)
        expected, lost = self._outline(day).files.get(files, {}), []
        if expected.keys() - opened:
            lost = self._compare(day, f"recent/{date_of(day)}", files, f"{table}-{hour % 24:02d}-").lost
        return FolderFiles(list(opened), [], [name for name in lost if name not in opened], expected, True)

    def _compare(self, day: int, folder: str, files: FileSet, staged_as: str) -> FolderFiles:
        """It starts again if the manifest or the folder changes while they are compared."""
        while True:
            outline, names = self._outline(day), self._names(folder)
            expected = outline.files.get(files, {})
            may_repeat = files in outline.repeating or bool(set(names) - expected.keys())
            absent = sorted(expected.keys() - names)
            if not absent:
                return FolderFiles(names, [], [], expected, may_repeat)
            in_bucket = self._in_bucket(day, folder, absent)
            lost = [name for name in absent if name not in in_bucket]
            is_replaced = bool(lost) and self._is_being_replaced(f"{date_of(day)}_{staged_as}")
            if file_stamp(self._layout.manifest(day)) != self._outlines[day][0]:
                del self._outlines[day]
            elif not lost or self._names(folder) == names:
                return FolderFiles(
                    names, list(in_bucket.values()), [] if is_replaced else lost, expected, may_repeat
                )

    def _is_being_replaced(self, prefix: str) -> bool:
        """A change shows in the staging folder from before its commit until the manifest is saved."""
        staged = [name for name in list_names(self._layout.staging) if name.startswith(prefix)]
        return bool(staged) and not any(name.endswith(DISPLACED_SUFFIX) for name in staged)

    def _in_bucket(self, day: int, folder: str, names: list[str]) -> dict[str, str]:
        keys = {name: f"{folder}/{name}" for name in names}
        if not all(key in self._uploaded.get(day, ()) for key in keys.values()):
            self._uploaded[day] = self._ask_uploaded(day)
        return {name: self._uploaded[day][key] for name, key in keys.items() if key in self._uploaded[day]}

    def _outline(self, day: int) -> Outline:
        """Empty if there is no manifest to go by."""
        if day not in self._outlines:
            self._outlines[day] = (file_stamp(self._layout.manifest(day)), self._read_outline(day))
        return self._outlines[day][1] or Outline({}, set())

    def _read_outline(self, day: int) -> Outline | None:
        try:
            return read_outline(self._layout.manifest(day))
        except DamagedFileError:
            self._warn(day, "fails its checksum")
        except FileNotFoundError:
            if self._has_lost_manifest(day):
                self._warn(day, "is missing")
        with suppress(FileNotFoundError):
            return read_outline(self._layout.published(day))
        return None

    def _has_lost_manifest(self, day: int) -> bool:
        """A copy of the public folders never had one, and a day's first files come before theirs.

        The order matters: the staging folder shows a change until its manifest is saved.
        """
        return (
            self._layout.marker.exists()
            and self._has_public_folder(day)
            and not any(day_named(name) == day for name in list_names(self._layout.staging))
            and not file_stamp(self._layout.manifest(day))
            and self._has_public_folder(day)  # Retention removes the files, and then the manifest.
        )

    def _warn(self, day: int, fault: str) -> None:
        self.warnings.append(
            f"manifests/{date_of(day)}.json {fault}, so a lost file of that date would go unnoticed. "
            "Run `promlake check --repair` to rebuild it."
        )

    def _has_public_folder(self, day: int) -> bool:
        names = (
            name for table in (SERIES, *Table) for name in list_names(self._layout.public_day(table, day))
        )
        return any(name.startswith("hour=") or name.endswith(PARQUET) for name in names)

    def _names(self, folder: str) -> list[str]:
        """The files of one version of a folder.

        A rewrite exchanges the folder and then empties the old one, so a listing only counts if the folder
        was still in place after it.
        """
        path = self._layout.root / folder
        while True:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                return []
            try:
                with suppress(FileNotFoundError):
                    names = os.listdir(descriptor)
                    if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                        return sorted(name for name in names if name.endswith(PARQUET))
            finally:
                os.close(descriptor)
