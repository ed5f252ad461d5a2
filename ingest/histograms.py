"""Native histograms: from spans and deltas on the wire to the stored indexes and counts."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.jit import (
    U8,
    I32x2D,
    MutF64,
    MutF64x2D,
    MutI32,
    MutI32x2D,
    MutI64x2D,
    MutU8,
    helper,
    kernel,
)
from promlake.common.words import as_int, word_at
from promlake.model.tables import PAYLOADS, STALE_BITS, Table

from .problems import (
    BAD_CUSTOM_BUCKETS,
    BAD_SCHEMA,
    BAD_SPANS,
    COUNT_MISMATCH,
    EXPANDS_TOO_FAR,
    MALFORMED,
    NEGATIVE_COUNT,
)
from .wire import BAD_TAG, BYTES, FIXED64, VARINT, read_field, read_varint, unzigzag

_CUSTOM_SCHEMA = -53
# Histograms finer than those that are stored have their buckets merged, as in Prometheus.
_FINEST_SCHEMA, _FINEST_SENT_SCHEMA = 8, 52
_MAX_INDEX = 2**31 - 1

# Field numbers. Spans are followed by their deltas and then their counts.
_COUNT_INT, _COUNT_FLOAT, _SUM, _SCHEMA, _ZERO_THRESHOLD, _ZERO_INT, _ZERO_FLOAT, _NEGATIVE_SPANS = range(
    1, 9
)
_POSITIVE_SPANS, _RESET_HINT, _TIMESTAMP, _CUSTOM_VALUES = 11, 14, 15, 16

# Rows of the kernel's outputs.
_COUNT_ROW, _SUM_ROW, _THRESHOLD_ROW, _ZERO_ROW = range(4)
_TIME_ROW, _SCHEMA_ROW, _HINT_ROW = range(3)
_POSITIVE_ROW, _NEGATIVE_ROW, _BOUNDS_ROW = range(3)


class DecodedHistograms:
    """Every given histogram, whatever its entry in `problems`. `failure` is the whole request's problem."""

    def __init__(self, data: NDArray[np.uint8], extents: NDArray[np.int32], max_bytes: int) -> None:
        count = len(extents)
        # A bucket takes at least a byte on the wire, and is charged as the double that it becomes.
        room = min(int((extents[:, 1] - extents[:, 0]).sum()), max_bytes // 8)
        self._floats, self._integers = np.zeros((4, count)), np.zeros((3, count), np.int64)
        self._ends = np.zeros((3, count + 1), np.int32)
        self._indexes, self._lists = np.empty((2, room), np.int32), np.empty((3, room))
        self.problems = np.zeros(count, np.uint8)
        self.failure = _read_histograms(
            data, extents, self._floats, self._integers, self._ends, self._indexes, self._lists, self.problems
        )
        self.ts_ms = self._integers[_TIME_ROW]
        self.is_stale = self._floats[_SUM_ROW].view(np.int64) == STALE_BITS

    def payload(self) -> pa.RecordBatch:
        def lists(values: NDArray[np.generic], row: int) -> pa.ListArray:
            ends = self._ends[row]
            return pa.ListArray.from_arrays(arrow_of(ends), arrow_of(values[row, : ends[-1]].copy()))

        columns = [
            arrow_of(self._floats[_COUNT_ROW]),
            arrow_of(self._floats[_SUM_ROW]),
            arrow_of(self._integers[_SCHEMA_ROW].astype(np.int32)),
            arrow_of(self._floats[_THRESHOLD_ROW]),
            arrow_of(self._floats[_ZERO_ROW]),
            lists(self._indexes, _POSITIVE_ROW),
            lists(self._lists, _POSITIVE_ROW),
            lists(self._indexes, _NEGATIVE_ROW),
            lists(self._lists, _NEGATIVE_ROW),
            lists(self._lists, _BOUNDS_ROW),
            arrow_of(self._integers[_HINT_ROW].astype(np.int8)),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=PAYLOADS[Table.HISTOGRAMS])


@kernel
def _read_histograms(
    data: U8,
    extents: I32x2D,
    floats: MutF64x2D,
    integers: MutI64x2D,
    ends: MutI32x2D,
    indexes: MutI32x2D,
    lists: MutF64x2D,
    problems: MutU8,
) -> int:
    for row in range(len(extents)):
        first, end = as_int(extents[row, 0]), as_int(extents[row, 1])
        is_float = False
        count = zero_count = np.uint64(0)
        schema = sum_bits = 0
        position = first
        while position < end:
            tag, start, position = read_field(data, position, end)
            if tag == BAD_TAG:
                return MALFORMED
            number = read_varint(data, start, position)[0]
            if tag == _COUNT_INT << 3 | VARINT:
                is_float, count = False, np.uint64(number)
                floats[_COUNT_ROW, row] = count
            elif tag == _COUNT_FLOAT << 3 | FIXED64:
                is_float, floats[_COUNT_ROW, row] = True, _double_at(data, start)
            elif tag == _SUM << 3 | FIXED64:
                sum_bits, floats[_SUM_ROW, row] = as_int(word_at(data, start)), _double_at(data, start)
            elif tag == _SCHEMA << 3 | VARINT:
                schema = unzigzag(number)
            elif tag == _ZERO_THRESHOLD << 3 | FIXED64:
                floats[_THRESHOLD_ROW, row] = _double_at(data, start)
            elif tag == _ZERO_INT << 3 | VARINT:
                zero_count = np.uint64(number)
                floats[_ZERO_ROW, row] = zero_count
            elif tag == _ZERO_FLOAT << 3 | FIXED64:
                floats[_ZERO_ROW, row] = _double_at(data, start)
            elif tag == _RESET_HINT << 3 | VARINT:
                integers[_HINT_ROW, row] = number if 0 <= number <= 3 else 0
            elif tag == _TIMESTAMP << 3 | VARINT:
                integers[_TIME_ROW, row] = number
        halvings = schema - _FINEST_SCHEMA if _FINEST_SCHEMA < schema <= _FINEST_SENT_SCHEMA else 0
        schema -= halvings
        integers[_SCHEMA_ROW, row] = schema

        problem = NEGATIVE_COUNT if floats[_COUNT_ROW, row] < 0 or floats[_ZERO_ROW, row] < 0 else 0
        observed = zero_count
        for side in range(3):
            spans_field = _POSITIVE_SPANS if side == _POSITIVE_ROW else _NEGATIVE_SPANS
            are_doubles = is_float or side == _BOUNDS_ROW
            field = _CUSTOM_VALUES if side == _BOUNDS_ROW else spans_field + 1 + is_float
            start = as_int(ends[side, row])
            found, stop, total = _read_numbers(data, first, end, field, are_doubles, lists[side], start)
            if side != _BOUNDS_ROW and not found:
                found = _read_spans(data, first, end, spans_field, indexes[side], start, stop)
                if halvings and not found:
                    stop = _merge_buckets(indexes[side], lists[side], start, stop, halvings)
            if found == MALFORMED or found == EXPANDS_TOO_FAR:  # noqa: SIM109
                return found
            ends[side, row + 1] = stop
            problem = problem or found
            observed += total

        if sum_bits == STALE_BITS:
            continue
        if schema != _CUSTOM_SCHEMA and not -4 <= schema <= _FINEST_SCHEMA:
            problem = BAD_SCHEMA
        if not problem and not _bounds_fit(row, schema, floats, ends, indexes, lists):
            problem = BAD_CUSTOM_BUCKETS
        # An observed NaN is counted but falls in no bucket.
        has_nan = floats[_SUM_ROW, row] != floats[_SUM_ROW, row]
        if not problem and not is_float and (observed > count if has_nan else observed != count):
            problem = COUNT_MISMATCH
        problems[row] = problem
    return 0


@helper
def _double_at(data: U8, position: int) -> float:
    return np.uint64(word_at(data, position)).view(np.float64)


@helper
def _read_numbers(
    data: U8, position: int, end: int, field: int, are_doubles: bool, values: MutF64, used: int
) -> tuple[int, int, np.uint64]:
    """Appends doubles, or buckets from deltas. Returns a problem, the new length and those buckets' sum."""
    problem = 0
    bucket = total = np.uint64(0)
    while position < end:
        tag, start, position = read_field(data, position, end)
        if tag >> 3 != field:
            continue
        if tag & 7 != BYTES and tag & 7 != (FIXED64 if are_doubles else VARINT):
            return MALFORMED, used, total
        while start < position:
            if are_doubles:
                value, start = _double_at(data, start), start + 8
            else:
                delta, start = read_varint(data, start, position)
                bucket += np.uint64(unzigzag(delta))
                total += bucket
                value = np.float64(as_int(bucket))
            if start > position:
                return MALFORMED, used, total
            if used == len(values):
                return EXPANDS_TOO_FAR, used, total
            if value < 0 and field != _CUSTOM_VALUES:
                problem = NEGATIVE_COUNT
            values[used] = value
            used += 1
    return problem, used, total


@helper
def _read_spans(data: U8, position: int, end: int, field: int, indexes: MutI32, used: int, stop: int) -> int:
    """Gives an index to each of the buckets from `used` to `stop`, however many the spans claim."""
    index, is_first = 0, True
    while position < end:
        tag, cursor, position = read_field(data, position, end)
        if tag != field << 3 | BYTES:
            continue
        offset = length = 0
        while cursor < position:
            tag, start, cursor = read_field(data, cursor, position)
            if tag == 1 << 3 | VARINT:
                offset = unzigzag(read_varint(data, start, cursor)[0])
            elif tag == 2 << 3 | VARINT:
                length = read_varint(data, start, cursor)[0]
            elif tag >> 3 <= 2:
                return MALFORMED
        if not (-_MAX_INDEX if is_first else 0) <= offset <= _MAX_INDEX or not 0 <= length <= stop - used:
            return BAD_SPANS
        index += offset
        if index + length > _MAX_INDEX:
            return BAD_SPANS
        is_first = False
        for _ in range(length):
            indexes[used] = index
            used += 1
            index += 1
    return 0 if used == stop else BAD_SPANS


@helper
def _merge_buckets(indexes: MutI32, counts: MutF64, start: int, stop: int, halvings: int) -> int:
    """Lowers their resolution in place, and returns their new end."""
    used = start
    for bucket in range(start, stop):
        index = ((as_int(indexes[bucket]) - 1) >> halvings) + 1
        if used > start and indexes[used - 1] == index:
            counts[used - 1] += counts[bucket]
        else:
            indexes[used], counts[used] = index, counts[bucket]
            used += 1
    return used


@helper
def _bounds_fit(
    row: int, schema: int, floats: MutF64x2D, ends: MutI32x2D, indexes: MutI32x2D, lists: MutF64x2D
) -> bool:
    first, end = ends[_BOUNDS_ROW, row], ends[_BOUNDS_ROW, row + 1]
    if schema != _CUSTOM_SCHEMA:
        return first == end
    for position in range(first, end):
        bound = lists[_BOUNDS_ROW, position]
        if not bound < np.inf or (position > first and bound <= lists[_BOUNDS_ROW, position - 1]):
            return False
    if floats[_ZERO_ROW, row] != 0 or floats[_THRESHOLD_ROW, row] != 0:
        return False
    if ends[_NEGATIVE_ROW, row] != ends[_NEGATIVE_ROW, row + 1]:
        return False
    low, high = ends[_POSITIVE_ROW, row], ends[_POSITIVE_ROW, row + 1] - 1
    return low > high or (indexes[_POSITIVE_ROW, low] >= 0 and indexes[_POSITIVE_ROW, high] <= end - first)
