"""Gives rows that only a returning disk has the ids that the bucket has meanwhile given their series.

Each step can be repeated, as long as the disk's own series are still there to say what its ids mean.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS, MIN_TIME_MS, now_ms
from promlake.model.keys import Keys
from promlake.model.labels import LabelColumn
from promlake.model.rows import Assembled, assemble
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.damage import DamageLog
from promlake.storage.index.segment import Segment
from promlake.storage.parquet.part_writer import PartWriter
from promlake.storage.parquet.parts import Footer, Part, read_keyed
from promlake.storage.wal.log import DamagedRecord, LogWriter, TornTail, log_files, opened_log, read_log
from promlake.storage.wal.records import PointsRecord, Record, Registration

# This many rows are sorted in memory, and become one run for the compactor.
RUN_ROWS = 4_000_000


class Renumbering(NamedTuple):
    """On this day, each of the sorted `old` ids becomes its `new` one."""

    day: int
    old: NDArray[np.int64]
    new: NDArray[np.int64]

    @classmethod
    def between(
        cls, day: int, own: Sequence[Segment | Registration], published: Sequence[Segment]
    ) -> "Renumbering":
        ids = np.concatenate([series.ids for series in own])
        fingerprints = np.concatenate([series.fingerprints for series in own])
        found, is_published = np.full(len(ids), -1, np.int64), np.zeros(len(ids), np.bool_)
        for segment in published:
            segment.look_up(fingerprints, found)
            is_published |= np.isin(ids, segment.ids)
        clashes = (found >= 0) & ~is_published
        old, firsts = np.unique(ids[clashes], return_index=True)
        return cls(day, old, found[clashes][firsts])

    def of(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if not len(self.old):
            return ids
        places = np.minimum(self.old.searchsorted(ids), len(self.old) - 1)
        return np.where(self.old[places] == ids, self.new[places], ids)


def logged_series(log: Path) -> list[Registration]:
    with opened_log(log) as files:
        return [item for file in files for item in read_log(file) if isinstance(item, Registration)]


def renumber_rows(catalog: Catalog, renumbering: Renumbering) -> None:
    """Those of the recent files and the log. All sealed files are the bucket's."""
    for part in catalog.manifest(renumbering.day).all_parts():
        if not part.location.is_sealed:
            with suppress(DamagedFileError):  # That is recorded.
                _renumber_part(catalog, part, renumbering)
    # Newest first: a series is logged before its rows, and must keep its old id for as long as they do.
    for path in reversed(log_files(catalog.layout.log)):
        _renumber_log(catalog, path, renumbering)


def _renumber_part(catalog: Catalog, part: Part, renumbering: Renumbering) -> None:
    with catalog.staging(renumbering.day) as staged:
        written = []
        for groups in _batches_of(catalog, part):
            writer = PartWriter(part.location, staged)
            try:
                writer.add(*_in_new_order(groups, renumbering))
                written += writer.finish()
            finally:
                writer.abandon()
        catalog.replace_recent(renumbering.day, staged, written, [part])


def _batches_of(catalog: Catalog, part: Part) -> Iterator[list[tuple[Keys, Assembled]]]:
    footer = catalog.read_part(part, lambda path: Footer.read(part, path))

    def read(group: int) -> tuple[Keys, Assembled]:
        return catalog.read_part(part, lambda path: read_keyed(part, path, footer, group))

    groups, size = range(len(footer.row_counts)), max(RUN_ROWS // max(footer.row_counts), 1)
    for first in groups[::size]:
        yield list(map(read, groups[first : first + size]))


def _in_new_order(
    groups: Sequence[tuple[Keys, Assembled]], renumbering: Renumbering
) -> tuple[Keys, Assembled]:
    metrics = LabelColumn.concatenate([keys.metrics for keys, _ in groups])
    ids = renumbering.of(np.concatenate([keys.ids for keys, _ in groups]))
    order = np.lexsort((ids, metrics.codes))
    # A part may have a series under both ids.
    is_first, targets = np.diff(ids[order], prepend=-1) != 0, np.empty_like(order)
    targets[order], firsts = np.cumsum(is_first) - 1, order[is_first]
    of_groups = np.split(targets, np.cumsum([len(keys) for keys, _ in groups])[:-1])
    pieces = [rows.piece(0, len(own), own) for (_, rows), own in zip(groups, of_groups, strict=True)]
    return Keys(metrics, ids).take(firsts), assemble(pieces, len(firsts))[0]


def _renumber_log(catalog: Catalog, path: Path, renumbering: Renumbering) -> None:
    with path.open("rb") as file:
        items = list(read_log(file))
    if damaged := [item for item in items if isinstance(item, DamagedRecord)]:
        _keep_evidence(catalog.damage, path, damaged)
    with catalog.staging(renumbering.day) as staged:
        log = LogWriter(staged)
        try:
            intact = (item for item in items if not isinstance(item, DamagedRecord | TornTail))
            log.append([_renumbered(record, renumbering) for record in intact])
        finally:
            log.close()
        durable.move(log.path, path)


def _keep_evidence(damage: DamageLog, path: Path, damaged: Sequence[DamagedRecord]) -> None:
    """Recovery would do this, but the file that it gets no longer shows the damage."""
    spans_ms = [record.span_ms or (MIN_TIME_MS, now_ms()) for record in damaged]
    starts_ms, ends_ms = zip(*([span for span in spans_ms if span[0] <= span[1]] or spans_ms), strict=True)
    damage.record(path, f"has {len(damaged)} damaged record(s)", (min(starts_ms), max(ends_ms)))
    if not (aside := damage.aside(path)).exists():
        durable.link_or_copy(path, aside)
        durable.sync(aside.parent)


def _renumbered(record: Record, renumbering: Renumbering) -> Record:
    if isinstance(record, PointsRecord):
        is_of_day = record.ts_ms // DAY_MS == renumbering.day
        return replace(record, ids=np.where(is_of_day, renumbering.of(record.ids), record.ids))
    if isinstance(record, Registration) and record.day == renumbering.day:
        return replace(record, ids=renumbering.of(record.ids))
    return record
