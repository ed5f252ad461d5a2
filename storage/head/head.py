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
from promlake.common.words import borrowed
from promlake.model.rows import Assembled, Piece
from promlake.model.tables import STALE_BITS
from promlake.storage.index.hours import ALL_HOURS, LIVE_BIT
from promlake.storage.wal.records import PointsRecord

ROW_BYTES = 20  # With its bucket.
_LINK, _CELL = range(2)  # Fields of a row.
_ID_HIGH, _START_MS = range(2)  # Fields of a frame, which holds what many rows have in common.
# An id's low bits are those of its bucket's number, so there are never fewer buckets than this.
_BUCKET_BITS = 21
# From its low bits up, a link holds the number of the previous row, the time since the start of its frame,
# and the number of that. If the shared frames have no room, as for years of history in one head, the row
# gets one of its own, whose number is inverted and takes the place of both.
_ROW_BITS, _TIME_BITS, _FRAME_BITS = 31, 20, 12
_PREVIOUS, _ELAPSED, _SHARED_FRAMES = (1 << _ROW_BITS) - 1, (1 << _TIME_BITS) - 1, 1 << _FRAME_BITS
_UNUSED, _FRAMES_TRIED = -1, 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_CHAINS_AHEAD, _ROWS_AHEAD = 32, 128
_USUAL_ROWS_A_SERIES = 24  # Six minutes of 15-second scrapes.
_SERIES_PRICED = 128
# What its buckets take, in rows.
_EMPTY_HEAD_ROWS = (4 << _BUCKET_BITS) // ROW_BYTES
_LEAST_SAVING = 4
_ROWS_SORTED_AT_ONCE = 256 * 1024


