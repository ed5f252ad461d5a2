"""Label sets as bytes, written all at once, a column at a time or, with many names, pair by pair."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import orjson
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import offsets_of, ranges_within, string_buffers
from promlake.common.jit import I32, U8, I32x2D, MutI64, MutU8, brief_kernel, helper, kernel
from promlake.common.words import PADDING_BYTES, borrowed
from promlake.model.labels import LabelRows, LabelTable, PackedLabels
from promlake.query.engine.kernels.hashing import xxh64
from promlake.query.engine.kernels.integers import signed, unsigned

from .texts import Texts, bytes_of, copy, room_for

_QUOTE, _BACKSLASH, _OPENING, _CLOSING, _COMMA, _COLON = b'"\\{},:'
_ESCAPES = {ord("\n"): b"\\n", ord("\r"): b"\\r", ord("\t"): b"\\t", _QUOTE: b'\\"', _BACKSLASH: b"\\\\"}
# How each byte is written in a JSON string.
_SPELLINGS = [_ESCAPES.get(byte, b"\\u%04x" % byte if byte < 0x20 else bytes([byte])) for byte in range(256)]
_SPELLING_OFFSETS = offsets_of(np.array([len(spelling) for spelling in _SPELLINGS])).astype(np.int32)
_SPELLING_BYTES = bytes_of(b"".join(_SPELLINGS))
_NO_BYTES = np.empty(0, np.uint8)
_LONG_TEXT = 255
_FIRST_PASS_ROWS, _ROWS_PER_PASS = 256, 4096
_PASS_BYTES = 16 << 20
_TYPICAL_VALUE_BYTES = 128
_LONGEST_SPELLING = 6
_ONE_EMPTY_SET = Texts(np.array([0, 2]), bytes_of(b"{}" + bytes(PADDING_BYTES)))

_Write = Callable[[int, NDArray[np.int64], NDArray[np.uint8]], None]


def json_batches(labels: LabelTable, max_bytes: int) -> Iterable[tuple[int, Texts]]:
    """As `LabelWriter.batches`. The few sets of a panel take one call."""
    if labels.size == 1 and not labels.names:
        return [(0, _ONE_EMPTY_SET)]
    if labels.size and labels.packed and (texts := _packed_json(labels.packed, max_bytes)):
        return [(0, texts)]
    return LabelWriter(labels).batches(max_bytes)


def _packed_json(packed: PackedLabels, max_bytes: int) -> Texts | None:
    """None if they are unusually long."""
    names, (name_count, size) = b"\0".join([*map(orjson.dumps, packed.names), b""]), packed.codes.shape
    out = room_for(min((size + 1) * (len(names) + (name_count + 1) * _TYPICAL_VALUE_BYTES), max_bytes))
    offsets = np.zeros(size + 1, np.int64)
    fits = _write_sets(bytes_of(names), *packed.texts(), _SPELLING_OFFSETS, _SPELLING_BYTES, offsets, out)
    return Texts(offsets, out[: offsets.item(-1) + PADDING_BYTES]) if fits else None


class LabelWriter:
    """Writes JSON objects, or else the length-prefixed form in which Prometheus hashes labels."""

    def __init__(self, labels: LabelTable, as_json: bool = True) -> None:
        self._as_json = as_json
        self._columns = []
        self._labels = labels
        for name in () if labels.is_sparse else labels.names:
            column = labels.column(name)
            prefix = b',%b:"' % orjson.dumps(name) if as_json else _with_length(name.encode())
            self._columns.append(
                (np.ascontiguousarray(column.codes), bytes_of(prefix), *string_buffers(column.values))
            )

    def batches(self, max_bytes: int) -> Iterator[tuple[int, Texts]]:
        """Consecutive sets, with the row of the first. Only a batch of one may be larger than asked."""
        for start, lengths, write in self._passes():
            # The opening brace takes the place of the first comma.
            offsets = offsets_of(np.maximum(lengths, 1) + 1 if self._as_json else lengths)
            for first, end in ranges_within(offsets, max_bytes):
                own = offsets[first : end + 1] - offsets[first]
                # One set can be larger than any batch. It is copied again on its way out.
                with work.holding(4 * int(own[-1])) if own[-1] > max_bytes else contextlib.nullcontext():
                    data = room_for(own[-1])
                write(first, own[:-1].copy(), data)
                if self._as_json:
                    data[own[:-1]], data[own[1:] - 1] = _OPENING, _CLOSING
                yield start + first, Texts(own, data)

    def _passes(self) -> Iterator[tuple[int, NDArray[np.int64], _Write]]:
        """The first set of each, the sets' lengths, and what writes some of them at their cursors."""
        if self._labels.is_sparse:
            for start, rows in self._labels.passes():
                writer = _PairWriter(rows, self._as_json)
                yield start, rows.sums(writer.pair_bytes), writer.write
            return
        # Measuring reads every value, and cannot be interrupted. So passes grow only while they are short.
        start, step = 0, _FIRST_PASS_ROWS
        while start < self._labels.size:
            lengths = np.zeros(min(step, self._labels.size - start), np.int64)
            self._write(start, 0, lengths, _NO_BYTES)
            yield start, lengths, functools.partial(self._write, start)
            if (start := start + step) < self._labels.size:
                step = min(max(_PASS_BYTES * step // max(int(lengths.sum()), 1), 1), _ROWS_PER_PASS)

    def _write(self, start: int, first: int, cursors: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        for codes, prefix, offsets, data in self._columns:
            own = codes[start + first : start + first + len(cursors)]
            _write_column(
                own, prefix, offsets, data, self._as_json, _SPELLING_OFFSETS, _SPELLING_BYTES, cursors, out
            )


def _with_length(text: bytes) -> bytes:
    size = len(text)
    return (bytes([size]) if size < _LONG_TEXT else bytes([_LONG_TEXT]) + size.to_bytes(3, "little")) + text


class _PairWriter:
    """Writes the pairs' names as one column, and their values as another."""

    def __init__(self, rows: LabelRows, as_json: bool) -> None:
        self._rows, self._as_json = rows, as_json
        self._columns = []
        for prefix, texts in zip((b',"', b':"') if as_json else (b"", b""), rows.texts, strict=True):
            offsets, data = string_buffers(texts)
            # Code 0 means absent, so the pairs count from 1.
            self._columns.append((bytes_of(prefix), np.append(offsets[:1], offsets), data))
        self.pair_bytes = np.zeros(len(rows.names), np.int64)
        self._write(np.arange(len(rows.names), dtype=np.int32), self.pair_bytes, _NO_BYTES)

    def write(self, first: int, cursors: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        offsets = self._rows.offsets[first : first + len(cursors) + 1]
        pairs = self._rows.pairs[offsets[0] : offsets[-1]]
        places = offsets_of(self.pair_bytes[pairs])
        shifts = cursors - places[offsets[:-1] - offsets[0]]
        self._write(pairs, places[:-1] + shifts.repeat(np.diff(offsets)), out)

    def _write(self, pairs: NDArray[np.int32], cursors: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        codes = pairs + np.int32(1)
        for column in self._columns:
            _write_column(codes, *column, self._as_json, _SPELLING_OFFSETS, _SPELLING_BYTES, cursors, out)


def hash_labels(labels: LabelTable) -> NDArray[np.uint64]:
    """The same hash as Prometheus's."""
    hashes = np.empty(labels.size, np.uint64)
    for first, (offsets, data) in LabelWriter(labels, as_json=False).batches(1 << 20):
        work.checkpoint()
        xxh64(offsets, data, np.empty(4, np.uint64), hashes[first : first + len(offsets) - 1])
    return hashes


@helper
def _is_plain(byte: int) -> bool:
    return (byte >= 0x20) & (byte != _QUOTE) & (byte != _BACKSLASH)


@brief_kernel
def _write_sets(
    names: U8,
    numbers: I32x2D,
    offsets: I32,
    data: U8,
    spelling_offsets: I32,
    spellings: U8,
    set_offsets: MutI64,
    out: MutU8,
) -> bool:
    """`names` are JSON strings, each followed by a zero. Returns False unless it all surely fits."""
    names, out = borrowed(names), borrowed(out)
    at, room = signed(0), len(out) - PADDING_BYTES
    for row in range(numbers.shape[1]):
        start, name_end = at, signed(-1)
        for column in range(numbers.shape[0]):
            name_start = name_end = name_end + 1
            while names[name_end]:
                name_end += 1
            first, end = signed(offsets[numbers[column, row]]), signed(offsets[numbers[column, row] + 1])
            if first == end:
                continue
            if at + name_end - name_start + _LONGEST_SPELLING * (end - first + 1) > room:
                return False
            out[at] = _COMMA
            at = copy(names, name_start, name_end, out, at + 1)
            out[at], out[at + 1] = _COLON, _QUOTE
            at += 2
            for k in range(first, end):
                byte = data[unsigned(k)]
                if _is_plain(byte):
                    out[unsigned(at)], at = byte, at + 1
                    continue
                for place in range(spelling_offsets[byte], spelling_offsets[byte + 1]):
                    out[unsigned(at)] = spellings[unsigned(place)]
                    at += 1
            out[at] = _QUOTE
            at += 1
        # The opening brace takes the place of the first comma.
        at = max(at, start + 1) + 1
        if at > room:
            return False
        out[start], out[at - 1], set_offsets[row + 1] = _OPENING, _CLOSING, at
    return True


@kernel
def _write_column(
    codes: I32,
    prefix: U8,
    offsets: I32,
    data: U8,
    as_json: bool,
    spelling_offsets: I32,
    spellings: U8,
    cursors: MutI64,
    out: MutU8,
) -> None:
    """Write each set's pair at its cursor, and move that on. With no room in `out`, only move it."""
    for row in range(len(codes)):
        if not codes[row]:
            continue
        first, end = signed(offsets[codes[row]]), signed(offsets[codes[row] + 1])
        size, at = end - first, cursors[row]
        is_clean = True
        for k in range(first, end if as_json else first):
            is_clean &= _is_plain(data[unsigned(k)])
        if not len(out):
            for k in range(first, first if is_clean else end):
                size += spelling_offsets[data[k] + 1] - spelling_offsets[data[k]] - 1
            cursors[row] += len(prefix) + size + (1 if as_json or size < _LONG_TEXT else 4)
            continue
        at = copy(prefix, signed(0), len(prefix), out, at)
        if not as_json:
            length = size if size < _LONG_TEXT else size << 8 | _LONG_TEXT
            for k in range(1 if size < _LONG_TEXT else 4):
                out[at] = length >> 8 * k & 255
                at += 1
        if is_clean:
            at = copy(data, first, end, out, at)
        for k in range(first, first if is_clean else end):
            start, stop = signed(spelling_offsets[data[k]]), signed(spelling_offsets[data[k] + 1])
            at = copy(spellings, start, stop, out, at)
        if as_json:
            out[at] = _QUOTE
            at += 1
        cursors[row] = at
