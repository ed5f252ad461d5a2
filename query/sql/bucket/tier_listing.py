"""The files that a writer has in its bucket, for a query of its data directory."""

from collections.abc import Callable, Iterable
from pathlib import Path

from promlake.query.sql.files.listing import Listing
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.documents import PublishedDay
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.layout import Layout
from promlake.storage.parquet.checked_file import Expected
from promlake.storage.parquet.parts import Part


class TierListing(Listing):
    """`objects` is called at the first read, so a query of local files needs no credentials."""

    QUESTIONS = ("uploaded",)

    def __init__(self, directory: Path, writer_id: str, objects: Callable[[], ObjectCache]) -> None:
        super().__init__()
        self._layout = Layout(directory)
        self._writer_id = writer_id
        self._objects = objects

    def uploaded(self, day: int) -> dict[str, str]:
        """DuckDB's path for each key."""
        published = PublishedDay.read(self._layout, day)
        files = part_objects(published.manifest.all_parts()) | series_objects(published)
        return {key: self._list_object(self._objects, self._writer_id, key, files[key]) for key in files}


def part_objects(parts: Iterable[Part]) -> dict[str, Expected]:
    """By key."""
    return {keys.part_key(part): Expected(part.size_bytes, part.footer_checksum) for part in parts}


def series_objects(published: PublishedDay) -> dict[str, Expected]:
    """By key."""
    day, checksums = published.manifest.day, {file.name: file.checksum for file in published.manifest.series}
    return {
        keys.series_key(day, name): Expected(index.series_bytes, None, checksums.get(name))
        for name, index in published.indexes.items()
    }
