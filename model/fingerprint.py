"""A series' fingerprint: 128 bits that depend on its labels but not on their order.

This is a stored format. Each label, `__name__` included, is hashed as the UTF-8 bytes of its name, the
byte 0xFF and the bytes of its value, with MurmurHash3 x64 128 and seed 0. The two 64-bit halves are each
summed over the labels, modulo 2^64. Parquet holds the first sum and then the second, little-endian.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import string_buffers
from promlake.common.jit import I32, I64, U8, MutU64x2D, helper, kernel
from promlake.common.words import PADDING_BYTES, as_int, leading_word, word_at

from .labels import LabelRows

# No UTF-8 text holds this byte, so a name cannot run into its value.
SEPARATOR = 0xFF

_C1 = np.uint64(0x87C37B91114253D5)
_C2 = np.uint64(0x4CF5AD432745937F)
_AVALANCHE_1 = np.uint64(0xFF51AFD7ED558CCD)
_AVALANCHE_2 = np.uint64(0xC4CEB9FE1A85EC53)


def fingerprints_of(rows: LabelRows) -> NDArray[np.uint64]:
    """One row of two halves for each label set."""
    joined = label_texts(rows)
    bounds, text = string_buffers(joined)
    padded = np.concatenate([text, np.zeros(PADDING_BYTES, np.uint8)])
    fingerprints = np.zeros((len(rows), 2), np.uint64)
    _sum_hashes(rows.offsets, rows.pairs, bounds, padded, np.empty((len(joined), 2), np.uint64), fingerprints)
    return fingerprints


def label_texts(rows: LabelRows) -> pa.BinaryArray:
    """What is hashed for each pair."""
    separator = pa.scalar(bytes([SEPARATOR]), pa.binary())
    return pc.binary_join_element_wise(rows.names.view(pa.binary()), rows.values.view(pa.binary()), separator)


@helper
def murmur3(data: U8, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    """MurmurHash3 x64 128, seed 0, of some bytes of a padded array."""
    h1 = h2 = np.uint64(0)
    position, left = start, length
    while left >= 16:
        h1 ^= _scramble(word_at(data, position), _C1, np.uint64(31), _C2)
        h1 = (_rotate(h1, np.uint64(27)) + h2) * np.uint64(5) + np.uint64(0x52DCE729)
        h2 ^= _scramble(word_at(data, position + 8), _C2, np.uint64(33), _C1)
        h2 = (_rotate(h2, np.uint64(31)) + h1) * np.uint64(5) + np.uint64(0x38495AB5)
        position += 16
        left -= 16
    # An absent tail is a zero word, which scrambles to zero.
    h1 ^= _scramble(leading_word(data, position, left), _C1, np.uint64(31), _C2)
    h2 ^= _scramble(leading_word(data, position + 8, left - 8 if left > 8 else 0), _C2, np.uint64(33), _C1)
    h1 ^= np.uint64(length)
    h2 ^= np.uint64(length)
    h1 += h2
    h2 += h1
    h1, h2 = _avalanche(h1), _avalanche(h2)
    h1 += h2
    return h1, h2 + h1


@helper
def _rotate(word: np.uint64, bits: np.uint64) -> np.uint64:
    return (word << bits) | (word >> (np.uint64(64) - bits))


@helper
def _scramble(word: np.uint64, before: np.uint64, bits: np.uint64, after: np.uint64) -> np.uint64:
    return _rotate(word * before, bits) * after


@helper
def _avalanche(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(33))) * _AVALANCHE_1
    word = (word ^ (word >> np.uint64(33))) * _AVALANCHE_2
    return word ^ (word >> np.uint64(33))


@kernel
def _sum_hashes(offsets: I64, pairs: I32, bounds: I32, text: U8, hashes: MutU64x2D, sums: MutU64x2D) -> None:
    for pair in range(len(hashes)):
        start = as_int(bounds[pair])
        hashes[pair, 0], hashes[pair, 1] = murmur3(text, start, bounds[pair + 1] - start)
    for row in range(len(sums)):
        for position in range(offsets[row], offsets[row + 1]):
            sums[row, 0] += hashes[pairs[position], 0]
            sums[row, 1] += hashes[pairs[position], 1]
