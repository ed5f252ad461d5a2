"""The codes of Prometheus's chunks, for kernels. Each reader takes a position in bits, and returns the next.

Reading past the end is harmless, so a caller checks the position only once a sample.
"""

import numpy as np

from promlake.common.jit import U8, helper
from promlake.common.words import as_int

from .binary import big_endian

# By the number of ones that a code starts with.
_VARBIT_WIDTHS = (0, 3, 6, 9, 12, 18, 25, 56, 64)


@helper
def peek(data: U8, position: int) -> int:
    """The next 64 bits."""
    byte, used = position >> 3, position & 7
    return big_endian(data, byte) << used | as_int(data[min(byte + 8, len(data) - 1)]) >> (8 - used)


@helper
def read_bits(data: U8, position: int, width: int) -> tuple[int, int]:
    number = as_int(np.uint64(peek(data, position)) >> np.uint64(64 - width)) if width else 0
    return number, position + width


@helper
def read_ones(data: U8, position: int, most: int) -> tuple[int, int]:
    """A prefix: ones, ended by a zero unless there are `most` of them."""
    word, ones = peek(data, position), 0
    while ones < most and word << ones < 0:
        ones += 1
    return ones, position + min(ones + 1, most)


@helper
def read_lopsided(data: U8, position: int, width: int) -> tuple[int, int]:
    """A signed number whose range reaches one further up than down."""
    number, position = read_bits(data, position, width)
    if 0 < width < 64 and number > 1 << (width - 1):
        number -= 1 << width
    return number, position


@helper
def read_varbit(data: U8, position: int) -> tuple[int, int]:
    ones, position = read_ones(data, position, as_int(8))
    return read_lopsided(data, position, _VARBIT_WIDTHS[ones])


@helper
def read_unsigned_varbit(data: U8, position: int) -> tuple[int, int]:
    ones, position = read_ones(data, position, as_int(8))
    return read_bits(data, position, _VARBIT_WIDTHS[ones])


@helper
def read_unaligned_varint(data: U8, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, position = read_bits(data, position, as_int(8))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number, position


@helper
def read_change(data: U8, position: int, window: int, has_new_window: bool) -> tuple[int, int, int]:
    """The bits to flip, their window and the position. A window is 64 x the leading zeros + a width."""
    if has_new_window:
        window, position = read_bits(data, position, as_int(11))
    width = (window & 63) or 64
    flips, position = read_bits(data, position, width)
    return flips << ((64 - (window >> 6) - width) & 63), window, position


@helper
def read_xor(data: U8, position: int, window: int) -> tuple[int, int, int]:
    """Like `read_change`, after a prefix that says whether anything changed."""
    ones, position = read_ones(data, position, as_int(2))
    return read_change(data, position, window, ones == 2) if ones else (0, window, position)
