"""A file's bytes in memory, of which only the chunks that are asked for are read and verified."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.jit import I64, Bools, MutBools, kernel

# Where an array starts, the bytes of one of its rows, and the first and end row of each range.
Ranges = tuple[int, int, NDArray[np.int64], NDArray[np.int64]]


class SparseFile(ABC):
    """Thread-safe. Only what `need` has been asked for may be read from `memory`."""

    def __init__(self, memory: memoryview, chunk_bytes: int) -> None:
        self.memory = memory
        self.is_whole = False
        self._chunk_bytes = chunk_bytes
        self._address = np.frombuffer(memory, np.uint8).ctypes.data
        self._is_absent = np.ones(-(-len(memory) // chunk_bytes), np.bool_)
        self.loaded_bytes = 0

    def ranges_of(self, array: NDArray[Any], firsts: Any = 0, ends: Any = None) -> Ranges:
        """Where rows `firsts[i]:ends[i]` of an array in `memory` lie; by default, all its rows."""
        ends = len(array) if ends is None else ends
        offset = array.ctypes.data - self._address
        return (
            offset,
            array.strides[0],
            np.array(firsts, np.int64, ndmin=1),
            np.array(ends, np.int64, ndmin=1),
        )

    def need(self, *ranges: Ranges) -> None:
        """Returns once they are all in `memory`. They are read side by side."""
        if self.is_whole:
            return
        wanted = np.zeros(len(self._is_absent) + 2, np.bool_)
        if sum(_mark_chunks(*one, self._chunk_bytes, self._is_absent, wanted[1:-1]) for one in ranges):
            work.before_waiting()
            edges = (wanted[1:] != wanted[:-1]).nonzero()[0]
            self._load(edges[::2], edges[1::2])

    @abstractmethod
    def _load(self, firsts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        """Read and verify these runs of chunks, and call `_has_loaded` for each."""

    def _has_loaded(self, first: int, end: int) -> None:
        self._is_absent[first:end] = False
        absent = int(np.count_nonzero(self._is_absent))
        self.loaded_bytes = max((len(self._is_absent) - absent) * self._chunk_bytes, self.loaded_bytes)
        if not absent:
            self.is_whole = True


@kernel
def _mark_chunks(
    offset: int, stride: int, firsts: I64, ends: I64, chunk_bytes: int, is_absent: Bools, wanted: MutBools
) -> bool:
    """Mark the absent chunks that the ranges touch, and say whether there are any."""
    is_any, low, high = False, 0, 0
    for i in range(len(firsts)):
        start, end = max(offset + firsts[i] * stride, 0), offset + ends[i] * stride
        if start < end and not (low <= start and end <= high):
            first_chunk, end_chunk = start // chunk_bytes, min((end - 1) // chunk_bytes + 1, len(wanted))
            low, high = first_chunk * chunk_bytes, end_chunk * chunk_bytes
            for chunk in range(first_chunk, end_chunk):
                if is_absent[chunk]:
                    wanted[chunk] = is_any = True
    return is_any
