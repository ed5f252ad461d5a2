"""The series in memory: fingerprint to id, and how many are active.

It is a cache of the index, except for series that are not yet flushed. The registrar owns it, under the
writer's lock.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.allocator import drop_pages
from promlake.common.units import DAY_MS
from promlake.model.batch import Points
from promlake.model.digests import is_exemplars, value_digests
from promlake.model.keys import table_size
from promlake.model.labels import LabelColumn

from . import active_kernels as kernels

NO_LIMITS = np.full(3, np.iinfo(np.int64).max)
_NO_CELLS = np.empty(0, np.int64)
_INITIAL_ENTRIES = 1024
_MOVED_AT_ONCE = 256 * 1024


class _Tally:
    """Active series for each value of one label."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.counts = np.zeros(64, np.int64)

    def number(self, column: LabelColumn) -> NDArray[np.int32]:
        column = column.compact()  # A segment's dictionary lists idle series' values too.
        numbers = [self.numbers.setdefault(value, len(self.numbers)) for value in column.values.to_pylist()]
        if len(self.numbers) > len(self.counts):
            self.counts = np.append(self.counts, np.zeros(len(self.numbers), np.int64))
        return np.array(numbers, np.int32)[column.codes]

    @property
    def most(self) -> int:
        return int(self.counts.max())

    def largest(self, count: int) -> list[tuple[str, int]]:
        values = list(self.numbers)
        order = np.argsort(-self.counts[: len(values)], kind="stable")[:count].tolist()
        return [(values[number], int(self.counts[number])) for number in order if self.counts[number]]

    def drop_unused(self, numbers: NDArray[np.int32]) -> None:
        """Keep only these values, and renumber them in place."""
        if 2 * np.count_nonzero(self.counts) >= len(self.numbers):  # Those of active series are in use.
            return
        used = np.zeros(len(self.numbers), np.bool_)
        used[numbers] = True
        if 2 * np.count_nonzero(used) < len(used):
            values = [value for value, is_used in zip(self.numbers, used.tolist(), strict=True) if is_used]
            self.numbers = {value: number for number, value in enumerate(values)}
            self.counts = np.append(self.counts[: len(used)][used], 0)
            numbers[:] = (np.cumsum(used) - 1)[numbers]


