"""The rows of one table that are in the log and not yet in Parquet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.cache_hints import will_read
from promlake.common.jit import (
    I32,
    I64,
    I64x2D,
    MutI32,
    MutI64,
    MutI64x2D,
    MutU32,
    brief_kernel,
    helper,
    kernel,
    store_fence,
)
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.rows import Piece
from promlake.model.tables import STALE_BITS
from promlake.storage.index.hours import ALL_HOURS, LIVE_BIT
from promlake.storage.wal.records import PointsRecord

_LINK, _TS, _CELL = range(3)
# A link holds the number of the previous row in its low bits, and above them the id's high bits. The id's
# other bits are those of its bucket's number, so there are never fewer buckets than this.
_BUCKET_BITS, _ROW_BITS = 21, 31
_PREVIOUS = (1 << _ROW_BITS) - 1
_CHAINS_AHEAD, _ROWS_AHEAD = 32, 128
_ROWS_SORTED_AT_ONCE = 256 * 1024


class Head:
    """Append-only rows, each linked to the previous one in its id's bucket, so reads need no sorting.

    One thread appends. Any thread may read a `view`, which later rows do not change.
    """

    def __init__(self, expected_rows: int) -> None:
        # Pages cost memory only once touched, so there is room to spare. Row 0 ends every chain.
        self._rows = np.empty((2 * expected_rows + 1, 3), np.int64)
        self._buckets = _buckets_for(expected_rows)
        self._payloads: list[pa.RecordBatch] = []
        self.view = HeadView(self._rows, self._buckets, 0, (), frozenset(), MAX_TIME_MS, MIN_TIME_MS)

    def append(self, record: PointsRecord) -> None:
        view, added = self.view, len(record.ids)
        if view.size + added >= len(self._rows):
            grown = with_room(self._rows[: view.size + 1], 2 * (view.size + added) + 1)
            # Earlier views keep the old rows, so they need buckets that never point past them.
            self._rows, self._buckets = grown, self._buckets.copy()
        if isinstance(record.payload, np.ndarray):
            cells = record.payload.view(np.int64)
        else:
            cells = np.arange(view.size, view.size + added)
            self._add_payload(record.payload)
        _link_rows(self._rows, self._buckets, view.size + 1, record.ids, record.ts_ms, cells)
        first_hour, last_hour = record.min_ts_ms // HOUR_MS, record.max_ts_ms // HOUR_MS
        hours = {first_hour, last_hour}
        if last_hour - first_hour > 1:
            hours.update(np.unique(record.ts_ms // HOUR_MS).tolist())
        self.view = HeadView(
            self._rows,
            self._buckets,
            view.size + added,
            tuple(self._payloads),
            view.hours if hours <= view.hours else view.hours | hours,
            min(view.min_ts_ms, record.min_ts_ms),
            max(view.max_ts_ms, record.max_ts_ms),
        )

    def _add_payload(self, payload: pa.RecordBatch) -> None:
        # Joining equal sizes keeps the batches few, at a logarithmic cost in copying.
        while self._payloads and len(self._payloads[-1]) <= len(payload):
            payload = pa.concat_batches([self._payloads.pop(), payload])
        self._payloads.append(payload)


@dataclass(slots=True)
class HeadView:
    rows: NDArray[np.int64]
    buckets: NDArray[np.int32]
    size: int
    payloads: tuple[pa.RecordBatch, ...]
    hours: frozenset[int]
    min_ts_ms: int
    max_ts_ms: int

    def might_contain(self, start_ms: int, end_ms: int) -> bool:
        return self.min_ts_ms <= end_ms and start_ms <= self.max_ts_ms

    def hours_in(self, day: int) -> int:
        bits = 0
        for hour in self.hours:
            bits |= (hour // 24 == day) << hour % 24
        return bits

    def activity(
        self, ids: NDArray[np.int64], day: int, wanted_hours: int, *, first_only: bool
    ) -> NDArray[np.uint32]:
        """For each id, which of the wanted hours have rows (or just one that has), and LIVE_BIT."""
        found = np.zeros(len(ids), np.uint32)
        if wanted_hours := wanted_hours & self.hours_in(day):
            _find_hours(
                self.rows, self.buckets, self.size, ids, day * DAY_MS, wanted_hours, first_only, found
            )
        return found

    def read(self, ids: NDArray[np.int64], targets: NDArray[np.int64], start_ms: int, end_ms: int) -> Piece:
        """The rows of these ids, each series in arrival order."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        room = min(self.size, max(16 * len(ids), 4096))
        ts_ms, cells = np.empty(room, np.int64), np.empty(room, np.int64)
        done, ahead = 0, np.empty(_CHAINS_AHEAD, np.int64)
        while True:
            done = _gather(
                self.rows, self.buckets, self.size, ids, start_ms, end_ms, done, ahead, offsets, ts_ms, cells
            )
            filled, room = offsets.item(done), min(self.size, 4 * room)
            ts_ms, cells, payload = ts_ms[:filled], cells[:filled], None
            if done == len(ids):
                break
            ts_ms, cells = with_room(ts_ms, room), with_room(cells, room)
        if self.payloads:
            payload, cells = self._take_payload(cells)
        return Piece(targets, offsets[:-1], offsets[1:], ts_ms, cells, payload)

    def rows_by_day(self) -> dict[int, NDArray[np.int32]]:
        """The numbers of each day's rows, in arrival order."""
        found: dict[int, list[NDArray[np.int32]]] = {}
        for first in range(1, self.size + 1, _ROWS_SORTED_AT_ONCE):
            days = self.rows[first : min(first + _ROWS_SORTED_AT_ONCE, self.size + 1), _TS] // DAY_MS
            order = np.argsort(days, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(days[order])) + 1):
                found.setdefault(int(days[rows[0]]), []).append((rows + first).astype(np.int32))
        return {day: np.concatenate(found.pop(day)) for day in list(found)}

    def ids(self) -> NDArray[np.int64]:
        """By the number of each row."""
        ids = np.empty(self.size + 1, np.int64)
        _list_ids(self.rows, self.buckets, ids)
        return ids

    def take(self, numbers: NDArray[np.int32], ids: NDArray[np.int64]) -> HeadView:
        """A copy with only these rows, of which there is at least one, and which have these ids."""
        count, ts_ms, cells = len(numbers), self.rows[numbers, _TS], self.rows[numbers, _CELL]
        rows, buckets = np.empty((count + 1, 3), np.int64), _buckets_for(count)
        _link_rows(rows, buckets, 1, ids, ts_ms, cells)
        hours = frozenset(np.unique(ts_ms // HOUR_MS).tolist())
        return HeadView(rows, buckets, count, self.payloads, hours, int(ts_ms.min()), int(ts_ms.max()))

    def _take_payload(self, numbers: NDArray[np.int64]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        taken, cells, first, count = [], np.empty_like(numbers), 0, 0
        for batch in self.payloads:
            inside = np.flatnonzero((numbers >= first) & (numbers < first + len(batch)))
            taken.append(batch.take(arrow_of(numbers[inside] - first)))
            cells[inside] = np.arange(count, count + len(inside))
            first, count = first + len(batch), count + len(inside)
        return pa.concat_batches(taken), cells


def with_room(values: NDArray[Any], size: int) -> NDArray[Any]:
    """A copy that is `size` long. The pages after the values are not touched, so they cost no memory yet."""
    grown = np.empty((size, *values.shape[1:]), values.dtype)
    grown[: len(values)] = values
    return grown


def _buckets_for(rows: int) -> NDArray[np.int32]:
    return np.zeros(1 << max(rows.bit_length(), _BUCKET_BITS), np.int32)


@helper
def _is_of(link: int, series_id: int) -> bool:
    """For a link in that id's bucket."""
    return link >> _ROW_BITS == series_id >> _BUCKET_BITS


@kernel
def _list_ids(rows: I64x2D, buckets: I32, ids: MutI64) -> None:
    for bucket in range(len(buckets)):
        row = buckets[bucket]
        while row:
            if row < len(ids):
                ids[row] = rows[row, _LINK] >> _ROW_BITS << _BUCKET_BITS | bucket
            row = rows[row, _LINK] & _PREVIOUS


@brief_kernel
def _link_rows(rows: MutI64x2D, buckets: MutI32, first: int, ids: I64, ts_ms: I64, cells: I64) -> None:
    mask = len(buckets) - 1
    for i in range(len(ids)):
        row, bucket = first + i, ids[i] & mask
        rows[row, _LINK] = ids[i] >> _BUCKET_BITS << _ROW_BITS | buckets[bucket]
        rows[row, _TS], rows[row, _CELL] = ts_ms[i], cells[i]
        # A reader on another core must see the row before the bucket that leads to it.
        store_fence()
        buckets[bucket] = row


@kernel
def _find_hours(
    rows: I64x2D, buckets: I32, size: int, ids: I64, day_ms: int, wanted: int, first_only: bool, found: MutU32
) -> None:
    mask = len(buckets) - 1
    for i in range(len(ids)):
        row, bits = buckets[ids[i] & mask], 0
        while row:
            elapsed_ms = rows[row, _TS] - day_ms
            if row <= size and _is_of(rows[row, _LINK], ids[i]) and 0 <= elapsed_ms < DAY_MS:
                bit = (1 << (elapsed_ms // HOUR_MS)) & wanted
                if bit and not bits and rows[row, _CELL] != STALE_BITS:
                    bits = LIVE_BIT
                bits |= bit
                if bits & ALL_HOURS == wanted or (bits and first_only):
                    break
            row = rows[row, _LINK] & _PREVIOUS
        found[i] = bits


@kernel
def _gather(
    rows: I64x2D,
    buckets: I32,
    size: int,
    ids: I64,
    start_ms: int,
    end_ms: int,
    first: int,
    ahead: MutI64,
    offsets: MutI64,
    ts_ms: MutI64,
    cells: MutI64,
) -> int:
    """Fill the output from `ids[first]` on, and return how many ids are done when it is full."""
    mask = len(buckets) - 1
    for i in range(first, len(ids)):
        if (i - first) % len(ahead) == 0:
            # Walk the next chains side by side first, so that their cache misses overlap.
            count = min(len(ahead), len(ids) - i)
            for k in range(count):
                ahead[k] = buckets[ids[i + k] & mask]
                will_read(buckets, ids[min(i + count + k, len(ids) - 1)] & mask)
            for _ in range(_ROWS_AHEAD):
                unfinished = 0
                for k in range(count):
                    if ahead[k]:
                        ahead[k] = rows[ahead[k], _LINK] & _PREVIOUS
                        # A row may span two cache lines.
                        will_read(rows, ahead[k] * rows.shape[1])
                        will_read(rows, ahead[k] * rows.shape[1] + _CELL)
                        unfinished += 1
                if not unfinished:
                    break
        row, low, high = buckets[ids[i] & mask], offsets[i], offsets[i]
        while row:
            if row <= size and _is_of(rows[row, _LINK], ids[i]) and start_ms <= rows[row, _TS] <= end_ms:
                if high == len(ts_ms):
                    return i
                ts_ms[high], cells[high] = rows[row, _TS], rows[row, _CELL]
                high += 1
            row = rows[row, _LINK] & _PREVIOUS
        offsets[i + 1] = high
        while low < high - 1:
            high -= 1
            ts_ms[low], ts_ms[high] = ts_ms[high], ts_ms[low]
            cells[low], cells[high] = cells[high], cells[low]
            low += 1
    return len(ids)
