"""Verifies every file of a data directory, and repairs what can be repaired."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import numpy_of
from promlake.common.errors import DamagedFileError, DataDirectoryError
from promlake.common.units import HOUR_MS
from promlake.model.keys import Keys
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.damage import DamageLog, Finding
from promlake.storage.catalog.file_source import FileSource
from promlake.storage.catalog.manifest import Manifest, path_of
from promlake.storage.catalog.reconcile import is_being_changed, peek_manifest, read_published
from promlake.storage.index import series_files
from promlake.storage.index.index import SeriesIndex
from promlake.storage.index.segment import Segment
from promlake.storage.layout import HOURS, INDEX, PARQUET, Layout
from promlake.storage.metrics import StorageMetrics
from promlake.storage.parquet.parts import Footer, RowGroup, read_keyed_columns
from promlake.storage.settings import StoreSettings
from promlake.storage.spares import spare_of
from promlake.storage.wal.log import DamagedRecord, LostTail, opened_log, read_log

from .components import Components
from .repair import repair_segment, take_out_damaged, verify_series_file
from .scrub import verify_part


@dataclass(frozen=True)
class Report:
    """`problems` are still there. `quarantined` lists all that was ever set aside and not yet removed."""

    files_checked: int
    problems: list[str]
    repaired: list[str]
    quarantined: list[Finding]


def check(directory: Path, *, repair: bool = False, trusted: Collection[Path] = ()) -> Report:
    """Without `repair` this changes nothing, and may run beside a server. `trusted` files are not read."""
    layout = Layout(Path(directory).absolute())
    layout.require_readable()
    inspection = _Inspection(layout, trusted)
    repaired = []
    if repair:
        _repair(layout)
        before, inspection = inspection, _Inspection(layout)
        repaired = [problem for problem in before.problems if problem not in inspection.problems]
    quarantined = list(DamageLog(layout).findings.values())
    return Report(inspection.files_checked, inspection.problems, repaired, quarantined)


class _Inspection:
    def __init__(self, layout: Layout, trusted: Collection[Path] = ()) -> None:
        self._layout = layout
        self._trusted = trusted
        self.files_checked = 0
        self.problems = [*self._state_problems(), *self._log_problems()]
        for day in sorted(layout.stored_days()):
            self.problems += self._day_problems(day)

    def _state_problems(self) -> Iterator[str]:
        spared = [path for path in self._layout.kept_twice if spare_of(path).exists()]
        for path in sorted({*self._layout.state.glob("*.json"), *spared, *map(spare_of, spared)}):
            yield from self._verify(path, durable.verified_document)

    def _log_problems(self) -> Iterator[str]:
        with opened_log(self._layout.log) as files:
            for file in files:
                self.files_checked += 1
                for item in read_log(file):  # A torn tail is what a crash, or a write under way, leaves.
                    if isinstance(item, LostTail):
                        yield f"{self._named(Path(file.name))} {item.reason}"
                    elif isinstance(item, DamagedRecord):
                        yield f"{self._named(Path(file.name))} has a damaged record at byte {item.offset}"

    def _day_problems(self, day: int) -> list[str]:
        layout = self._layout
        manifest, problems = self._listing(day)
        published = read_published(layout, day)
        uploaded = {part.name for part in published.all_files()} | {file.name for file in published.series}

        def verify(name: str, path: Path, read: Callable[[Path], object]) -> list[str]:
            return [] if name in uploaded and not path.exists() else list(self._verify(path, read))

        for part in manifest.all_files():
            problems += verify(part.name, path_of(layout, part), functools.partial(verify_part, part))
        for file in manifest.series:
            public, index, hours = (layout.segment_file(day, file.name, s) for s in (PARQUET, INDEX, HOURS))
            problems += verify(file.name, public, functools.partial(verify_series_file, day, file))
            problems += verify(file.name, index, lambda path: series_files.read_index(path, day))
            problems += self._verify(hours, series_files.read_hours)
        if not problems:
            return []
        # A server may have replaced files meanwhile; what is wrong with those no longer matters.
        current, still_wrong = self._listing(day)
        names = [part.name for part in current.all_files()] + [file.name for file in current.series]
        return [found for found in problems if found in still_wrong or any(name in found for name in names)]

    def _listing(self, day: int) -> tuple[Manifest, list[str]]:
        layout = self._layout
        damage = DamageLog(layout, with_notes=False)
        manifest = peek_manifest(layout, day, damage)
        self.files_checked += 1
        problems = [f"{finding.file} {finding.reason}" for finding in damage.findings.values()]
        if not (manifest.is_empty or is_being_changed(layout, day) or layout.manifest(day).exists()):
            problems.append(f"{self._named(layout.manifest(day))} is missing")
        return manifest, problems

    def _verify(self, path: Path, read: Callable[[Path], object]) -> Iterator[str]:
        if path in self._trusted:
            return
        self.files_checked += 1
        try:
            read(path)
        except FileNotFoundError:
            yield f"{self._named(path)} is missing"
        except OSError as error:
            yield f"{self._named(path)} cannot be read: {error.strerror}"
        except DamagedFileError as error:
            yield str(error).replace(str(path), self._named(path))

    def _named(self, path: Path) -> str:
        return str(path.relative_to(self._layout.root))


def _repair(layout: Layout) -> None:
    if layout.attachment.exists():
        raise DataDirectoryError(
            f"{layout.root} keeps its history in a bucket. To repair it, call admin/flush if its server "
            "still runs, then start that writer on an empty directory."
        )
    lock = layout.claim()
    try:
        # Opening sets a damaged log aside, and flushing keeps its intact records.
        with closing(Components(layout, StoreSettings(), StorageMetrics(None), FileSource())) as store:
            for path in layout.state.glob("*.json"):
                store.catalog.damage.read_state(path, durable.verified_document)
            for day in sorted(store.catalog.days):
                _repair_day(store.catalog, store.index, day)
            store.catalog.save()
            store.apply_policy(None)
            store.flusher.flush_all()
    except OSError as error:
        raise DataDirectoryError(
            f"The repair stopped: {error}. Check the disk, or move that file away, and run it again."
        ) from error
    finally:
        os.close(lock)


def _repair_day(catalog: Catalog, index: SeriesIndex, day: int) -> None:
    for part in catalog.manifest(day).all_files():
        with suppress(DamagedFileError):  # That is recorded, and the file is taken out below.
            catalog.read_local_part(part, functools.partial(verify_part, part))
    take_out_damaged(catalog)
    for file in catalog.manifest(day).series:
        repair_segment(catalog, index, day, file.name)
    for segment in index.of_day(day):
        hours_path = catalog.layout.segment_file(day, segment.name, HOURS)
        if catalog.damage.read_state(hours_path, series_files.read_hours) is None:
            segment.set_hours(_hours_in_files(catalog, segment))
            series_files.write_hours(hours_path, segment.hours)


def _hours_in_files(catalog: Catalog, segment: Segment) -> NDArray[np.uint32]:
    hours, keys = np.zeros(len(segment), np.uint32), segment.keys(np.arange(len(segment)))
    for part in catalog.manifest(segment.day).all_parts():
        path = catalog.path_of(part)
        footer = Footer.read(part, path)
        for group, first, end in footer.groups_holding(keys):
            held = np.isin(keys.ids[first:end], RowGroup.read(part, path, footer, group).ids)
            hours[first:end][held] |= np.uint32(1 << part.location.hour % 24)
    return hours | _hours_in_rollups(catalog, segment.day, keys)


def _hours_in_rollups(catalog: Catalog, day: int, keys: Keys) -> NDArray[np.uint32]:
    """Of those in which some samples have expired."""
    hours, rollups = np.zeros(len(keys), np.uint32), catalog.manifest(day).rollups
    for file in (file for run in rollups.runs if rollups.irreplaceable_hours(run) for file in run.files):
        footer = Footer.read(file, path := catalog.path_of(file))
        for group, first, end in footer.groups_holding(keys):
            held, offsets, columns = read_keyed_columns(file, path, footer, group, ())
            bits = 1 << numpy_of(columns["ts"], np.int64) // HOUR_MS % 24
            of_held = np.bitwise_or.reduceat(bits, offsets[:-1]) & rollups.expired_hours
            _, own, theirs = np.intersect1d(keys.ids[first:end], held.ids, return_indices=True)
            hours[first:end][own] |= of_held[theirs].astype(np.uint32)
    return hours
