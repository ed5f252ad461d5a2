"""Series from several writers, each once, with their rows merged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.lazy import lazy
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.keys import group_fingerprints, unite
from promlake.model.labels import LabelColumn, LabelTable
from promlake.model.rows import Assembled, Piece, assemble, erase
from promlake.model.strong_fingerprint import with_twins_joined
from promlake.model.tables import Table
from promlake.storage.catalog.policy import deleted_series
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.read.lives import Lives
from promlake.storage.read.scanner import Scanner
from promlake.storage.read.selection import Selection
from promlake.storage.read.series_keys import SeriesKeys
from promlake.storage.read.stored_rollups import NO_HOURS, Span, StoredRollups, Unproved
from promlake.storage.rollups.reading import RollupPiece

from .following import filling_gaps
from .merged_rollups import MergedRollups, WriterRollups
from .time_slices import FoundSeries, TimeSlice


class WriterSeries(NamedTuple):
    """What one writer has for a selection. `scanner` reads its rollups, which lack the `open_hours`."""

    found: Sequence[tuple[TimeSlice, FoundSeries]]
    tombstones: Sequence[Tombstone]
    scanner: Scanner
    open_hours: Sequence[int]


class _SliceSeries:
    def __init__(self, time_slice: TimeSlice, found: FoundSeries, series_of_key: NDArray[np.int64]) -> None:
        """A key that belongs to no selected series has -1."""
        self.time_slice, self.found = time_slice, found
        self.series_of_key = series_of_key
        self.keys = SeriesKeys(found.keys, series_of_key)
        self.used_share = float(np.mean(series_of_key >= 0))

    def pieces(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> list[Piece]:
        if (span_ms := self.time_slice.clip(start_ms, end_ms)) is None:
            return []
        keys, targets = self.keys.of(rows)
        return self.found.rows.pieces(table, keys, targets, *span_ms) if len(keys) else []


@dataclass(eq=False)
class _WriterSource:
    """One writer's rows for the series that have these `labels`."""

    slices: list[_SliceSeries]
    share: WriterSeries
    labels: LabelTable

    def assembled(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        pieces = [piece for each in self.slices for piece in each.pieces(table, rows, start_ms, end_ms)]
        found, _ = assemble(pieces, len(rows))
        for tombstone, erased in self._deleted:
            if erased[rows].any():
                found = erase(found, erased[rows], tombstone.start_ms, tombstone.end_ms)
        return found

    def rollups(self, group: int) -> WriterRollups:
        keys, places = unite([each.found.keys for each in self.slices])
        series, has = np.empty(len(keys), np.int64), np.zeros(self.labels.size + 1, np.bool_)
        for each, positions in zip(self.slices, places, strict=True):
            series[positions] = each.series_of_key
        has[series] = True
        scanner, opened = self.share.scanner, self.share.open_hours
        stored = StoredRollups(
            scanner, self.labels, SeriesKeys(keys, series), self._deleted, self._lives, opened
        )
        return WriterRollups(stored, has[:-1], group)

    def _lives(self) -> Lives:
        shares = ((each.found.lives(), each.series_of_key) for each in self.slices)
        return Lives.of_series(self.labels.size, shares)

    @lazy
    def _deleted(self) -> list[tuple[Tombstone, NDArray[np.bool_]]]:
        return [(tombstone, deleted_series(tombstone, self.labels)) for tombstone in self.share.tombstones]


class MergedSelection(Selection):
    """`groups` holds each HA pair's shares, or a lone writer's. An earlier one wins a timestamp."""

    def __init__(
        self,
        groups: Sequence[Sequence[WriterSeries]],
        span_ms: tuple[int, int],
        note_demand: Callable[[Iterable[str], int], None],
        limit: int | None = None,
        wanted: NDArray[np.uint64] | None = None,
    ) -> None:
        super().__init__()
        self._groups, self._span_ms, self._note_demand = groups, span_ms, note_demand
        found = [found for group in groups for share in group for _, found in share.found]
        # A wanted series that nobody has takes the last labels, which are none.
        whole = LabelTable.concatenate([*(each.labels for each in found), LabelTable.from_columns(1, {})])
        key_count, asked = whole.size - 1, np.empty((0, 2), np.uint64) if wanted is None else wanted
        given = np.concatenate([*(each.fingerprints for each in found), asked])
        joined = with_twins_joined(given, lambda keys: whole.view(keys).to_rows(), len(asked))
        everyone = joined[:key_count]
        if wanted is None:
            series_of_key, origins = _number_series(everyone, found, limit)
            self._fingerprints = everyone[origins]
        else:
            series_of_key, origins = _find_series(everyone, joined[key_count:])
            self._fingerprints = wanted
        self.is_present = origins < key_count
        self.labels = whole.view(origins)
        numbers = iter(np.split(series_of_key, np.cumsum([len(each.keys) for each in found], dtype=np.int64)))

        def source_of(share: WriterSeries) -> _WriterSource:
            slices = [_SliceSeries(*pair, next(numbers)) for pair in share.found]
            return _WriterSource(slices, share, self.labels)

        self._sources = [[source_of(share) for share in group] for group in groups]

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        return self._fingerprints

    def lowest_ids(self) -> NDArray[np.int64]:
        """Of each series, at any writer."""
        ids = np.full(len(self), np.iinfo(np.int64).max)
        for each, _ in self._slices_within(*self._span_ms):
            np.minimum(ids, each.keys.lowest_ids(len(self)), out=ids)
        return ids

    def only(self, fingerprints: NDArray[np.uint64]) -> "MergedSelection":
        """Exactly these series, which must differ, in this order. One that is not here has no rows."""
        return MergedSelection(self._groups, self._span_ms, self._note_demand, wanted=fingerprints)

    def has_rows(self, table: Table) -> bool:
        return any(
            each.found.rows.might_hold(table, each.found.keys, *span_ms)
            for each, span_ms in self._slices_within(*self._span_ms)
        )

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        return self.assembled_of(table, np.arange(first, end), start_ms, end_ms)

    def assembled_of(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        everyone = np.arange(len(rows))
        parts: list[Assembled] = []
        for group in self._sources if len(rows) and start_ms <= end_ms else ():
            # A pair is read beyond the range, so that its edges are judged like its middle.
            margin_ms = LONGEST_SPACING_MS * (len(group) > 1)
            wide_ms = (start_ms - margin_ms, end_ms + margin_ms)
            kept, *others = (writer.assembled(table, rows, *wide_ms) for writer in group)
            for other in others:
                # Exemplars are events, so one that is near the first writer's is no copy of it.
                added = other if table is Table.EXEMPLARS else filling_gaps(kept, other)
                kept = _merge([kept, added], everyone)
            parts.append(assemble([kept.between(start_ms, end_ms)], len(rows))[0] if margin_ms else kept)
        return _merge(parts, everyone)

    @lazy
    def lives(self) -> Lives:
        everyone = np.arange(len(self))
        return Lives.of_series(len(self), ((each.stored.lives, everyone) for each in self._rollups.writers))

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        return self._rollups.hours(width_ms, start_ms, end_ms)

    def rollup_pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        return self._rollups.pieces(rows, span, names)

    def expired_hours(
        self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        may_have = any(each.found.may_use_rollups for each, _ in self._slices_within(start_ms, end_ms))
        return self._rollups.expired_hours(start_ms, end_ms, rows) if may_have else NO_HOURS

    def want_five_minute_rollups(self, start_ms: int) -> None:
        metrics = {name for writer in self._rollups.writers for name in writer.stored.metrics}
        self._note_demand(sorted(metrics), start_ms)

    @lazy
    def _rollups(self) -> MergedRollups:
        sources = [(number, writer) for number, group in enumerate(self._sources) for writer in group]
        return MergedRollups([writer.rollups(number) for number, writer in sources if writer.slices])

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        """Both writers of a pair are read, so both count."""
        return sum(
            each.found.rows.estimate_rows(table, each.found.keys, *span_ms) * each.used_share
            for each, span_ms in self._slices_within(start_ms, end_ms)
        )

    def _slices_within(self, start_ms: int, end_ms: int) -> Iterator[tuple[_SliceSeries, tuple[int, int]]]:
        slices = (each for group in self._sources for writer in group for each in writer.slices)
        return ((each, span_ms) for each in slices if (span_ms := each.time_slice.clip(start_ms, end_ms)))


def _number_series(
    fingerprints: NDArray[np.uint64], found: Sequence[FoundSeries], limit: int | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each key's series, and each series' first key. Within a metric, series keep their writer's order."""
    if not found:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    groups, firsts = group_fingerprints(fingerprints)
    metrics = LabelColumn.concatenate([each.keys.metrics for each in found]).codes
    order = np.argsort(metrics[firsts], kind="stable")[:limit]
    numbers = np.full(len(firsts), -1, np.int64)
    numbers[order] = np.arange(len(order))
    return numbers[groups], firsts[order]


def _find_series(
    fingerprints: NDArray[np.uint64], wanted: NDArray[np.uint64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    groups = group_fingerprints(np.concatenate([wanted, fingerprints]))[0][len(wanted) :]
    keys = np.flatnonzero(groups < len(wanted))
    origins = np.full(len(wanted), len(fingerprints), np.int64)
    origins[groups[keys]] = keys
    return np.where(groups < len(wanted), groups, -1), origins


def _merge(parts: Sequence[Assembled], everyone: NDArray[np.int64]) -> Assembled:
    filled = [rows for rows in parts if len(rows.ts_ms)]
    if len(filled) == 1:
        return filled[0]
    return assemble([rows.piece(0, len(everyone), everyone) for rows in filled], len(everyone))[0]
