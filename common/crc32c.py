"""The checksum of Prometheus's files and streams, for kernels."""

import numpy as np
from numpy.typing import NDArray

from .jit import U8, helper
from .words import as_int, word_at


def _castagnoli_tables() -> NDArray[np.int64]:
    """Row n is the checksum of each byte followed by n zeros."""
    rows, remainders = [], np.arange(256)
    for _ in range(8):
        for _ in range(8):
            remainders = (remainders >> 1) ^ (remainders & 1) * 0x82F63B78
        rows.append(remainders)
    return np.stack(rows)


_CASTAGNOLI = _castagnoli_tables()


@helper
def crc32c(data: U8, position: int, end: int, earlier: int) -> int:
    remainder = earlier ^ 0xFFFFFFFF
    while position + 8 <= end:
        word = as_int(word_at(data, position)) ^ remainder
        remainder = 0
        for k in range(8):
            remainder ^= _CASTAGNOLI[7 - k, (word >> 8 * k) & 0xFF]
        position += 8
    while position < end:
        remainder = _CASTAGNOLI[0, (remainder ^ data[position]) & 0xFF] ^ (remainder >> 8)
        position += 1
    return remainder ^ 0xFFFFFFFF