class Head:
    """Append-only rows, each linked to the previous one in its id's bucket, so reads need no sorting.

    One thread appends. Any thread may read a `view`, which later rows do not change.
    """

    def __init__(self, expected_rows: int) -> None:
        # Pages cost memory only once touched, so there is room to spare. Row 0 ends every chain.
        self._rows = np.empty((2 * expected_rows + 1, 2), np.int64)
        self._buckets = _buckets_for(expected_rows)
        self._frames = _frames_for(0)
        # Rows with a frame of their own, which doubles their size.
        self.wide_rows = 0
        self._payloads: list[pa.RecordBatch] = []
        self.view = HeadView(
            self._rows, self._buckets, self._frames, 0, (), frozenset(), MAX_TIME_MS, MIN_TIME_MS
        )

    def append(self, record: PointsRecord) -> None:
        view, added = self.view, len(record.ids)
        if view.size + added >= len(self._rows):
            grown = with_room(self._rows[: view.size + 1], 2 * (view.size + added) + 1)
            # Earlier views keep the old rows, so they need buckets that never point past them.
            self._rows, self._buckets = grown, self._buckets.copy()
        if (frames := _SHARED_FRAMES + self.wide_rows) + added > len(self._frames):
            self._frames = with_room(self._frames[:frames], 2 * (frames + added))
        if isinstance(record.payload, np.ndarray):
            cells = record.payload.view(np.int64)
        else:
            cells = np.arange(view.size, view.size + added)
            self._add_payload(record.payload)
        arrays = self._rows, self._buckets, self._frames
        self.wide_rows = _link_rows(*arrays, view.size + 1, self.wide_rows, record.ids, record.ts_ms, cells)
        first_hour, last_hour = record.min_ts_ms // HOUR_MS, record.max_ts_ms // HOUR_MS
        hours = {first_hour, last_hour}
        if last_hour - first_hour > 1:
            hours.update(np.unique(record.ts_ms // HOUR_MS).tolist())
        self.view = HeadView(
            *arrays,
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
    frames: NDArray[np.int64]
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
            held = self.rows, self.buckets, self.frames, self.size
            _find_hours(*held, ids, day * DAY_MS, wanted_hours, first_only, found)
        return found

    def read(self, ids: NDArray[np.int64], targets: NDArray[np.int64], start_ms: int, end_ms: int) -> Piece:
        return self.rows_of(ids, start_ms, end_ms).piece(0, len(ids), targets)

    def rows_of(self, ids: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        """Each series is still in arrival order."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        room = min(self.size, max(_USUAL_ROWS_A_SERIES * len(ids), 4096))
        ts_ms, cells = np.empty(room, np.int64), np.empty(room, np.int64)
        done, ahead = 0, np.empty(_CHAINS_AHEAD, np.int64)
        held = self.rows, self.buckets, self.frames, self.size
        while True:
            done = _gather(*held, ids, start_ms, end_ms, done, ahead, offsets, ts_ms, cells)
            filled, room = offsets.item(done), min(self.size, 4 * room)
            ts_ms, cells, payload = ts_ms[:filled], cells[:filled], None
            if done == len(ids):
                break
            ts_ms, cells = with_room(ts_ms, room), with_room(cells, room)
        if self.payloads:
            payload, cells = self._take_payload(cells)
        return Assembled(offsets, ts_ms, cells, payload)

    def rows_by_day(self) -> dict[int, NDArray[np.int32]]:
        """The numbers of each day's rows, in arrival order."""
        found: dict[int, list[NDArray[np.int32]]] = {}
        for first in range(1, self.size + 1, _ROWS_SORTED_AT_ONCE):
            days = self._times_ms(slice(first, min(first + _ROWS_SORTED_AT_ONCE, self.size + 1))) // DAY_MS
            order = np.argsort(days, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(days[order])) + 1):
                found.setdefault(int(days[rows[0]]), []).append((rows + first).astype(np.int32))
        return {day: np.concatenate(found.pop(day)) for day in list(found)}

    def ids(self) -> NDArray[np.int64]:
        """By the number of each row."""
        ids = np.empty(self.size + 1, np.int64)
        _list_ids(self.rows, self.buckets, self.frames, ids)
        return ids

    def take(self, numbers: NDArray[np.int32], ids: NDArray[np.int64]) -> HeadView:
        """A copy with only these rows, of which there is at least one, and which have these ids."""
        ts_ms = self._times_ms(numbers)
        arrays = _linked(ids, ts_ms, self.rows[numbers, _CELL])
        hours = frozenset(np.unique(ts_ms // HOUR_MS).tolist())
        return HeadView(*arrays, len(ids), self.payloads, hours, int(ts_ms.min()), int(ts_ms.max()))

    def narrowed(self, ids: NDArray[np.int64]) -> HeadView:
        """For floats: a copy that is the same for these distinct ids, unless that would save little."""
        held_rows = self.buckets.max()  # With those that came after this view.
        if _LEAST_SAVING * (self.estimate_rows(ids, MIN_TIME_MS, MAX_TIME_MS) + _EMPTY_HEAD_ROWS) > held_rows:
            return self
        offsets, ts_ms, cells, _ = self.rows_of(ids, MIN_TIME_MS, MAX_TIME_MS)
        arrays = _linked(ids.repeat(np.diff(offsets)), ts_ms, cells)
        return HeadView(*arrays, len(ts_ms), (), self.hours, self.min_ts_ms, self.max_ts_ms)

    def estimate_rows(self, ids: NDArray[np.int64], start_ms: int, end_ms: int) -> float:
        some = np.ascontiguousarray(ids[:: len(ids) // _SERIES_PRICED | 1])
        return len(self.rows_of(some, start_ms, end_ms).ts_ms) * len(ids) / max(len(some), 1)

    def _times_ms(self, numbers: NDArray[np.int32] | slice) -> NDArray[np.int64]:
        links = self.rows[numbers, _LINK].copy()
        _turn_into_times(self.frames, links)
        return links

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


def _linked(
    ids: NDArray[np.int64], ts_ms: NDArray[np.int64], cells: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int64]]:
    """The rows, buckets and frames of a head that has just these."""
    arrays = np.empty((len(ids) + 1, 2), np.int64), _buckets_for(len(ids)), _frames_for(len(ids))
    _link_rows(*arrays, 1, 0, ids, ts_ms, cells)
    return arrays


def _buckets_for(rows: int) -> NDArray[np.int32]:
    return np.zeros(1 << max(rows.bit_length(), _BUCKET_BITS), np.int32)


def _frames_for(wide_rows: int) -> NDArray[np.int64]:
    frames = np.empty((_SHARED_FRAMES + wide_rows, 2), np.int64)
    frames[:_SHARED_FRAMES] = _UNUSED
    return frames


@helper
def _id_high_and_time(frames: I64x2D, link: int) -> tuple[int, int]:
    stamp = link >> _ROW_BITS
    frame, elapsed_ms = (stamp >> _TIME_BITS, stamp & _ELAPSED) if stamp >= 0 else (~stamp, 0)
    return frames[np.uint64(frame), _ID_HIGH], frames[np.uint64(frame), _START_MS] + elapsed_ms


@helper
def _shared_frame(frames: MutI64x2D, id_high: int, start_ms: int) -> int:
    """Finds or adds it. -1 if there is no room."""
    mixed = (np.uint64(id_high) * _MIXER + np.uint64(start_ms >> _TIME_BITS)) * _MIXER
    for tried in range(_FRAMES_TRIED):
        frame = (int(np.int64(mixed >> np.uint64(64 - _FRAME_BITS))) + tried) % _SHARED_FRAMES
        if frames[frame, _ID_HIGH] == _UNUSED:
            frames[frame, _ID_HIGH], frames[frame, _START_MS] = id_high, start_ms
        if frames[frame, _ID_HIGH] == id_high and frames[frame, _START_MS] == start_ms:
            return frame
    return -1


@kernel
def _turn_into_times(frames: I64x2D, links: MutI64) -> None:
    frames = borrowed(frames)
    for i in range(len(links)):
        links[i] = _id_high_and_time(frames, links[i])[1]


@kernel
def _list_ids(rows: I64x2D, buckets: I32, frames: I64x2D, ids: MutI64) -> None:
    frames = borrowed(frames)
    for bucket in range(len(buckets)):
        row = buckets[bucket]
        while row:
            if row < len(ids):
                ids[row] = _id_high_and_time(frames, rows[row, _LINK])[0] << _BUCKET_BITS | bucket
            row = rows[row, _LINK] & _PREVIOUS


@brief_kernel
def _link_rows(
    rows: MutI64x2D,
    buckets: MutI32,
    frames: MutI64x2D,
    first: int,
    wide_rows: int,
    ids: I64,
    ts_ms: I64,
    cells: I64,
) -> int:
    """Return the new number of wide rows."""
    frames = borrowed(frames)
    mask, frame = len(buckets) - 1, -1
    for i in range(len(ids)):
        id_high, start_ms = ids[i] >> _BUCKET_BITS, ts_ms[i] & ~_ELAPSED
        if frame < 0 or frames[frame, _ID_HIGH] != id_high or frames[frame, _START_MS] != start_ms:
            frame = _shared_frame(frames, id_high, start_ms)
        if frame >= 0:
            stamp = frame << _TIME_BITS | ts_ms[i] & _ELAPSED
        else:
            own = _SHARED_FRAMES + wide_rows
            frames[own, _ID_HIGH], frames[own, _START_MS] = id_high, ts_ms[i]
            stamp, wide_rows = ~own, wide_rows + 1
        row, bucket = first + i, ids[i] & mask
        rows[row, _LINK], rows[row, _CELL] = stamp << _ROW_BITS | buckets[bucket], cells[i]
        # A reader on another core must see the row before the bucket that leads to it.
        store_fence()
        buckets[bucket] = row
    return wide_rows


@kernel
def _find_hours(
    rows: I64x2D,
    buckets: I32,
    frames: I64x2D,
    size: int,
    ids: I64,
    day_ms: int,
    wanted: int,
    first_only: bool,
    found: MutU32,
) -> None:
    frames = borrowed(frames)
    mask = len(buckets) - 1
    for i in range(len(ids)):
        row, bits = buckets[ids[i] & mask], 0
        while row > size:
            row = rows[row, _LINK] & _PREVIOUS
        while row:
            id_high, time_ms = _id_high_and_time(frames, rows[row, _LINK])
            if id_high == ids[i] >> _BUCKET_BITS and 0 <= time_ms - day_ms < DAY_MS:
                bit = (1 << ((time_ms - day_ms) // HOUR_MS)) & wanted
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
    frames: I64x2D,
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
    frames = borrowed(frames)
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
                        will_read(rows, ahead[k] * rows.shape[1])
                        unfinished += 1
                if not unfinished:
                    break
        row, low, high = buckets[ids[i] & mask], offsets[i], offsets[i]
        while row > size:
            row = rows[row, _LINK] & _PREVIOUS
        while row:
            id_high, time_ms = _id_high_and_time(frames, rows[row, _LINK])
            if id_high == ids[i] >> _BUCKET_BITS and start_ms <= time_ms <= end_ms:
                if high == len(ts_ms):
                    return i
                ts_ms[high], cells[high] = time_ms, rows[row, _CELL]
                high += 1
            row = rows[row, _LINK] & _PREVIOUS
        offsets[i + 1] = high
        while low < high - 1:
            high -= 1
            ts_ms[low], ts_ms[high] = ts_ms[high], ts_ms[low]
            cells[low], cells[high] = cells[high], cells[low]
            low += 1
    return len(ids)
