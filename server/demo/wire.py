"""Writes remote-write 1.0 bodies, laid out as Prometheus's are, from labels encoded in advance."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import cramjam
import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.jit import I32, I64, U8, I64x2D, MutU8, helper, kernel
from promlake.common.protobuf_writing import MAX_SAMPLE_BYTES, put_varint, varint
from promlake.common.words import PADDING_BYTES, borrowed, copy_bytes

_METRIC_TYPES = {"counter": 1, "gauge": 2, "histogram": 3, "summary": 5}


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def _label(name: str, value: str) -> bytes:
    """A label with an empty value is left out."""
    return _field(1, _field(1, name.encode()) + _field(2, value.encode())) if value else b""


def _compress(message: bytes | NDArray[np.uint8]) -> bytes:
    return bytes(cramjam.snappy.compress_raw(message))


def metadata_body(metadata: Mapping[str, tuple[str, str]]) -> bytes:
    """For each metric's name, its type and its help text."""
    entries = (
        bytes([8, _METRIC_TYPES.get(kind, 0)]) + _field(2, name.encode()) + _field(4, text.encode())
        for name, (kind, text) in metadata.items()
    )
    return _compress(b"".join(_field(3, entry) for entry in entries))


def samples_body(series: Iterable[tuple[Mapping[str, str], Iterable[tuple[int, float]]]]) -> bytes:
    """For a few series, each given as its labels and pairs of a time in milliseconds and a value."""
    entries = (
        b"".join(_label(*pair) for pair in sorted(labels.items()))
        + b"".join(_field(2, struct.pack("<BdB", 9, value, 16) + varint(ts_ms)) for ts_ms, value in samples)
        for labels, samples in series
    )
    return _compress(b"".join(_field(1, entry) for entry in entries))


@dataclass(frozen=True)
class EncodedLabels:
    """Every machine's labels at one moment, as pieces of protobuf.

    A row's labels are a list of pieces. Those from `constants` on are slots, which each machine fills.
    """

    piece_offsets: NDArray[np.int64]
    pieces: NDArray[np.int32]
    constants: int
    slots: int
    text_offsets: NDArray[np.int64]
    text: NDArray[np.uint8]
    max_series_bytes: int

    def body(
        self,
        machines: NDArray[np.int32],
        rows: NDArray[np.int32],
        ts_ms: NDArray[np.int64],
        values: NDArray[np.float64],
    ) -> bytes:
        """A request with a row of `ts_ms`, none negative, and of `values` for each series."""
        room_bytes = len(rows) * (self.max_series_bytes + PADDING_BYTES) + ts_ms.size * MAX_SAMPLE_BYTES
        out = np.empty(room_bytes + PADDING_BYTES, np.uint8)
        layout = (self.piece_offsets, self.pieces, self.constants, self.slots, self.text_offsets, self.text)
        return _compress(out[: _encode(machines, rows, ts_ms, values.view(np.int64), *layout, out)])


class LabelTemplates:
    """Label sets in which a value written as `$name` is each machine's variable of that name."""

    def __init__(self, label_sets: Sequence[Mapping[str, str]], machines: int) -> None:
        rows = [_pieces_of(labels) for labels in label_sets]
        distinct = dict.fromkeys(piece for row in rows for piece in row)
        self._constants = [piece for piece in distinct if isinstance(piece, bytes)]
        slots = [piece for piece in distinct if not isinstance(piece, bytes)]
        numbers = {piece: number for number, piece in enumerate([*self._constants, *slots])}
        self._piece_offsets = offsets_of(np.array([len(row) for row in rows]))
        self._pieces = np.array([numbers[piece] for row in rows for piece in row], np.int32)
        self._slots = slots
        self._rows_using = np.zeros((len(numbers), len(rows)), bool)
        self._rows_using[self._pieces, np.arange(len(rows)).repeat(np.diff(self._piece_offsets))] = True
        self._rows_using = self._rows_using[len(self._constants) :]
        self._filled = [[b""] * len(slots) for _ in range(machines)]

    def fill(self, machine: int, variables: Mapping[str, str]) -> NDArray[np.bool_]:
        """Set some of a machine's variables, and return the rows whose labels that changes."""
        filled, changed = self._filled[machine], []
        for slot, (name, variable) in enumerate(self._slots):
            if variable in variables and filled[slot] != (label := _label(name, variables[variable])):
                filled[slot] = label
                changed.append(slot)
        return np.logical_or.reduce(self._rows_using[changed])

    def encoded(self) -> EncodedLabels:
        texts = self._constants + [text for filled in self._filled for text in filled]
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        constants = len(self._constants)
        by_machine = lengths[constants:].reshape(len(self._filled), len(self._slots))
        longest = np.concatenate([lengths[:constants], by_machine.max(axis=0)])
        return EncodedLabels(
            self._piece_offsets,
            self._pieces,
            constants,
            len(self._slots),
            offsets_of(lengths),
            np.frombuffer(b"".join([*texts, bytes(PADDING_BYTES)]), np.uint8),
            int(np.add.reduceat(longest[self._pieces], self._piece_offsets[:-1]).max()),
        )


def _pieces_of(labels: Mapping[str, str]) -> list[bytes | tuple[str, str]]:
    pieces: list[bytes | tuple[str, str]] = []
    for name, value in sorted(labels.items()):
        if value.startswith("$"):
            pieces.append((name, value[1:]))
        elif pieces and isinstance(pieces[-1], bytes):
            pieces[-1] += _label(name, value)
        else:
            pieces.append(_label(name, value))
    return pieces


@helper
def _sample_bytes(ts_ms: int, value_bits: int) -> int:
    """Protobuf leaves out a value of zero."""
    size = 2 if value_bits == 0 else 11
    while ts_ms >= 128:
        ts_ms >>= 7
        size += 1
    return size


@kernel
def _encode(
    machines: I32,
    rows: I32,
    ts_ms: I64x2D,
    value_bits: I64x2D,
    piece_offsets: I64,
    pieces: I32,
    constants: int,
    slots: int,
    text_offsets: I64,
    text: U8,
    out: MutU8,
) -> int:
    """Writes the plain protobuf, and returns its size."""
    text, out = borrowed(text), borrowed(out)
    at = 0
    for i in range(len(rows)):
        first, end, own = piece_offsets[rows[i]], piece_offsets[rows[i] + 1], machines[i] * slots
        size = 0
        for j in range(ts_ms.shape[1]):
            size += 2 + _sample_bytes(ts_ms[i, j], value_bits[i, j])
        for p in range(first, end):
            piece = pieces[p] + (own if pieces[p] >= constants else 0)
            size += text_offsets[piece + 1] - text_offsets[piece]
        out[at] = 0x0A
        at = put_varint(out, at + 1, size)
        for p in range(first, end):
            piece = pieces[p] + (own if pieces[p] >= constants else 0)
            length = text_offsets[piece + 1] - text_offsets[piece]
            copy_bytes(text, text_offsets[piece], length, out, at)
            at += length
        for j in range(ts_ms.shape[1]):
            bits = value_bits[i, j]
            out[at], out[at + 1] = 0x12, _sample_bytes(ts_ms[i, j], bits)
            at += 2
            if bits != 0:
                out[at] = 0x09
                for k in range(8):
                    out[np.uint64(at + 1 + k)] = bits >> 8 * k & 255
                at += 9
            out[at] = 0x10
            at = put_varint(out, at + 1, ts_ms[i, j])
    return at
