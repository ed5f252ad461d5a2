"""Reads a data directory without owning it, as `promlake query --data-dir` does.

It takes no lock, and is made only of parts that cannot write, so it may run beside a server.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from promlake.common.durable import list_names
from promlake.common.errors import DamagedFileError, DataDirectoryError, RetryLaterError
from promlake.model.rows import Assembled, Piece

from .catalog.catalog_reader import CatalogReader
from .catalog.damage import DamageLog
from .catalog.file_source import FileSource
from .catalog.rollup_listing import RollupFile
from .catalog.state import State
from .catalog.tombstones import Tombstone, read_tombstones
from .head.changes import Changes
from .head.generation import Generation
from .index.index_reader import IndexReader
from .index.segment import Segment
from .layout import Layout
from .parquet.parts import Part
from .read.caches import ReadCaches
from .read.scanner import Scanner
from .read.stored_reader import StoredReader, StoreView
from .settings import StoreSettings
from .wal.log import opened_log
from .write.recovery import replay_log
from .write.registrar import Registrar

_ATTEMPTS = 20
_Result = TypeVar("_Result")


class DirectoryReaders:
    """For one query after another. A reader replays the log, so it is kept for as long as nothing changes."""

    def __init__(self, directory: Path, **bucket_settings: Any) -> None:
        self._layout, self._bucket_settings = Layout(directory), bucket_settings
        self._layout.require_readable()
        self._kept: tuple[list[object], StoredReader] | None = None

    def current(self) -> StoredReader:
        stamp = _stamp_of(self._layout)
        if self._kept is None or self._kept[0] != stamp or self._kept[1].warnings:
            self._kept = None  # Its head may be large.
            self._kept = stamp, read_directory(self._layout.root, **self._bucket_settings)
        return self._kept[1]


def read_directory(directory: Path, **bucket_settings: Any) -> StoredReader:
    """Sees what was acknowledged before this call."""
    layout = Layout(Path(directory).absolute())
    layout.require_readable()
    try:
        for _ in range(_ATTEMPTS):
            with suppress(RetryLaterError):  # The log may need series from a file that was just replaced.
                return _reader_of(layout, bucket_settings)
        return _reader_of(layout, bucket_settings)
    except OSError as error:
        raise DataDirectoryError(f"Cannot open the data in {layout.root}: {error}") from error


def _reader_of(layout: Layout, bucket_settings: Mapping[str, Any]) -> StoredReader:
    settings, files = StoreSettings(), FileSource()
    if layout.attachment.exists():
        from .bucket.writer.link import attached_tier  # Slow to import.

        files = attached_tier(layout, bucket_settings)
    damage, state, generation = DamageLog(layout), State(layout), Generation(1, settings.head_samples)
    damage.record_lost_state()
    tombstones: tuple[Tombstone, ...] = ()
    with suppress(FileNotFoundError, DamagedFileError):  # Damage has just been recorded.
        tombstones = read_tombstones(layout.tombstones, pending_only=True)
    # The log first: rows leave it only once they are in files that the catalog then finds.
    with opened_log(layout.log) as log_files:
        catalog = CatalogReader(layout, damage, files)
        index = IndexReader(catalog, settings.index_cache_size)
        replay_log(log_files, generation, Registrar(settings, index, state), state, damage)
    scanner = _FollowingScanner(
        catalog, ReadCaches(settings.sample_cache_size), [generation.view()], lambda: None
    )
    view = StoreView(
        scanner,
        index.segments,
        tombstones,
        state.metadata,
        damage.warnings,
        one_id_a_day=not files.has_bucket,
    )
    return _FollowingReader(view, Changes(), 0)


class _FollowingScanner(Scanner):
    """The server replaces files without waiting for this reader. Ids stay, so it just looks again."""

    catalog: CatalogReader

    def following(self, read: Callable[..., _Result], *arguments: Any) -> _Result:
        for _ in range(_ATTEMPTS):
            with suppress(RetryLaterError):
                return read(*arguments)
            self.catalog = CatalogReader(self.catalog.layout, self.catalog.damage, self.catalog.files)
            self.__post_init__()  # It forgets the manifests.
        return read(*arguments)

    def pieces(self, *arguments: Any) -> list[Piece]:
        return self.following(super().pieces, *arguments)

    def samples_in_memory(self, *arguments: Any) -> Assembled | None:
        return self.following(super().samples_in_memory, *arguments)

    def find_rows(self, *arguments: Any) -> Assembled | None:
        return self.following(super().find_rows, *arguments)

    def might_hold(self, *arguments: Any) -> bool:
        return self.following(super().might_hold, *arguments)

    def estimate_rows(self, *arguments: Any) -> float:
        return self.following(super().estimate_rows, *arguments)

    def _load(self, cache: Any, key: Hashable, part: Part, read: Any) -> Any:
        """The samples stand in for a replaced file of rollups, unless some of them have expired."""
        try:
            return super()._load(cache, key, part, read)
        except RetryLaterError:
            if isinstance(part, RollupFile) and not self.manifest(part.location.hour // 24).rollups.expiries:
                return None
            raise


class _FollowingReader(StoredReader):
    scanner: _FollowingScanner

    def _segments(self, day: int) -> Iterator[Segment]:
        segments = super()._segments
        return iter(self.scanner.following(lambda: list(segments(day))))


def _stamp_of(layout: Layout) -> list[object]:
    """Changes with any write, delete or rewrite. It looks in the order in which rows move."""
    paths = [layout.log / name for name in list_names(layout.log)]
    paths += map(layout.recent, sorted(layout.days_in("recent")))
    paths += [layout.staging, layout.manifest(0).parent, layout.published(0).parent, layout.quarantine]
    paths += [layout.tombstones, layout.metadata, layout.attachment]
    return [(path, _file_stamp(path)) for path in paths]


def _file_stamp(path: Path) -> tuple[int, ...]:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()
