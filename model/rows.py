"""Rows grouped by series, and how rows from several places become one sorted set without repeats."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.cache_hints import will_read
from promlake.common.jit import I64, Int, MutI64, helper, kernel

from .digests import is_exemplars, label_digests, value_digests
from .tables import STALE_BITS

# A few rows of each series lie far apart, so kernels ask for them this many series early.
SERIES_AHEAD = 8
ROW_BYTES = 16
# A kernel may keep the GIL while it copies so many, for about a millisecond.
_FEW_ROWS = 256 * 1024
_ROWS_A_CACHE_LINE, _ROWS_AHEAD = 8, 32


class Samples(NamedTuple):
    """Series `i` has the rows `offsets[i]:offsets[i + 1]`, in time order. Stale markers are included."""

    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    values: NDArray[np.float64]


class Rows(NamedTuple):
    """The same for histograms or exemplars."""

    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    payload: pa.RecordBatch


class Piece(NamedTuple):
    """Rows from one place: `starts[i]:ends[i]` belong to the series numbered `targets[i]`.

    Without a payload, `cells` holds the bits of float values. With one, it holds row numbers in it.
    """

    targets: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    cells: NDArray[np.int64]
    payload: pa.RecordBatch | None

    def between(self, start_ms: int, end_ms: int) -> "Piece":
        """Each series' rows must be in time order."""
        starts, ends = self.starts.copy(), self.ends.copy()
        _clip_times(self.ts_ms, start_ms, end_ms, starts, ends)
        return self._replace(starts=starts, ends=ends)


class Assembled(NamedTuple):
    """Like Piece, but series `i` has `offsets[i]:offsets[i + 1]`, in time order.

    Only exemplars with different labels share a time.
    """

    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    cells: NDArray[np.int64]
    payload: pa.RecordBatch | None

    def piece(self, first: int, end: int, targets: NDArray[np.int64]) -> Piece:
        starts, ends = self.offsets[first:end], self.offsets[first + 1 : end + 1]
        return Piece(targets, starts, ends, self.ts_ms, self.cells, self.payload)

    def of_series(self, first: int, end: int) -> "Assembled":
        rows = slice(self.offsets[first], self.offsets[end])
        offsets = self.offsets[first : end + 1] - rows.start
        return Assembled(offsets, self.ts_ms[rows], self.cells[rows], self.payload)

    def between(self, start_ms: int, end_ms: int) -> Piece:
        count = len(self.offsets) - 1
        return self.piece(0, count, np.arange(count)).between(start_ms, end_ms)

    def payload_rows(self) -> pa.RecordBatch:
        assert self.payload is not None
        return self.payload.take(arrow_of(self.cells))


class Repeats(NamedTuple):
    """Rows left out for an earlier one. `collisions` of them had another value, such as the one named."""

    rows: int = 0
    collisions: int = 0
    colliding_series: int = 0
    colliding_ts_ms: int = 0


