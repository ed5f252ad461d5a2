"""Writes Snappy's block format in a kernel, for a writer that knows where its text repeats."""

import numpy as np

from promlake.common.jit import Int, MutU8, helper

_SHORT_LITERAL_BYTES, _LONGEST_COPY_BYTES = 60, 64
_TWO_BYTE_LENGTH, _TWO_BYTE_DISTANCE, _FOUR_BYTE_DISTANCE = 61 << 2, 2, 3
MOST_ELEMENT_BYTES = 5


@helper
def begin_literal(out: MutU8, at: Int, length: Int) -> Int:
    """The caller appends that many bytes, from 1 to 65,536, at the position returned."""
    if length <= _SHORT_LITERAL_BYTES:
        out[np.uint64(at)] = (length - 1) << 2
        return at + 1
    out[at], out[at + 1], out[at + 2] = _TWO_BYTE_LENGTH, (length - 1) & 255, (length - 1) >> 8
    return at + 3


@helper
def put_copy(out: MutU8, at: Int, distance: Int, length: Int) -> Int:
    """Repeats what came `distance` bytes earlier in the plain text. It may write two bytes too many."""
    is_near = distance < 1 << 16
    while length > 0:
        part = min(length, _LONGEST_COPY_BYTES)
        out[np.uint64(at)] = (part - 1) << 2 | (_TWO_BYTE_DISTANCE if is_near else _FOUR_BYTE_DISTANCE)
        for k in range(4):
            out[np.uint64(at + 1 + k)] = distance >> 8 * k & 255
        at += 3 if is_near else 5
        length -= part
    return at
