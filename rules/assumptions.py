"""Reads overdue series under an assumption about the samples that have not come.

An alert that gives the same answer with and without the assumption does not depend on those samples.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from promlake.model.matchers import Selector
from promlake.model.rows import Assembled, assemble
from promlake.model.tables import Table
from promlake.query.engine.provisional import amended
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection
from promlake.storage.read.stored_rollups import Span, Unproved
from promlake.storage.rollups.reading import RollupPiece

from .alike import can_list, one_of
from .last_samples import runs_of
from .lineage import NODE_LABELS, SelectorUse, SharedLabels
from .overdue import Overdue

_MOST_NARROWING_VALUES = 2000


class Assumption(Enum):
    NONE = auto()  # The samples as they are.
    CARRIED = auto()  # Each overdue series is moved forward in time until it is current.
    DROPPED = auto()  # Overdue series do not exist.


def assuming(reader: Reader, assumption: Assumption, overdue: Mapping[Selector, Overdue]) -> Reader:
    def select(selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Selection:
        late = overdue.get(selectors[0])
        if late is None or not (count := late.count_at(end_ms)):
            return reader.select(selectors, start_ms, end_ms)
        spacing_ms = late.spacing_ms[:count]
        shifts_ms = ((end_ms - late.due_ms[:count]) // spacing_ms + 1) * spacing_ms
        stored = reader.select(selectors, start_ms - int(shifts_ms.max()), end_ms)
        _, rows, positions = np.intersect1d(stored.fingerprints[:, 0], late.keys[:count], return_indices=True)
        shift_of_row_ms = np.zeros(len(stored), np.int64)
        shift_of_row_ms[rows] = shifts_ms[positions]
        return _AssumedSelection(stored, shift_of_row_ms, assumption)

    return reader if assumption is Assumption.NONE else amended(reader, select)


def feeding(reader: Reader, uses: Iterable[SelectorUse], results: Collection[Mapping[str, str]]) -> Reader:
    """Leaves out the nodes that cannot feed these results. Any other result may then be wrong."""
    shared: dict[Selector, SharedLabels] = {}
    for use in uses:
        shared[use.selector.matchers] = shared.get(use.selector.matchers, use.shared) & use.shared
    filters = []
    for name in NODE_LABELS:
        values = {labels.get(name, "") for labels in results}
        if any(values) and len(values) <= _MOST_NARROWING_VALUES and all(map(can_list, values)):
            filters.append(one_of(name, values))

    def select(selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Selection:
        if (labels := shared.get(selectors[0])) is not None:
            selectors = [(*selectors[0], *(each for each in filters if labels.keeps(each.name)))]
        return reader.select(selectors, start_ms, end_ms)

    return amended(reader, select) if filters else reader


class _AssumedSelection(Selection):
    """A series that is not overdue has a shift of 0."""

    def __init__(self, stored: Selection, shifts_ms: NDArray[np.int64], assumption: Assumption) -> None:
        super().__init__()
        self.labels = stored.labels
        self._stored, self._shifts_ms, self._assumption = stored, shifts_ms, assumption

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        return self._stored.fingerprints

    def has_rows(self, table: Table) -> bool:
        return self._stored.has_rows(table)

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        return self._stored.estimate_samples(start_ms, end_ms) if table is Table.SAMPLES else 0

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        return self._stored.rollup_hours(width_ms, start_ms, end_ms)

    def rollup_pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        if self._shifts_ms[rows].any():
            return super().rollup_pieces(rows, span, names)
        return self._stored.rollup_pieces(rows, span, names)

    def expired_hours(
        self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        return self._stored.expired_hours(start_ms, end_ms, rows)

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        shifts_ms = self._shifts_ms[first:end]
        rows = self._stored.assembled(table, first, end, start_ms, end_ms)
        if not shifts_ms.any():
            return rows
        whole = rows.between(start_ms, end_ms)
        pieces = [whole._replace(ends=np.where(shifts_ms > 0, whole.starts, whole.ends))]
        for low, high in runs_of(np.flatnonzero(shifts_ms)) if self._assumption is Assumption.CARRIED else ():
            shifts = shifts_ms[low:high]
            old = self._stored.assembled(
                table, first + low, first + high, start_ms - int(shifts.max()), end_ms
            )
            moved = old._replace(ts_ms=old.ts_ms + shifts.repeat(np.diff(old.offsets)))
            piece = moved.piece(0, high - low, np.arange(low, high)).between(start_ms, end_ms)
            pieces.append(piece._replace(ends=np.where(shifts > 0, piece.ends, piece.starts)))
        return assemble([piece for piece in pieces if len(piece.ts_ms)], end - first)[0]
