"""Encodings that are newer than the Prometheus at hand, spelled out bit by bit from their description."""

import struct
from pathlib import Path

import numpy as np
import pytest

from promlake.ingest.history.span import EVER
from promlake.ingest.history.tsdb.binary import padded
from promlake.ingest.history.tsdb.chunks import decode_chunks
from tests.support.remote_write import REQUEST_CLASSES, STALE


def bits(number, width):
    return f"{number % 2**width:0{width}b}"


def double(value):
    return bits(int.from_bytes(struct.pack(">d", value)), 64)


def decoded(encoding, *codes):
    text = "".join(codes).replace(" ", "")
    chunk = bytes([encoding]) + int(text + "0" * (-len(text) % 8), 2).to_bytes(-(-len(text) // 8))
    damage = []
    points = decode_chunks(padded(chunk), *np.array([[0], [len(chunk)], [0]]), EVER, Path("c"), damage.append)
    series = REQUEST_CLASSES[1]().timeseries.add()
    series.ParseFromString(b"".join(points.fields.to_pylist()))
    return series, damage


@pytest.mark.parametrize("has_start_times", [False, True])
def test_xor2(has_start_times):
    # 2 and 3 differ in the one bit after twelve zeros.
    samples = [
        (bits(2 * 50, 8) + double(2), 50, 2),
        (bits(10, 8) + "110" + bits(12, 5) + bits(1, 6) + "1", 60, 3),
        ("0", 70, 3),
        ("10 0 1", 80, 2),
        ("11111", 90, STALE),
        ("0", 100, 2),
        ("110" + bits(-4, 13) + "10 1", 106, 3),
        ("1110" + bits(5000, 20) + "111", 5112, STALE),
        ("11110" + bits(2**30, 64) + "0", 10118 + 2**30, 3),
        ("10 1" + bits(0, 5) + bits(1, 6) + "1", 15124 + 2**31, -3),
    ]
    header, start_times = "0" * 8, [""] * 10
    if has_start_times:
        header, start_times = "1" + bits(3, 7), [bits(8, 8), "", "", "10 011", *["0"] * 6]
    codes = (code + start_time for (code, _, _), start_time in zip(samples, start_times, strict=True))
    series, damage = decoded(4, bits(len(samples), 16), header, *codes)
    assert [(one.timestamp, double(one.value)) for one in series.samples] == [
        (ts_ms, double(value)) for _, ts_ms, value in samples
    ]
    assert damage == []


def test_histograms_with_start_times():
    header = "11" + bits(2, 14) + "1" + bits(1, 7)
    layout = bits(0, 8) + "10 010" + "10 001 10 001 10 011" + "0"
    first = "110 010100" + "10 100" + "0" + double(1.5) + "10 100" + bits(6, 8)
    second = "110 001010" + "10 001" + "0" + "0" + "10 001" + "10 010"
    series, damage = decoded(5, header, layout, first, second)
    assert [
        (one.timestamp, one.count_int, one.sum, one.schema, one.reset_hint, one.positive_deltas)
        for one in series.histograms
    ] == [(20, 4, 1.5, 2, 3, [4]), (30, 5, 1.5, 2, 3, [5])]
    assert damage == []


def test_an_unknown_encoding_is_named():
    series, damage = decoded(9, bits(1, 16), bits(0, 8), double(1))
    assert (len(series.samples), damage) == (0, ["c: some chunks have unknown encoding 9"])
