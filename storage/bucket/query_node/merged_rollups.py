"""The rollups of several writers, as one store's."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import consecutive_ranges, offsets_of
from promlake.common.lazy import lazy
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.rollups import Rollups
from promlake.storage.read.stored_rollups import NO_HOURS, Span, StoredRollups, Unproved
from promlake.storage.rollups.reading import RollupPiece, join, series_of_rows

from . import shared_hours
from .shared_hours import Extents, Matrix

Numbers = NDArray[np.int64]

_SERIES_PROBED = 8
# For each writer: rows as they are read and joined, their extents, and what is worked out from those.
_PROOF_BYTES_AN_HOUR = 160


class WriterRollups(NamedTuple):
    """`has` marks the series that the writer has. The writers of an HA pair have the same `group`."""

    stored: StoredRollups
    has: NDArray[np.bool_]
    group: int

    def lacking_hours(self, width_ms: int, start_ms: int, end_ms: int) -> Numbers:
        """Those in which it may have samples that its rollups do not stand for."""
        busy = self.stored.busy_hours(start_ms, end_ms)
        if width_ms != HOUR_MS:  # These are only built for the metrics that it has.
            lives = self.stored.lives
            busy = busy[(lives.first_hours.min() <= busy) & (busy <= lives.last_hours.max())]
        return np.setdiff1d(busy, self.stored.hours(width_ms, start_ms, end_ms))

    def pieces(
        self, rows: Numbers, wanted: NDArray[np.bool_], span: Span, names: tuple[str, ...]
    ) -> list[RollupPiece | Unproved]:
        """Of the `wanted` among the rows. Its lacking hours are unproved."""
        if not len(positions := np.flatnonzero(wanted & self.has[rows])):
            return []
        pieces: list[RollupPiece | Unproved] = []
        for first, end in consecutive_ranges(self.stored.hours(*span)):
            pieces += self.stored.pieces(rows[positions], Span(span[0], *_clipped(span, first, end)), names)
        for first, end in consecutive_ranges(self.lacking_hours(*span)):
            pieces.append(Unproved(np.arange(len(positions)), *_clipped(span, first, end)))
        return _retargeted(pieces, positions)


class _Verdict(NamedTuple):
    """By series and hour. `kept` has a matrix for each of `writers`."""

    writers: list[WriterRollups]
    kept: list[Matrix]
    unproved: Matrix


class MergedRollups:
    """`writers` are in the order in which they win a timestamp, and each has some series."""

    def __init__(self, writers: Sequence[WriterRollups]) -> None:
        self.writers = writers

    def hours(self, width_ms: int, start_ms: int, end_ms: int) -> Numbers:
        held = _union([writer.stored.hours(width_ms, start_ms, end_ms) for writer in self.writers])
        if len(self.writers) < 2 or not len(held):
            return held
        lacking = _union([writer.lacking_hours(width_ms, start_ms, end_ms) for writer in self.writers])
        good = np.setdiff1d(held, lacking)
        if len(good) and self._are_mostly_unproved(int(good[len(good) // 2]) // 24):
            good = NO_HOURS
        expired = self.expired_hours(start_ms, end_ms, None)
        return np.union1d(good, expired) if width_ms == HOUR_MS else np.setdiff1d(good, expired)

    def expired_hours(self, start_ms: int, end_ms: int, rows: Numbers | None) -> Numbers:
        return _union([writer.stored.expired_hours(start_ms, end_ms, rows) for writer in self.writers])

    def pieces(self, rows: Numbers, span: Span, names: tuple[str, ...]) -> list[RollupPiece | Unproved]:
        is_shared = self._is_shared[rows]
        pieces = [piece for writer in self.writers for piece in writer.pieces(rows, ~is_shared, span, names)]
        if len(positions := np.flatnonzero(is_shared)):
            pieces += _retargeted(list(self._shared_pieces(rows[positions], span, names)), positions)
        return pieces

    @lazy
    def _is_shared(self) -> NDArray[np.bool_]:
        return np.add.reduce([writer.has for writer in self.writers], dtype=np.int32) > 1

    def _are_mostly_unproved(self, day: int) -> bool:
        """As when unpaired writers are sent the same samples. Then those are read, and must be priced."""
        if 2 * len(shared := np.flatnonzero(self._is_shared)) < len(self._is_shared):
            return False
        alive = np.intersect1d(
            shared, _union([w.stored.lives.rows_between(*_times_of(day)) for w in self.writers]), True
        )
        if not len(alive):
            return False
        rows = np.ascontiguousarray(alive[:: -(-len(alive) // _SERIES_PROBED)])
        writers, extents, _ = self._extents(rows, day * 24, 24)
        kept, unproved = shared_hours.prove(_grouped(writers, extents))
        return bool(2 * np.count_nonzero(unproved) > np.count_nonzero(np.logical_or.reduce(kept)))

    def _shared_pieces(
        self, rows: Numbers, span: Span, names: tuple[str, ...]
    ) -> Iterator[RollupPiece | Unproved]:
        first_hour = span.start_ms // HOUR_MS
        writers, kept, unproved = self._judge(rows, first_hour, span.end_ms // HOUR_MS - first_hour + 1)
        found = []
        for writer, is_kept in zip(writers, kept, strict=True):
            if is_kept.any():
                pieces = writer.pieces(rows, np.logical_or.reduce(is_kept, axis=1), span, names)
                found.append((_joined(pieces, names, first_hour, unproved), is_kept))
        for rollups, is_kept in found:
            yield _in_hours(rollups, first_hour, is_kept & ~unproved)
        yield from _as_spans(unproved, span)

    def _judge(self, rows: Numbers, first_hour: int, hours: int) -> _Verdict:
        writers, extents, unknown = self._extents(rows, first_hour, hours)
        kept, unproved = shared_hours.prove(_grouped(writers, extents))
        unproved |= unknown[:, 1:-1]
        if len({writer.group for writer in writers}) < len(writers):
            unproved |= unknown[:, :-2] | unknown[:, 2:]
        if (is_past_proof := unproved & _expired(writers, rows, first_hour, hours)).any():
            fullest = shared_hours.choose_fullest(extents)
            kept = [np.where(is_past_proof, *pair) for pair in zip(fullest, kept, strict=True)]
            unproved &= ~is_past_proof
        return _Verdict(writers, kept, unproved)

    def _extents(
        self, rows: Numbers, first_hour: int, hours: int
    ) -> tuple[list[WriterRollups], list[Extents], Matrix]:
        """Of each writer that has some of the series, with an hour more at each end; and unknown cells."""
        first_hour, hours = first_hour - 1, hours + 2
        span = Span(HOUR_MS, first_hour * HOUR_MS, (first_hour + hours) * HOUR_MS - 1)
        writers = [writer for writer in self.writers if writer.has[rows].any()]
        extents, unknown = [], np.zeros((len(rows), hours), np.bool_)
        with work.holding(_PROOF_BYTES_AN_HOUR * len(writers) * unknown.size):
            for writer in writers:
                pieces = writer.pieces(rows, writer.has[rows], span, shared_hours.COLUMNS)
                rollups = _joined(pieces, shared_hours.COLUMNS, first_hour, unknown)
                extents.append(Extents.of(rollups, first_hour, hours))
        return writers, extents, unknown


def _union(hours: Sequence[Numbers]) -> Numbers:
    return functools.reduce(np.union1d, hours) if hours else NO_HOURS


def _times_of(day: int) -> tuple[int, int]:
    return day * DAY_MS, (day + 1) * DAY_MS - 1


def _grouped(writers: Sequence[WriterRollups], extents: Sequence[Extents]) -> list[list[Extents]]:
    pairs = itertools.groupby(zip(writers, extents, strict=True), lambda pair: pair[0].group)
    return [[own for _, own in group] for _, group in pairs]


def _retargeted(pieces: list[RollupPiece | Unproved], positions: Numbers) -> list[RollupPiece | Unproved]:
    return [piece._replace(targets=positions[piece.targets]) for piece in pieces]


def _joined(
    pieces: Sequence[RollupPiece | Unproved], names: tuple[str, ...], first_hour: int, unproved: Matrix
) -> Rollups:
    """Marks in `unproved` what the pieces leave out."""
    for targets, start_ms, end_ms in (piece for piece in pieces if isinstance(piece, Unproved)):
        unproved[targets, start_ms // HOUR_MS - first_hour : end_ms // HOUR_MS - first_hour + 1] = True
    return join([piece for piece in pieces if isinstance(piece, RollupPiece)], len(unproved), names)


def _in_hours(rollups: Rollups, first_hour: int, wanted: Matrix) -> RollupPiece:
    offsets, ts_ms, columns = rollups
    if (
        not wanted.all()
        and not (kept := wanted[series_of_rows(offsets), ts_ms // HOUR_MS - first_hour]).all()
    ):
        offsets, ts_ms = offsets_of(kept)[offsets], ts_ms[kept]
        columns = {name: column[kept] for name, column in columns.items()}
    return RollupPiece(np.arange(len(wanted)), offsets[:-1], offsets[1:], ts_ms, columns)


def _as_spans(unproved: Matrix, span: Span) -> Iterator[Unproved]:
    """Consecutive hours with the same series make one."""
    edges = np.flatnonzero((unproved[:, 1:] != unproved[:, :-1]).any(axis=0)) + 1
    hour = span.start_ms // HOUR_MS
    for first, end in itertools.pairwise([0, *edges.tolist(), unproved.shape[1]]):
        if len(targets := np.flatnonzero(unproved[:, first])):
            yield Unproved(targets, *_clipped(span, hour + first, hour + end))


def _clipped(span: Span, first_hour: int, end_hour: int) -> tuple[int, int]:
    return max(first_hour * HOUR_MS, span.start_ms), min(end_hour * HOUR_MS - 1, span.end_ms)


def _expired(writers: Sequence[WriterRollups], rows: Numbers, first_hour: int, count: int) -> Matrix:
    expired, hours = np.zeros((len(rows), count), np.bool_), np.arange(first_hour, first_hour + count)
    for writer in writers:
        for marks, gone in writer.stored.expiries(first_hour * HOUR_MS, (first_hour + count) * HOUR_MS - 1):
            expired |= np.outer((marks & writer.has)[rows], np.isin(hours, gone))
    return expired
