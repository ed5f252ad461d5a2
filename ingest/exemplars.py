"""Exemplars: a time, a value and a few labels of their own."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, strings_of
from promlake.common.jit import U8, I32x2D, MutI32, MutI64x2D, MutU8, kernel
from promlake.common.words import PADDING_BYTES, as_int, copy_bytes, same_bytes, word_at
from promlake.model.tables import LABEL_MAP, PAYLOADS, Table

from .problems import (
    BAD_EXEMPLAR_LABELS,
    EXEMPLAR_TOO_LONG,
    EXPANDS_TOO_FAR,
    MALFORMED,
    MAX_EXEMPLAR_CHARACTERS,
)
from .wire import BYTES, FIXED64, VARINT, count_characters, read_field, read_label, read_varint

_MAX_BYTES = 4 * MAX_EXEMPLAR_CHARACTERS


class DecodedExemplars:
    """Every given exemplar, whatever its entry in `problems`. `failure` is the whole request's problem."""

    def __init__(
        self,
        data: NDArray[np.uint8],
        extents: NDArray[np.int32],
        symbols: NDArray[np.int32] | None,
        max_bytes: int,
    ) -> None:
        count, wire_bytes = len(extents), int((extents[:, 1] - extents[:, 0]).sum())
        self._numbers = np.zeros((2, count), np.int64)
        self._label_ends = np.zeros(count + 1, np.int32)
        # Names and values take turns, and each takes at least a byte on the wire.
        self._text_ends = np.zeros(wire_bytes + 1, np.int32)
        self._text = np.empty(min(count * _MAX_BYTES, max_bytes) + PADDING_BYTES, np.uint8)
        self.problems = np.zeros(count, np.uint8)
        self.failure = _read_exemplars(
            data,
            extents,
            symbols is not None,
            np.empty((0, 2), np.int32) if symbols is None else symbols,
            self._numbers,
            self._label_ends,
            self._text_ends,
            self._text,
            self.problems,
        )
        self.ts_ms = self._numbers[0]

    def payload(self) -> pa.RecordBatch:
        count = 2 * int(self._label_ends[-1])
        texts = strings_of(self._text_ends[: count + 1], self._text)
        names, values = (texts.take(arrow_of(np.arange(first, count, 2))) for first in (0, 1))
        labels = pa.MapArray.from_arrays(arrow_of(self._label_ends), names, values, type=LABEL_MAP)
        columns = [arrow_of(self._numbers[1].view(np.float64)), labels]
        return pa.RecordBatch.from_arrays(columns, schema=PAYLOADS[Table.EXEMPLARS])


@kernel
def _read_exemplars(
    data: U8,
    extents: I32x2D,
    is_v2: bool,
    symbols: I32x2D,
    numbers: MutI64x2D,
    label_ends: MutI32,
    text_ends: MutI32,
    text: MutU8,
    problems: MutU8,
) -> int:
    labels = 0
    for row in range(len(extents)):
        position, end = as_int(extents[row, 0]), as_int(extents[row, 1])
        problem, characters, name_reference = 0, 0, -1
        while position < end:
            tag, start, position = read_field(data, position, end)
            if tag == 2 << 3 | FIXED64:
                numbers[1, row] = word_at(data, start)
            elif tag == 3 << 3 | VARINT:
                numbers[0, row] = read_varint(data, start, position)[0]
            elif tag == 1 << 3 | BYTES or (is_v2 and tag == 1 << 3 | VARINT):
                while start < position and not problem:
                    if is_v2:
                        reference, start = read_varint(data, start, position)
                        if start > position:
                            return MALFORMED
                        if not 0 <= reference < len(symbols):
                            problem = BAD_EXEMPLAR_LABELS
                            break
                        if name_reference < 0:
                            name_reference = reference
                            continue
                        name, value = as_int(symbols[name_reference, 0]), as_int(symbols[reference, 0])
                        name_length = as_int(symbols[name_reference, 1])
                        value_length, name_reference = as_int(symbols[reference, 1]), -1
                    else:
                        name, name_length, value, value_length = read_label(data, start, position)
                        start = position
                        if name < 0:
                            return MALFORMED
                    if value_length == 0:
                        continue
                    if name_length + value_length > _MAX_BYTES:
                        problem = EXEMPLAR_TOO_LONG
                        break
                    in_name = count_characters(data, name, name + name_length)
                    in_value = count_characters(data, value, value + value_length)
                    characters += in_name + in_value
                    if in_name <= 0 or in_value < 0:
                        problem = BAD_EXEMPLAR_LABELS
                    elif characters > MAX_EXEMPLAR_CHARACTERS:
                        problem = EXEMPLAR_TOO_LONG
                    for earlier in range(as_int(label_ends[row]), labels):
                        other = as_int(text_ends[2 * earlier])
                        if text_ends[2 * earlier + 1] - other == name_length and same_bytes(
                            data, name, text, other, name_length
                        ):
                            problem = BAD_EXEMPLAR_LABELS
                    if problem:
                        break
                    used = as_int(text_ends[2 * labels])
                    if used + name_length + value_length + PADDING_BYTES > len(text):
                        return EXPANDS_TOO_FAR
                    copy_bytes(data, name, name_length, text, used)
                    copy_bytes(data, value, value_length, text, used + name_length)
                    text_ends[2 * labels + 1] = used + name_length
                    text_ends[2 * labels + 2] = used + name_length + value_length
                    labels += 1
            elif tag >> 3 <= 3:
                return MALFORMED
        problems[row] = BAD_EXEMPLAR_LABELS if name_reference >= 0 else problem
        label_ends[row + 1] = labels
    return 0