class ActiveSeries:
    def __init__(self, next_id: int) -> None:
        self.next_id = next_id
        self.size = 0
        self.active = 0
        self._flushed_generation = 0
        self._entries = np.empty((_INITIAL_ENTRIES, 4), np.int64)
        self._notes = np.empty((_INITIAL_ENTRIES, 2), np.int32)
        self._last_cells = np.empty(_INITIAL_ENTRIES, np.int64)
        self._table = np.zeros(table_size(_INITIAL_ENTRIES), np.int32)
        self.metrics, self.jobs = _Tally(), _Tally()

    def touch(
        self, fingerprints: NDArray[np.uint64], points: Points, limits: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], int]:
        """Each point's id, or a negative number that says why it has none; and how many have none."""
        ids = np.empty(len(points), np.int64)
        if isinstance(points.payload, np.ndarray):
            cells = points.payload.view(np.int64)
        else:
            cells = _NO_CELLS if is_exemplars(points.payload) else value_digests(points.payload)
        given = (fingerprints.view(np.int64), points.series, points.ts_ms, cells)
        misses, late, change = kernels.touch(
            self._table, *self._arrays, self._last_cells, *given, limits, self.size, self.active, ids
        )
        self.active += change
        if late and len(cells):
            table = np.zeros(table_size(len(ids)), np.int32)
            misses += kernels.mark_collisions(points.ts_ms, cells, table, ids)
        return ids, misses

    def forget_values(self) -> None:
        """For when the newest values may not be in the store, and so must not keep others out."""
        self._last_cells[: self.size] = kernels.UNKNOWN_CELL

    def insert(
        self,
        fingerprints: NDArray[np.uint64],
        metrics: LabelColumn,
        jobs: LabelColumn,
        ts_ms: NDArray[np.int64],
        ids: NDArray[np.int64],
        generation: int,
        limits: NDArray[np.int64] = NO_LIMITS,
    ) -> NDArray[np.int8]:
        """Add series, filling in the ids that are negative, and return each one's outcome."""
        self._reserve(self.size + len(ids))
        numbers = self.metrics.number(metrics), self.jobs.number(jobs)
        outcomes = np.empty(len(ids), np.int8)
        self._last_cells[self.size : self.size + len(ids)] = kernels.UNKNOWN_CELL
        self.size, self.active, self.next_id = kernels.insert(
            self._table,
            *self._arrays,
            fingerprints.view(np.int64),
            *numbers,
            ts_ms,
            limits,
            self._flushes_until(generation),
            self.size,
            self.active,
            self.next_id,
            ids,
            outcomes,
        )
        return outcomes

    def find_flushed(
        self, fingerprints: NDArray[np.uint64], day: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The entries and ids of active series that the day's index has too. The others' entries are -1."""
        entries, given = np.empty(len(fingerprints), np.int64), fingerprints.view(np.int64)
        kernels.find_flushed(self._table, self._entries, self.size, given, day, entries)
        return entries, self._entries[entries, kernels.TAG] >> kernels.ID_SHIFT

    def move(self, entries: NDArray[np.int64], day: int, generation: int) -> None:
        """Make entries that `find_flushed` gave those of a later day, so that midnight takes no memory."""
        self._entries[entries, kernels.LAST_TS] = day * DAY_MS
        self._entries[entries, kernels.TAG] |= self._flushes_until(generation) << kernels.AWAITED_SHIFT
        self._last_cells[entries] = kernels.UNKNOWN_CELL

    def forget(self, fingerprints: NDArray[np.uint64], day: int) -> None:
        self.active += kernels.forget(self._table, *self._arrays, fingerprints.view(np.int64), day)

    def expire(self, before_ms: int, spared_ms: tuple[int, int], flushed_generation: int) -> None:
        """Call it after every flush, so that no entry awaits more than a few."""
        kept, new_flushes = np.empty(self.size, np.int8), self._flushes_until(flushed_generation)
        self.active += kernels.expire(*self._arrays, before_ms, *spared_ms, new_flushes, kept)
        self._flushed_generation = flushed_generation
        count = int(np.count_nonzero(kept))
        # Rebuilding visits every entry, so it waits until that frees a fair share.
        if count < 0.9 * self.size:
            self._rebuild(kept, count)
            if 4 * count < len(self._entries):
                self._resize(max(2 * count, _INITIAL_ENTRIES))
        self.metrics.drop_unused(self._notes[: self.size, kernels.METRIC])
        self.jobs.drop_unused(self._notes[: self.size, kernels.JOB])

    @property
    def _arrays(self) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        return self._entries, self._notes, self.metrics.counts, self.jobs.counts

    def _flushes_until(self, generation: int) -> int:
        return max(generation - self._flushed_generation, 0)

    def _reserve(self, entries: int) -> None:
        if entries > len(self._entries):
            self._resize(2 * entries)
        if table_size(entries) > len(self._table):
            self._rebuild(np.ones(self.size, np.int8), entries)

    def _resize(self, capacity: int) -> None:
        self._entries = _moved(self._entries[: self.size], capacity)
        self._notes = _moved(self._notes[: self.size], capacity)
        self._last_cells = _moved(self._last_cells[: self.size], capacity)

    def _rebuild(self, kept: NDArray[np.int8], room_for: int) -> None:
        table = np.zeros(table_size(max(room_for, _INITIAL_ENTRIES)), np.int32)
        self.size = kernels.rebuild(self._entries, self._notes, self._last_cells, kept, table)
        self._table = table


def _moved(values: NDArray[Any], capacity: int) -> NDArray[Any]:
    """A copy with room to spare. It destroys the original as it goes, so that the two never add up."""
    copy = np.empty((capacity, *values.shape[1:]), values.dtype)
    for first in range(0, len(values), _MOVED_AT_ONCE):
        some = values[first : first + _MOVED_AT_ONCE]
        copy[first : first + len(some)] = some
        drop_pages(some.ctypes.data, some.nbytes)
    return copy
