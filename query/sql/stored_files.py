"""A data directory's files as its manifests and folders have them, while a server may be changing both."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ...storage.durable import DISPLACED_SUFFIX, list_names
from ...storage.errors import DamagedFileError
from ...storage.layout import PARQUET, SERIES, Layout
from ...storage.manifest import Manifest
from ...storage.parts import Part
from ...storage.reconcile import read_published
from ...storage.tables import Table
from ...storage.units import date_of
from .partitions import DAYS_TRIED_BY_NAME, days_of, parquet_names, stored_hours


class StoredFiles:
    """A folder says what to read, since it is ahead during a change. Its manifest says what is lost."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._manifests: dict[int, tuple[tuple[int, ...], Manifest]] = {}

    def manifest(self, day: int) -> Manifest:
        """Empty if it is missing or damaged: the folders then stand for it, as they do for a server."""
        if day not in self._manifests:
            self._manifests[day] = (stamp := self._stamp(day), Manifest(day))
            with suppress(FileNotFoundError, DamagedFileError):
                self._manifests[day] = (stamp, Manifest.read(self._layout.manifest(day), day))
        return self._manifests[day][1]

    def days(self, wanted: range) -> list[int]:
        """Those that have a manifest."""
        if len(wanted) <= DAYS_TRIED_BY_NAME:
            return [day for day in wanted if self._stamp(day)]
        return [day for day in self._layout.days_in("manifests") if day in wanted]

    def hours(self, table: Table, wanted: range) -> set[int]:
        days = self.days(days_of(wanted))
        listed = {hour for day in days for kind, hour in self.manifest(day).parts if kind == table}
        return {hour for hour in listed if hour in wanted} | set(
            stored_hours(str(self._layout.root / table), wanted)
        )

    def sealed(self, table: Table, hour: int) -> tuple[list[str], list[str]]:
        """The names in the hour's folder, and those that it has lost."""

        def names(manifest: Manifest) -> Iterable[str]:
            return (part.name for part in manifest.parts_of(table, hour) if part.place.is_sealed)

        return self._compare(hour // 24, self._layout.sealed(table, hour), names, f"{table}_{hour % 24:02d}_")

    def series(self, day: int) -> tuple[list[str], list[str]]:
        def names(manifest: Manifest) -> Iterable[str]:
            return (file.name + PARQUET for file in manifest.series)

        return self._compare(day, self._layout.series(day), names, f"{SERIES}_")

    def lost_recent(self, table: Table, hour: int, opened: Collection[str]) -> list[str]:
        def names(manifest: Manifest) -> Iterable[str]:
            parts = manifest.parts_of(table, hour)
            return (part.name for part in parts if not part.place.is_sealed and part.name not in opened)

        if not any(names(self.manifest(hour // 24))):
            return []
        folder = self._layout.recent(hour // 24)
        return self._compare(hour // 24, folder, names, f"{table}-{hour % 24:02d}-")[1]

    def part(self, table: Table, hour: int, name: str) -> Part | None:
        parts = self.manifest(hour // 24).parts_of(table, hour)
        return next((part for part in parts if part.name == name), None)

    def _compare(
        self, day: int, folder: Path, names: Callable[[Manifest], Iterable[str]], staged_as: str
    ) -> tuple[list[str], list[str]]:
        while True:
            expected, found = set(names(self.manifest(day))), parquet_names(str(folder))
            if expected == set(found):
                return found, []
            lost = expected.difference(found)
            if lost:
                lost.difference_update(names(read_published(self._layout, day)))
            # A change shows in the staging folder from before its commit until the manifest is saved.
            prefix = f"{date_of(day)}_{staged_as}"
            staged = (
                [name for name in list_names(self._layout.staging) if name.startswith(prefix)] if lost else []
            )
            if self._stamp(day) != self._manifests[day][0]:
                del self._manifests[day]
            elif not lost or parquet_names(str(folder)) == found:
                is_replaced = staged and not any(name.endswith(DISPLACED_SUFFIX) for name in staged)
                return found, [] if is_replaced else sorted(lost)

    def _stamp(self, day: int) -> tuple[int, ...]:
        with suppress(FileNotFoundError):
            status = os.stat(self._layout.manifest(day))
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()
