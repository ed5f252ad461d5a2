"""The labels of a parsed request, which become strings only for the series that the store asks about."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of, strings_of
from promlake.common.jit import I32, I64, U8, I32x2D, MutI32, MutU8, brief_kernel
from promlake.model.labels import LabelRows

from .parsing import NAME_LENGTH, TEXT_START, VALUE_LENGTH


@dataclass(slots=True)
class DecodedLabels:
    """Series `i` has the pairs `labels[ends[i]:ends[i + 1]]`; parsing.py describes a pair's columns."""

    ends: NDArray[np.int64]
    labels: NDArray[np.int32]
    pairs: NDArray[np.int32]
    hashes: NDArray[np.uint64]
    text: NDArray[np.uint8]

    def rows(self, positions: NDArray[np.int64]) -> LabelRows:
        """Only the pairs in use become strings: the others need not be UTF-8."""
        offsets = offsets_of(self.ends[positions + 1] - self.ends[positions])
        labels, used = np.empty(offsets[-1], np.int32), np.empty(len(self.pairs), np.int32)
        count, name_bytes, value_bytes = _renumber(
            self.ends, self.labels, self.pairs, positions, np.zeros(len(used), np.int32), used, labels
        )
        names = np.empty(count + 1, np.int32), np.empty(name_bytes, np.uint8)
        values = np.empty(count + 1, np.int32), np.empty(value_bytes, np.uint8)
        _copy_texts(self.pairs, self.text, used[:count], *names, *values)
        return LabelRows(offsets, labels, strings_of(*names), strings_of(*values))


@brief_kernel
def _renumber(
    ends: I64, labels: I32, pairs: I32x2D, positions: I64, seen: MutI32, used: MutI32, out: MutI32
) -> tuple[int, int, int]:
    """Number the series' pairs as they appear. Return their count, and the bytes of names and of values."""
    count = at = name_bytes = value_bytes = 0
    for series in positions:
        for label in range(ends[series], ends[series + 1]):
            pair = labels[label]
            if not seen[pair]:
                used[count] = pair
                seen[pair] = count = count + 1
                name_bytes += pairs[pair, NAME_LENGTH]
                value_bytes += pairs[pair, VALUE_LENGTH]
            out[at] = seen[pair] - 1
            at += 1
    return count, name_bytes, value_bytes


@brief_kernel
def _copy_texts(
    pairs: I32x2D, text: U8, used: I32, name_ends: MutI32, names: MutU8, value_ends: MutI32, values: MutU8
) -> None:
    name_ends[0] = value_ends[0] = 0
    for i, pair in enumerate(used):
        name_start, name_bytes = pairs[pair, TEXT_START], pairs[pair, NAME_LENGTH]
        for k in range(name_bytes):
            names[name_ends[i] + k] = text[name_start + k]
        for k in range(pairs[pair, VALUE_LENGTH]):
            values[value_ends[i] + k] = text[name_start + name_bytes + 1 + k]
        name_ends[i + 1] = name_ends[i] + name_bytes
        value_ends[i + 1] = value_ends[i] + pairs[pair, VALUE_LENGTH]
