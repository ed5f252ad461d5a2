"""Repairs the damage that reads have recorded, so that no query has to change a file.

Damaged files go to the quarantine, and leave their manifest. A segment's index and its public file hold the
same series, so either is rebuilt from the other. The caller may not hold the catalog's lock.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.manifest import SeriesFile
from promlake.storage.index import series_files
from promlake.storage.index.index import SeriesIndex
from promlake.storage.index.index_reader import UNREADABLE
from promlake.storage.layout import INDEX, PARQUET, SERIES

_SUFFIXES = (INDEX, PARQUET)


def take_out_damaged(catalog: Catalog) -> None:
    for path in catalog.to_take_out.copy():
        with catalog.lock:
            if path in catalog.to_take_out:
                catalog.damage.take_out(path)
                if (part := catalog.to_take_out.pop(path)) is not None:
                    manifest = catalog.manifest(part.location.hour // 24)
                    rollups = manifest.rollups.without_files([part])
                    catalog.replace_manifest(manifest.changed(removed=[part]).with_rollups(rollups))


def repair_segment(
    catalog: Catalog, index: SeriesIndex, day: int, name: str, suspects: Sequence[str] = _SUFFIXES
) -> None:
    """If a file with one of the suffixes in `suspects` is unsound, both files are seen to."""
    if not _unsound_files(catalog, day, name, suspects):  # Nearly always, so flushes are not held up.
        return
    with index.change_lock:
        take_out_damaged(catalog)
        if not (unsound := _unsound_files(catalog, day, name, _SUFFIXES)):
            return
        segment = index.segment(day, name)
        for path in unsound:
            catalog.damage.set_aside(path, UNREADABLE)
            if segment is not None and path.suffix == INDEX:
                series_files.write_index(path, segment)
            elif segment is not None:
                index.restore_parquet(segment)
        if segment is None:
            with catalog.staging(day, SERIES) as staged:
                catalog.add_series(day, staged, [], lost=[name])


def verify_series_file(day: int, file: SeriesFile, path: Path) -> None:
    if file.checksum is None:
        series_files.read_series_parquet(path, day)
    elif durable.file_checksum(path) != file.checksum:
        raise DamagedFileError(f"{path} fails its checksum")


def _unsound_files(catalog: Catalog, day: int, name: str, suffixes: Sequence[str]) -> list[Path]:
    listed = next((file for file in catalog.manifest(day).series if file.name == name), None)
    if listed is None or catalog.files.is_evicted(day):
        return []
    checks: dict[str, Callable[[Path], object]] = {
        INDEX: lambda path: series_files.read_index(path, day),
        PARQUET: lambda path: verify_series_file(day, listed, path),
    }
    unsound = []
    for suffix in suffixes:
        try:
            checks[suffix](path := catalog.layout.segment_file(day, name, suffix))
        except (FileNotFoundError, DamagedFileError):
            unsound.append(path)
    return unsound