def few_rows() -> int:
    """How many this thread's read may copy in one step, or keep from its pricing."""
    return min(_FEW_ROWS, work.memory_limit_bytes() // (16 * ROW_BYTES))


def assemble(pieces: Sequence[Piece], series_count: int) -> tuple[Assembled, Repeats]:
    """Merge the pieces. Of rows with one series and time (and exemplar labels), the first given is kept."""
    payload = None
    if pieces and pieces[0].payload is not None:
        pieces, payload = _share_payload(pieces)
    return in_time_order(_joined(pieces, series_count, payload))


def in_time_order(rows: Assembled) -> tuple[Assembled, Repeats]:
    """The last step of `assemble`, for series whose rows come in any order. It may change the arrays."""
    offsets, ts_ms, cells, payload = rows
    if not (longest := _longest_unordered(offsets, ts_ms)):
        return rows, Repeats()
    if payload is not None:
        return _order_payload_rows(rows, payload)
    kept, *found = _order_rows(
        offsets, ts_ms, cells, np.empty(longest, np.int64), np.empty(longest, np.int64)
    )
    return Assembled(offsets, ts_ms[:kept], cells[:kept], None), Repeats(len(ts_ms) - kept, *found)


def _order_payload_rows(rows: Assembled, payload: pa.RecordBatch) -> tuple[Assembled, Repeats]:
    offsets, ts_ms, cells, _ = rows
    series = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    keys = [label_digests(payload)[cells], ts_ms, series] if is_exemplars(payload) else [ts_ms, series]
    order = np.lexsort(keys)
    is_first = np.append(True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    kept, repeated = order[is_first], order[~is_first]
    repeats = Repeats(len(repeated))
    if len(repeated):
        values, originals = value_digests(payload)[cells], kept[np.cumsum(is_first)[~is_first] - 1]
        if len(colliding := repeated[values[repeated] != values[originals]]):
            first = colliding[0]
            repeats = Repeats(len(repeated), len(colliding), int(series[first]), int(ts_ms[first]))
    offsets = offsets_of(np.bincount(series[kept], minlength=len(offsets) - 1))
    return Assembled(offsets, ts_ms[kept], cells[kept], payload), repeats


def _joined(pieces: Sequence[Piece], series_count: int, payload: pa.RecordBatch | None) -> Assembled:
    """Each series' rows in the order given."""
    offsets = np.zeros(series_count + 1, np.int64)
    for piece in pieces:
        _count_rows(piece.targets, piece.starts, piece.ends, offsets)
    np.cumsum(offsets, out=offsets)
    total = int(offsets[-1])
    ts_ms, cells = np.empty(total, np.int64), np.empty(total, np.int64)
    cursors = offsets[:-1].copy()
    for piece in pieces:
        _copy_rows(piece.targets, piece.starts, piece.ends, piece.ts_ms, piece.cells, cursors, ts_ms, cells)
    return Assembled(offsets, ts_ms, cells, payload)


def erase(rows: Assembled, erased: NDArray[np.bool_], start_ms: int, end_ms: int) -> Assembled:
    """Without the rows of the marked series in a time range."""
    inside = rows.between(start_ms, end_ms)
    starts, ends = rows.offsets[:-1], rows.offsets[1:]
    before = inside._replace(starts=starts, ends=np.where(erased, inside.starts, ends), payload=None)
    after = inside._replace(starts=np.where(erased, inside.ends, ends), ends=ends, payload=None)
    return _joined([before, after], len(erased), rows.payload)


def detach(piece: Piece) -> Piece:
    """A copy of only the rows that the piece uses, so that it does not keep a whole row group alive."""
    count = len(piece.targets)
    rows = _joined([piece._replace(targets=np.arange(count))], count, None)
    if piece.payload is not None:
        payload = piece.payload.take(arrow_of(rows.cells))
        rows = rows._replace(cells=np.arange(len(rows.cells)), payload=payload)
    return rows.piece(0, count, piece.targets)


def _share_payload(pieces: Sequence[Piece]) -> tuple[Sequence[Piece], pa.RecordBatch]:
    if len(pieces) == 1:
        return pieces, pieces[0].payload
    shifted, payloads, first_row = [], [], 0
    for piece in map(detach, pieces):
        shifted.append(piece._replace(cells=piece.cells + first_row))
        payloads.append(piece.payload)
        first_row += len(piece.cells)
    return shifted, pa.concat_batches(payloads)


@helper
def first_at_least(values: I64, low: Int, high: Int, wanted: int) -> Int:
    if low < high and values[low] >= wanted:
        return low
    if low < high and values[high - 1] < wanted:
        return high
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _clip_times(ts_ms: I64, start_ms: int, end_ms: int, starts: MutI64, ends: MutI64) -> None:
    """Narrow sorted runs of rows to a time range that includes both ends."""
    for i in range(len(starts)):
        starts[i] = first_at_least(ts_ms, starts[i], ends[i], start_ms)
        ends[i] = first_at_least(ts_ms, starts[i], ends[i], end_ms + 1)


@kernel
def _count_rows(targets: I64, starts: I64, ends: I64, offsets: MutI64) -> None:
    for i in range(len(targets)):
        offsets[targets[i] + 1] += ends[i] - starts[i]


@kernel
def _copy_rows(
    targets: I64, starts: I64, ends: I64, ts_ms: I64, cells: I64, cursors: MutI64, out_ts: MutI64, out: MutI64
) -> None:
    copy_runs(targets, starts, ends, ts_ms, cells, cursors, out_ts, out)


@helper
def copy_runs(
    targets: I64, starts: I64, ends: I64, ts_ms: I64, cells: I64, cursors: MutI64, out_ts: MutI64, out: MutI64
) -> None:
    for i in range(len(targets)):
        later = i + SERIES_AHEAD
        if later < len(targets):
            for row in range(
                starts[later], min(ends[later], starts[later] + _ROWS_AHEAD), _ROWS_A_CACHE_LINE
            ):
                will_read(ts_ms, row)
                will_read(cells, row)
        # Unsigned indexes need no check for wrapping, which lets the loop vectorise.
        source, target = np.uint64(starts[i]), np.uint64(cursors[targets[i]])
        for k in range(np.uint64(ends[i] - starts[i])):
            out_ts[target + k] = ts_ms[source + k]
            out[target + k] = cells[source + k]
        cursors[targets[i]] += ends[i] - starts[i]


@kernel
def _longest_unordered(offsets: I64, ts_ms: I64) -> int:
    longest = 0
    for i in range(len(offsets) - 1):
        unordered = False
        for k in range(np.uint64(offsets[i] + 1), np.uint64(offsets[i + 1])):
            unordered |= ts_ms[k] <= ts_ms[k - np.uint64(1)]
        if unordered:
            longest = max(longest, offsets[i + 1] - offsets[i])
    return longest


@kernel
def _order_rows(
    offsets: MutI64, ts_ms: MutI64, cells: MutI64, spare_ts: MutI64, spare: MutI64
) -> tuple[int, int, int, int]:
    """Sort each series by a stable merge sort, then close the gaps that its repeats leave.

    Return the rows kept, and the last three fields of Repeats.
    """
    kept, start, collisions, colliding_series, colliding_ts_ms = 0, 0, 0, 0, 0
    for i in range(len(offsets) - 1):
        end = offsets[i + 1]
        width = 1
        while width < end - start:
            for low in range(start, end - width, 2 * width):
                right, high = low + width, min(low + 2 * width, end)
                if ts_ms[right - 1] <= ts_ms[right]:
                    continue
                for k in range(width):
                    spare_ts[k], spare[k] = ts_ms[low + k], cells[low + k]
                left, out = 0, low
                while left < width:
                    if right < high and ts_ms[right] < spare_ts[left]:
                        ts_ms[out], cells[out] = ts_ms[right], cells[right]
                        right += 1
                    else:
                        ts_ms[out], cells[out] = spare_ts[left], spare[left]
                        left += 1
                    out += 1
            width *= 2
        for k in range(start, end):
            if k == start or ts_ms[k] != ts_ms[kept - 1]:
                ts_ms[kept], cells[kept] = ts_ms[k], cells[k]
                kept += 1
            elif cells[k] != cells[kept - 1] and cells[k] != STALE_BITS:  # A marker has no value to lose.
                collisions, colliding_series, colliding_ts_ms = collisions + 1, i, ts_ms[k]
        start, offsets[i + 1] = end, kept
    return kept, collisions, colliding_series, colliding_ts_ms
