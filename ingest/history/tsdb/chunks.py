"""Decodes chunks of every encoding. Start timestamps are skipped, since promlake does not store them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import I64, U8, MutI64, MutI64x2D, MutU8, helper, kernel
from promlake.common.protobuf_writing import MAX_SAMPLE_BYTES, put_sample
from promlake.common.words import as_int, borrowed
from promlake.ingest.history.span import TimeSpan
from promlake.ingest.wire import unzigzag
from promlake.model.tables import STALE_BITS

from .binary import ReportDamage
from .bits import (
    peek,
    read_bits,
    read_change,
    read_lopsided,
    read_ones,
    read_unaligned_varint,
    read_unsigned_varbit,
    read_varbit,
    read_xor,
)
from .points import (
    BOUNDS,
    COUNT,
    CUSTOM_SCHEMA,
    FIRST_LIST,
    HINT,
    HISTOGRAM_NUMBERS,
    IS_FLOAT,
    NEGATIVE_BUCKETS,
    NEGATIVE_SPANS,
    POINT_COLUMNS,
    POSITIVE_BUCKETS,
    POSITIVE_SPANS,
    SCHEMA,
    SUM,
    THRESHOLD,
    ZERO_COUNT,
    Points,
    put_histogram,
)

# What is decoded at once. A chunk has about 120 samples.
CHUNKS_PER_BATCH = 512
SAMPLES_PER_CHUNK = 120

_XOR, _HISTOGRAM, _FLOAT_HISTOGRAM, _XOR2, _HISTOGRAM_ST, _FLOAT_HISTOGRAM_ST = range(1, 7)
# By the number of ones in the prefix.
_XOR_TIME_WIDTHS = (0, 14, 17, 20, 64)
_XOR2_TIME_WIDTHS = (0, 0, 13, 20, 64, 0)
_MALFORMED, _NO_ROOM = -1, -2


def decode_chunks(
    data: U8, starts: I64, ends: I64, series: I64, span: TimeSpan, path: Path, report: ReportDamage
) -> Points:
    """The points within the span. A chunk's first byte is its encoding, and `data` is padded."""
    is_malformed = np.zeros(len(starts), np.uint8)
    declared = data[starts + 1].astype(np.int64) << 8 | data[starts + 2]
    most = int(np.minimum(declared, 8 * (ends - starts)).sum())
    rows, work = np.empty((most + 1, POINT_COLUMNS), np.int64), np.empty((2, HISTOGRAM_NUMBERS), np.int64)
    count, room_bytes = _NO_ROOM, MAX_SAMPLE_BYTES * (most + 1)
    while count == _NO_ROOM:
        out = np.empty(room_bytes, np.uint8)
        count = _decode(data, starts, ends, series, *span, work[0], work[1], rows, out, is_malformed)
        room_bytes *= 8
    encodings: NDArray[np.uint8] = np.unique(data[starts[is_malformed > 0]])
    for encoding in encodings.tolist():
        is_known = _XOR <= encoding <= _FLOAT_HISTOGRAM_ST
        report(
            f"{path}: some chunks " + ("are malformed" if is_known else f"have unknown encoding {encoding}")
        )
    return Points.of_rows(rows[1 : count + 1], out)


@kernel
def _decode(
    data: U8,
    starts: I64,
    ends: I64,
    series: I64,
    start_ms: int,
    end_ms: int,
    histogram: MutI64,
    trends: MutI64,
    rows: MutI64x2D,
    out: MutU8,
    is_malformed: MutU8,
) -> int:
    """Points start at row 1, so that each has a row before it which says where its field starts."""
    data, rows, out = borrowed(data), borrowed(rows), borrowed(out)
    histogram, trends = borrowed(histogram), borrowed(trends)
    rows[0, 2] = count = as_int(0)
    for i in range(len(starts)):
        encoding, first, end = as_int(data[starts[i]]), 8 * starts[i] + 8, 8 * ends[i]
        if end - first < 16 or not _XOR <= encoding <= _FLOAT_HISTOGRAM_ST:
            after = _MALFORMED
        elif encoding in (_XOR, _XOR2):
            after = _decode_floats(data, first, end, encoding == _XOR2, start_ms, end_ms, rows, count, out)
        else:
            after = _decode_histograms(
                data, first, end, encoding, start_ms, end_ms, histogram, trends, rows, count, out
            )
        if after == _NO_ROOM:
            return _NO_ROOM
        is_malformed[i] = after == _MALFORMED
        while count < after:
            count += 1
            rows[count, 0] = series[i]
    return count


@helper
def _skip_start_time(data: U8, position: int, header: int, sample: int) -> int:
    if sample == 0 and header & 0x80:
        return read_unaligned_varint(data, position)[1]
    return read_varbit(data, position)[1] if 0 < header & 0x7F <= sample else position


