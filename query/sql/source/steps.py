"""Follows counters from block to block. They come in time order, so each series' last sample will do."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import F64, I64, MutF64, MutF64x2D, MutI64, MutI64x2D, kernel
from promlake.model.keys import group_fingerprints
from promlake.model.labels import LabelTable
from promlake.model.strong_fingerprint import with_twins_joined
from promlake.storage.read.selection import Selection

# What is kept for each series, and the copies made when more are added.
BYTES_A_SERIES = 128
# A sum that is this many times a value keeps too few of its digits.
_SWAMPING = 2.0**20


class Steps(NamedTuple):
    """From the sample before each run of samples to its first. `gap_ms` is 0 where there was none.

    Positions rise by one from sample to sample, but by two around a value that is not finite.
    `lost` is the sum so far of the values that were followed by a lower one. Where it would swamp the next
    such value, it starts anew, and the position also rises by two.
    """

    gap_ms: NDArray[np.int64]
    rise: NDArray[np.float64]
    position: NDArray[np.int64]
    lost: NDArray[np.float64]


class Ends(NamedTuple):
    """The first or the last sample of each run."""

    ts_ms: NDArray[np.int64]
    values: NDArray[np.float64]


class Counters:
    def __init__(self) -> None:
        self._fingerprints = np.empty((0, 2), np.uint64)
        self._integers = np.empty((0, 2), np.int64)  # The last sample's time and position.
        self._floats = np.empty((0, 2))  # Its value, and what was lost.
        # The series that were last asked for, by number and by label.
        self._latest = np.empty(0, np.int64), LabelTable.from_columns(0, {})

    def __len__(self) -> int:
        return len(self._fingerprints)

    def numbers_of(self, selection: Selection) -> NDArray[np.int64]:
        """A series keeps its number, whatever its id on each date, and if its twin takes over from it."""
        latest, labels = self._latest
        both = np.concatenate([self._fingerprints[latest], selection.fingerprints])
        both = with_twins_joined(
            both, lambda rows: LabelTable.concatenate([labels, selection.labels]).view(rows).to_rows()
        )
        self._fingerprints[latest] = both[: len(latest)]
        known, everyone = len(self), np.concatenate([self._fingerprints, both[len(latest) :]])
        numbers, firsts = group_fingerprints(everyone)
        self._fingerprints, more = everyone[firsts], ((0, len(firsts) - known), (0, 0))
        self._integers, self._floats = np.pad(self._integers, more), np.pad(self._floats, more)
        self._latest = numbers[known:], selection.labels
        return numbers[known:]

    def follow(
        self, numbers: NDArray[np.int64], offsets: NDArray[np.int64], first: Ends, last: Ends
    ) -> Steps:
        """The series `numbers[i]` has the runs `offsets[i]:offsets[i + 1]`."""
        size = len(first.ts_ms)
        steps = Steps(np.empty(size, np.int64), np.empty(size), np.empty(size, np.int64), np.empty(size))
        _follow(numbers, offsets, *first, *last, self._integers, self._floats, *steps)
        return steps


@kernel
def _follow(
    numbers: I64,
    offsets: I64,
    first_ms: I64,
    firsts: F64,
    last_ms: I64,
    lasts: F64,
    integers: MutI64x2D,
    floats: MutF64x2D,
    gaps_ms: MutI64,
    rises: MutF64,
    positions: MutI64,
    losses: MutF64,
) -> None:
    for series in range(len(numbers)):
        kept = numbers[series]
        before_ms, position, before, lost = (
            integers[kept, 0],
            integers[kept, 1],
            floats[kept, 0],
            floats[kept, 1],
        )
        for run in range(offsets[series], offsets[series + 1]):
            value = firsts[run]
            if position == 0:
                before_ms, before = first_ms[run], value
            is_finite = math.isfinite(value) and math.isfinite(before)
            gaps_ms[run] = first_ms[run] - before_ms
            rises[run] = 0.0 if position == 0 else value if value < before else value - before
            position += 1 if is_finite else 2
            if is_finite and value < before:
                if abs(lost) > _SWAMPING * abs(before) and (lost + before) - lost != before:
                    lost, position = 0.0, position + 1
                lost += before
            positions[run], losses[run] = position, lost
            before_ms, before = last_ms[run], lasts[run]
        integers[kept, 0], integers[kept, 1], floats[kept, 0], floats[kept, 1] = (
            before_ms,
            position,
            before,
            lost,
        )
