"""An object's bytes in memory, of which only the chunks that are asked for are fetched."""

import mmap
import threading
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import DamagedFileError
from promlake.common.units import MIB

from .documents import PublishedIndex
from .object_cache import ObjectCache

_LARGEST_REQUEST_BYTES = 4 * MIB
# Beyond this many separate ranges, the nearest are fetched together with what lies between them.
_MOST_RANGES = 16

# Where some ranges of bytes start, and where they end.
Ranges = tuple[NDArray[np.int64], NDArray[np.int64]]


class SparseObject:
    """Thread-safe. `memory` reads as zeros where nothing has been fetched."""

    def __init__(self, objects: ObjectCache, writer_id: str, key: str, index: PublishedIndex) -> None:
        self.memory = mmap.mmap(-1, index.index_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.is_whole = False
        self._objects, self._writer_id, self._key = objects, writer_id, key
        self._checksums, self._chunk_bytes = index.chunk_checksums, index.chunk_bytes
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self._is_absent = np.ones(len(self._checksums), np.bool_)
        self._lock = threading.Lock()

    def ranges_of(self, array: NDArray[Any], firsts: Any = 0, ends: Any = None) -> Ranges:
        """Where rows `firsts[i]:ends[i]` of an array in `memory` lie; by default, all its rows."""
        offset, stride = array.ctypes.data - self._address, array.strides[0]
        firsts, ends = (
            np.array(rows, np.int64, ndmin=1) for rows in (firsts, len(array) if ends is None else ends)
        )
        return offset + firsts * stride, offset + ends * stride

    def need(self, *ranges: Ranges) -> None:
        """Returns once they are all in `memory`. The requests go side by side."""
        starts, ends = (np.concatenate(side) for side in zip(*ranges, strict=True))
        filled, count = starts < ends, len(self._checksums) + 1
        opened = np.bincount(starts[filled] // self._chunk_bytes, minlength=count)
        closed = np.bincount((ends[filled] - 1) // self._chunk_bytes + 1, minlength=count)
        wanted = (np.cumsum(opened - closed)[:-1] > 0) & self._is_absent
        if not wanted.any():
            return
        requests = _requests_for(wanted, _LARGEST_REQUEST_BYTES // self._chunk_bytes)
        others = [self._objects.pool.submit(self._fetch, *request) for request in requests[1:]]
        try:
            self._fetch(*requests[0])
            for request, other in zip(requests[1:], others, strict=True):
                # This may itself be one of the pool's threads, so it waits only for what has started.
                if other.cancel():
                    self._fetch(*request)
            for other in others:
                if not other.cancelled():
                    other.result()
        finally:
            for other in others:
                other.cancel()

    def _fetch(self, first: int, end: int) -> None:
        start = first * self._chunk_bytes
        with self._objects.opened(self._writer_id, self._key) as file:
            content = memoryview(file.read_range(start, min(end * self._chunk_bytes, len(self.memory))))
            for chunk in range(first, end):
                at = (chunk - first) * self._chunk_bytes
                if zlib.crc32(content[at : at + self._chunk_bytes]) != self._checksums[chunk]:
                    raise DamagedFileError(f"{file} fails its checksum")
        with self._lock:
            self.memory[start : start + len(content)] = content
            self._is_absent[first:end] = False
            self.is_whole = not self._is_absent.any()


def _requests_for(wanted: NDArray[np.bool_], most_chunks: int) -> list[tuple[int, int]]:
    """The first and end chunk of each."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
    firsts, ends = edges[::2], edges[1::2]
    joined = np.argsort(ends[:-1] - firsts[1:], kind="stable")[_MOST_RANGES - 1 :]
    firsts, ends = np.delete(firsts, joined + 1), np.delete(ends, joined)
    return [
        (chunk, min(chunk + most_chunks, end))
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)
        for chunk in range(first, end, most_chunks)
    ]
