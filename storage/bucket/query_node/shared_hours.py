"""Whose rollups stand for an hour of a series that several writers have.

Its samples would be merged by the rule in model/ha_rule.py. An hour's first and last times and its extreme
gaps usually prove that the rule keeps all of one writer's samples, or none. All matrices have a row for each
series and a column for each hour. The first and last hours are only there to judge their neighbours.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import I64, MutI64x2D, kernel
from promlake.common.units import HOUR_MS
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.rollups import Rollups

COLUMNS = ("count", "span_ms", "shortest_gap_ms", "longest_gap_ms")
Matrix = NDArray[np.bool_]

_NEVER_MS = 1 << 61
_BEFORE, _OWN, _AFTER = np.s_[:, :-2], np.s_[:, 1:-1], np.s_[:, 2:]


class Extents(NamedTuple):
    """One writer's samples, stale markers included. An hour without any starts and ends infinitely far."""

    counts: NDArray[np.int64]
    first_ms: NDArray[np.int64]
    last_ms: NDArray[np.int64]
    shortest_gap_ms: NDArray[np.int64]
    longest_gap_ms: NDArray[np.int64]

    @classmethod
    def of(cls, rollups: Rollups, first_hour: int, hours: int) -> "Extents":
        offsets, ts_ms, columns = rollups
        empty = np.array([0, _NEVER_MS, -_NEVER_MS, _NEVER_MS, 0])
        out = empty.repeat((len(offsets) - 1) * hours).reshape(len(empty), -1)
        counts, spans_ms, shortest_ms, longest_ms = (columns[name] for name in COLUMNS)
        _gather(offsets, ts_ms, counts, spans_ms, shortest_ms, longest_ms, first_hour, hours, out)
        return cls(*out.reshape(len(empty), -1, hours))

    @property
    def is_filled(self) -> Matrix:
        return self.counts[_OWN] > 0

    def are_all_twins_of(self, first: "Extents") -> Matrix:
        """Every sample has one of `first`'s nearer than its spacing."""
        start_ms, end_ms = self.first_ms[_OWN], self.last_ms[_OWN]
        edge_gaps_ms = np.minimum(start_ms - self.last_ms[_BEFORE], self.first_ms[_AFTER] - end_ms)
        spacing_ms = np.minimum(np.minimum(self.shortest_gap_ms[_OWN], edge_gaps_ms), LONGEST_SPACING_MS)
        from_ms, to_ms = first.first_ms[_OWN], first.last_ms[_OWN]
        return (
            first.is_filled
            & (first.longest_gap_ms[_OWN] < 2 * spacing_ms)
            & ((from_ms - start_ms < spacing_ms) | (from_ms - first.last_ms[_BEFORE] < 2 * spacing_ms))
            & ((end_ms - to_ms < spacing_ms) | (first.first_ms[_AFTER] - to_ms < 2 * spacing_ms))
        )

    def are_far_from(self, other: "Extents") -> Matrix:
        return (
            ~other.is_filled
            & (self.first_ms[_OWN] - other.last_ms[_BEFORE] >= LONGEST_SPACING_MS)
            & (other.first_ms[_AFTER] - self.last_ms[_OWN] >= LONGEST_SPACING_MS)
        )

    def overlap(self, other: "Extents") -> Matrix:
        return ((self.first_ms <= other.last_ms) & (other.first_ms <= self.last_ms))[_OWN]

    def have_the_times_of(self, other: "Extents") -> Matrix:
        """Only evenly spaced samples can show that."""
        is_same = np.logical_and.reduce([own == theirs for own, theirs in zip(self, other, strict=True)])
        return (is_same & (self.shortest_gap_ms >= self.longest_gap_ms))[_OWN]


def prove(groups: Sequence[Sequence[Extents]]) -> tuple[list[Matrix], Matrix]:
    """For each writer of each group, the hours that are kept whole; and those that need the samples."""
    kept: list[tuple[Extents, Matrix]] = []
    unproved = np.zeros_like(groups[0][0].is_filled)
    for group in groups:
        of_other_groups = kept.copy()
        for position, writer in enumerate(group):
            is_kept = writer.is_filled
            if position:
                is_kept &= ~writer.are_all_twins_of(group[0])
            for partner in group[:position] if is_kept.any() else ():
                unproved |= is_kept & ~writer.are_far_from(partner)
            for other, is_other_kept in of_other_groups:
                if (clashes := is_kept & is_other_kept & writer.overlap(other)).any():
                    is_kept &= ~(clashes & writer.have_the_times_of(other))
                    unproved |= clashes & is_kept
            kept.append((writer, is_kept))
    return [is_kept for _, is_kept in kept], unproved


def choose_fullest(writers: Sequence[Extents]) -> list[Matrix]:
    """Where samples are gone: of overlapping hours, the earlier writer's, unless it is two samples short."""
    kept = [writer.is_filled for writer in writers]
    for (i, earlier), (j, later) in itertools.combinations(enumerate(writers), 2):
        clashes = kept[i] & kept[j] & earlier.overlap(later)
        later_wins = later.counts[_OWN] > earlier.counts[_OWN] + 1
        kept[i] &= ~(clashes & later_wins)
        kept[j] &= ~(clashes & ~later_wins)
    return kept


@kernel
def _gather(
    offsets: I64,
    ts_ms: I64,
    counts: I64,
    spans_ms: I64,
    shortest_gaps_ms: I64,
    longest_gaps_ms: I64,
    first_hour: int,
    hours: int,
    out: MutI64x2D,
) -> None:
    """`out` has a row for each field of `Extents`. An hour can have several runs."""
    for series in range(len(offsets) - 1):
        for run in range(offsets[series], offsets[series + 1]):
            at, first_ms = series * hours + ts_ms[run] // HOUR_MS - first_hour, ts_ms[run] - spans_ms[run]
            if out[0, at]:
                out[3, at] = min(out[3, at], first_ms - out[2, at])
                out[4, at] = max(out[4, at], first_ms - out[2, at])
            if counts[run] > 1:
                out[3, at] = min(out[3, at], shortest_gaps_ms[run])
                out[4, at] = max(out[4, at], longest_gaps_ms[run])
            out[0, at] += max(counts[run], 1)
            out[1, at], out[2, at] = min(out[1, at], first_ms), ts_ms[run]
