"""Results of rules that are not stored yet, and a reader that shows them beside what is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.units import HOUR_MS
from promlake.model.batch import WriteBatch
from promlake.model.keys import group_fingerprints
from promlake.model.labels import METRIC_NAME, LabelRows, LabelTable
from promlake.model.matchers import MatchOp, Selector, intersect, matching_any, matching_rows
from promlake.model.rows import Assembled, Piece, assemble
from promlake.model.strong_fingerprint import with_twins_joined
from promlake.model.tables import Table
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection
from promlake.storage.read.stored_rollups import Span, Unproved
from promlake.storage.rollups.reading import RollupPiece

PROVISIONAL_NOTE = (
    "Some results of rules are provisional: they were computed while samples were overdue, and may change."
)
PARTIAL_WARNING = (
    "Some results of rules may be incomplete: they were computed while a writer or a file could not be read."
)


class Layer(NamedTuple):
    """What a rule would write at one time. If it `is_partial`, some stored samples could not be read."""

    time_ms: int
    batches: Sequence[WriteBatch]
    is_partial: bool = False

    def has_any(self, selectors: Sequence[Selector]) -> bool:
        labels = (batch.labels_of(np.arange(len(batch.fingerprints))) for batch in self.batches)
        return any(matching_any(LabelTable.from_rows(rows), selectors).any() for rows in labels)


def may_select(selector: Selector, metric: str) -> bool:
    return all(matcher.matches(metric) for matcher in selector if matcher.name == METRIC_NAME)


class ProvisionalResults:
    """Thread-safe. A rule withdraws a layer only after storing it, so look here before opening a reader."""

    def __init__(self) -> None:
        self._by_rule: dict[Hashable, tuple[Sequence[str], Sequence[Layer]]] = {}

    def publish(self, rule: Hashable, metrics: Sequence[str], layers: Sequence[Layer]) -> None:
        if layers:
            self._by_rule[rule] = (metrics, layers)
        else:
            self._by_rule.pop(rule, None)

    def layers_for(self, scans: Sequence[tuple[Selector, int, int]]) -> list[Layer]:
        if not self._by_rule:
            return []
        published = list(self._by_rule.values())
        found: dict[int, Layer] = {}
        for selector, start_ms, end_ms in scans:
            of_name = tuple(each for each in selector if each.name == METRIC_NAME)
            if len(of_name) == 1 and of_name[0].op is MatchOp.EQUAL:
                read = {of_name[0].value}
            else:
                names = sorted({name for metrics, _ in published for name in metrics})
                table = LabelTable.from_dicts([{METRIC_NAME: name} for name in names])
                read = set(itertools.compress(names, matching_rows(table, of_name)))
            for metrics, layers in published:
                if not read.isdisjoint(metrics):
                    found |= {id(layer): layer for layer in layers if start_ms <= layer.time_ms <= end_ms}
        return list(found.values())


class AmendedReader:
    """A reader whose selections are changed. Only this process knows how, so its queries must run here."""

    def __init__(self, reader: Reader, select: Callable[[Sequence[Selector], int, int], Selection]) -> None:
        self._reader = reader
        self.select = select

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)


def amended(reader: Reader, select: Callable[[Sequence[Selector], int, int], Selection]) -> Reader:
    return AmendedReader(reader, select)  # type: ignore[return-value]


def with_layers(reader: Reader, layers: Sequence[Layer]) -> Reader:
    """Where a stored sample and a layer have the same series and time, the stored one wins."""

    def select(selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Selection:
        stored = reader.select(selectors, start_ms, end_ms)
        batches = [batch for each in layers if start_ms <= each.time_ms <= end_ms for batch in each.batches]
        return _LayeredSelection(stored, intersect(selectors, reader.within), batches) if batches else stored

    return amended(reader, select) if layers else reader


def _labels(stored: Selection, batches: Sequence[WriteBatch]) -> LabelRows:
    of_batches = (batch.labels_of(np.arange(len(batch.fingerprints))) for batch in batches)
    return LabelRows.concatenate([stored.labels.to_rows(), *of_batches])


class _LayeredSelection(Selection):
    """The stored series, and then those that only the batches have."""

    def __init__(self, stored: Selection, selectors: Sequence[Selector], batches: list[WriteBatch]) -> None:
        super().__init__()
        self._stored = stored
        # From one interval to the next a rule's series are mostly the same, and then share their arrays.
        distinct = list({id(batch.fingerprints): batch for batch in batches}.values())
        parts = [stored.fingerprints, *(batch.fingerprints for batch in distinct)]
        bounds = offsets_of(np.array([len(part) for part in parts]))
        everyone = with_twins_joined(np.concatenate(parts), lambda rows: _labels(stored, distinct).take(rows))
        groups, firsts = group_fingerprints(everyone)
        new_rows = np.split(firsts, firsts.searchsorted(bounds[1:-1]))[1:]
        found = [
            batch.labels_of(rows - at)
            for batch, rows, at in zip(distinct, new_rows, bounds[1:], strict=False)
        ]
        new_labels = LabelTable.from_rows(LabelRows.concatenate(found))
        is_wanted = matching_any(new_labels, selectors)
        is_kept = np.concatenate([np.ones(len(stored), np.bool_), is_wanted])
        numbers = np.split(np.where(is_kept, np.cumsum(is_kept) - 1, -1)[groups], bounds[1:-1])[1:]
        numbers_of = {id(batch.fingerprints): each for batch, each in zip(distinct, numbers, strict=True)}
        self._fingerprints = everyone[firsts[is_kept]]
        self.labels = LabelTable.concatenate([stored.labels, new_labels.take(np.flatnonzero(is_wanted))])
        pieces: dict[Table, list[Piece]] = {}
        for batch in batches:
            for table, points in batch.points.items():
                targets = numbers_of[id(batch.fingerprints)][points.series]
                rows = np.flatnonzero(targets >= 0)
                if isinstance(points.payload, np.ndarray):
                    cells, payload = points.payload.view(np.int64), None
                else:
                    cells, payload = np.arange(len(points)), points.payload
                if len(rows):
                    piece = Piece(targets[rows], rows, rows + 1, points.ts_ms, cells, payload)
                    pieces.setdefault(table, []).append(piece)
        self._rows = {table: assemble(each, len(self))[0] for table, each in pieces.items()}

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        return self._fingerprints

    def has_rows(self, table: Table) -> bool:
        return table in self._rows or self._stored.has_rows(table)

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        stored = self._stored.estimate_samples(start_ms, end_ms) if table is Table.SAMPLES else 0
        return stored + (len(self._rows[table].ts_ms) if table in self._rows else 0)

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        hours = self._stored.rollup_hours(width_ms, start_ms, end_ms)
        added = self._rows.get(Table.SAMPLES)
        return hours if added is None else np.setdiff1d(hours, added.ts_ms // HOUR_MS)

    def rollup_pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        rows = rows[rows < len(self._stored)]
        return self._stored.rollup_pieces(rows, span, names) if len(rows) else []

    def expired_hours(
        self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        return self._stored.expired_hours(
            start_ms, end_ms, None if rows is None else rows[rows < len(self._stored)]
        )

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        pieces = []
        if (count := min(end, len(self._stored)) - first) > 0:
            rows = self._stored.assembled(table, first, first + count, start_ms, end_ms)
            if len(rows.ts_ms):
                pieces.append(rows.piece(0, count, np.arange(count)))
        if table in self._rows:
            pieces.append(
                self._rows[table].piece(first, end, np.arange(end - first)).between(start_ms, end_ms)
            )
        return assemble(pieces, end - first)[0]
