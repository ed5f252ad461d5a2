"""Many short texts in one buffer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import strings_of
from promlake.common.jit import U8, MutU8, helper
from promlake.common.words import PADDING_BYTES
from promlake.query.engine.kernels.integers import unsigned


class Texts(NamedTuple):
    """`data` goes on past the last text, so that texts can be copied a word at a time."""

    offsets: NDArray[np.int64]
    data: NDArray[np.uint8]

    @classmethod
    def blank(cls, offsets: NDArray[np.int64]) -> Texts:
        return cls(offsets, room_for(offsets[-1]))

    @property
    def content(self) -> NDArray[np.uint8]:
        return self.data[: self.offsets[-1]]

    def to_arrow(self) -> pa.StringArray:
        return strings_of(self.offsets.astype(np.int32), self.content.copy())


def room_for(size: int) -> NDArray[np.uint8]:
    return np.empty(size + PADDING_BYTES, np.uint8)


def bytes_of(text: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(text, np.uint8)


@helper
def copy(source: U8, first: int, end: int, out: MutU8, at: int) -> int:
    """Returns where the copy ends."""
    for k in range(end - first):
        out[unsigned(at + k)] = source[unsigned(first + k)]
    return at + end - first
