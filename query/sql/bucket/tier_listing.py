"""The sealed files of a data directory that has a bucket, whether or not they are still on its disk."""

from collections.abc import Callable
from pathlib import Path

from promlake.query.sql.files.listing import Listing, remote_path
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.documents import PublishedDay
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.catalog.damage import DamageLog
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.reconcile import peek_manifest
from promlake.storage.layout import Layout
from promlake.storage.parquet.checked_file import Expected


class TierListing(Listing):
    """Ask it only once the unsealed rows are open, since rows leave those after a manifest has them.

    `objects` is called at the first read, so a query of local files needs no credentials.
    """

    QUESTIONS = ("days", "sealed", "series", "forget")

    def __init__(self, directory: Path, writer_id: str, objects: Callable[[], ObjectCache]) -> None:
        super().__init__()
        self._layout = Layout(directory)
        self._writer_id = writer_id
        self._objects = objects
        self.forget()

    def forget(self) -> None:
        """Read the manifests anew, for another query."""
        self._manifests: dict[int, Manifest] = {}
        self._series: dict[int, list[str]] = {}
        self._damage = DamageLog(self._layout, read_only=True)

    def days(self) -> list[int]:
        return list(self._layout.stored_days())

    def sealed(self, table: str, first_hour: int, stop_hour: int) -> list[tuple[int, list[str]]]:
        found: dict[int, list[str]] = {}
        for day in self._layout.stored_days():
            if first_hour // 24 <= day <= (stop_hour - 1) // 24:
                for part in self._manifest(day).all_parts():
                    location = part.location
                    if (
                        location.is_sealed
                        and location.table == table
                        and first_hour <= location.hour < stop_hour
                    ):
                        found.setdefault(location.hour, []).append(
                            self._add(keys.part_key(part), Expected.of_part(part))
                        )
        return list(found.items())

    def series(self, day: int) -> list[str]:
        if day not in self._series:
            names = {file.name: file.checksum for file in self._manifest(day).series}
            indexes = PublishedDay.read(self._layout, day).indexes
            for name in indexes.keys() & names:
                self._add(keys.series_key(day, name), Expected(indexes[name].series_bytes, None, names[name]))
            # One that was not uploaded is read from the disk. If it has been merged away, it is missing.
            self._series[day] = [remote_path(self._writer_id, keys.series_key(day, name)) for name in names]
        return self._series[day]

    def _manifest(self, day: int) -> Manifest:
        if day not in self._manifests:
            self._manifests[day] = peek_manifest(self._layout, day, self._damage)
        return self._manifests[day]

    def _add(self, key: str, expected: Expected) -> str:
        return self._list_object(self._objects, self._writer_id, key, expected)