@helper
def _decode_floats(
    data: U8,
    position: int,
    end: int,
    is_xor2: bool,
    start_ms: int,
    end_ms: int,
    rows: MutI64x2D,
    count: int,
    out: MutU8,
) -> int:
    """The new number of rows."""
    samples, position = read_bits(data, position, as_int(16))
    start_times, position = read_bits(data, position, 8 * is_xor2)
    ts_ms = step_ms = bits = window = as_int(0)
    for sample in range(samples):
        is_stale, flips = False, 0
        if sample == 0:
            ts_ms, position = read_unaligned_varint(data, position)
            ts_ms, bits, position = unzigzag(ts_ms), peek(data, position), position + 64
            if is_xor2 and bits == STALE_BITS:  # Later values are relative to the last real one.
                is_stale, bits = True, 0
        else:
            prefix, change_ms = 2, 0
            if sample == 1:
                change_ms, position = read_unaligned_varint(data, position)
            elif is_xor2:
                prefix, position = read_ones(data, position, as_int(5))
                width = _XOR2_TIME_WIDTHS[prefix]
                change_ms, position = peek(data, position) >> (64 - width) if width else 0, position + width
            else:
                prefix, position = read_ones(data, position, as_int(4))
                change_ms, position = read_lopsided(data, position, _XOR_TIME_WIDTHS[prefix])
            step_ms += change_ms
            ts_ms += step_ms
            if not is_xor2:
                flips, window, position = read_xor(data, position, window)
            elif prefix == 1:
                flips, window, position = read_change(data, position + 1, window, peek(data, position) < 0)
            elif prefix == 5:
                is_stale = True
            elif prefix:
                prefix, position = read_ones(data, position, as_int(3))
                is_stale = prefix == 3
                if 0 < prefix < 3:
                    flips, window, position = read_change(data, position, window, prefix == 2)
            bits ^= flips
        position = _skip_start_time(data, position, start_times, sample)
        if position > end:
            return _MALFORMED
        if start_ms <= ts_ms <= end_ms:
            if rows[count, 2] + MAX_SAMPLE_BYTES > len(out):
                return _NO_ROOM
            rows[count + 1, 2] = put_sample(out, rows[count, 2], ts_ms, STALE_BITS if is_stale else bits)
            rows[count + 1, 1] = ts_ms
            count += 1
    return count


@helper
def _decode_histograms(
    data: U8,
    position: int,
    end: int,
    encoding: int,
    start_ms: int,
    end_ms: int,
    histogram: MutI64,
    trends: MutI64,
    rows: MutI64x2D,
    count: int,
    out: MutU8,
) -> int:
    """The new number of rows. Each number's trend is its last step, or for a double its window."""
    header, position = read_bits(data, position, as_int(24))
    if encoding >= _HISTOGRAM_ST:
        samples, histogram[HINT], start_times = header >> 8 & 0x3FFF, header >> 22, header & 0xFF
    else:
        samples, histogram[HINT], start_times = header >> 8, header >> 6 & 3, 0
    is_float = encoding in (_FLOAT_HISTOGRAM, _FLOAT_HISTOGRAM_ST)
    histogram[IS_FLOAT] = is_float
    if samples:
        position = _read_layout(data, position, histogram)
    if position < 0:
        return _MALFORMED
    ts_ms = step_ms = as_int(0)
    for sample in range(samples):
        change_ms, position = read_varbit(data, position)
        step_ms += change_ms if sample else 0
        ts_ms += step_ms if sample else change_ms
        k = COUNT
        while k < histogram[NEGATIVE_BUCKETS + 1]:
            is_double = is_float or k == SUM
            if sample == 0:
                trends[k] = 0
                if is_double:
                    histogram[k], position = peek(data, position), position + 64
                elif k <= ZERO_COUNT:
                    histogram[k], position = read_unsigned_varbit(data, position)
                else:
                    histogram[k], position = read_varbit(data, position)
            elif is_double:
                flips, trends[k], position = read_xor(data, position, trends[k])
                histogram[k] ^= flips
            else:
                change, position = read_varbit(data, position)
                trends[k] += change
                histogram[k] += trends[k]
            if k == SUM and sample and histogram[SUM] == STALE_BITS:
                break
            k = histogram[POSITIVE_BUCKETS] if k == SUM else k + 1
        position = _skip_start_time(data, position, start_times, sample)
        if position > end:
            return _MALFORMED
        if start_ms <= ts_ms <= end_ms:
            rows[count + 1, 1], rows[count + 1, 2] = (
                ts_ms,
                put_histogram(out, rows[count, 2], ts_ms, histogram),
            )
            count += 1
            if rows[count, 2] < 0:
                return _NO_ROOM
    return count


@helper
def _read_layout(data: U8, position: int, histogram: MutI64) -> int:
    """What all the histograms of a chunk share. Negative if it is too large."""
    exponent, position = read_bits(data, position, as_int(8))
    histogram[THRESHOLD] = (exponent - 244 + 1023) << 52 if exponent else 0
    if exponent == 255:
        histogram[THRESHOLD], position = peek(data, position), position + 64
    histogram[SCHEMA], position = read_varbit(data, position)
    used, positive, negative = FIRST_LIST, 0, 0
    for numbers in (POSITIVE_SPANS, NEGATIVE_SPANS, BOUNDS):
        size = 0
        if numbers != BOUNDS or histogram[SCHEMA] == CUSTOM_SCHEMA:
            size, position = read_unsigned_varbit(data, position)
        if not 0 <= size <= (len(histogram) - used) // 2:
            return _MALFORMED
        histogram[numbers] = used
        for _ in range(size):
            number, position = read_unsigned_varbit(data, position)
            if numbers != BOUNDS:
                if not 0 <= number <= len(histogram):
                    return _MALFORMED
                positive += number * (numbers == POSITIVE_SPANS)
                negative += number * (numbers == NEGATIVE_SPANS)
                histogram[used], position = read_varbit(data, position)
                used += 1
                histogram[used] = number
            elif number:
                histogram[used] = np.float64((number - 1) / 1000).view(np.int64)
            else:
                histogram[used], position = peek(data, position), position + 64
            used += 1
        histogram[numbers + 1] = used
    histogram[POSITIVE_BUCKETS] = used
    histogram[POSITIVE_BUCKETS + 1] = histogram[NEGATIVE_BUCKETS] = used + positive
    histogram[NEGATIVE_BUCKETS + 1] = used + positive + negative
    return position if used + positive + negative <= len(histogram) else _MALFORMED
