"""An object's bytes in memory, of which only the chunks that are asked for are fetched."""

import mmap
import zlib

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import DamagedFileError
from promlake.common.units import MIB
from promlake.storage.index.sparse_file import SparseFile

from .documents import PublishedIndex
from .object_cache import ObjectCache

_LARGEST_REQUEST_BYTES = 4 * MIB
# Beyond this many separate ranges, the nearest are fetched together with what lies between them.
_MOST_RANGES = 16


class SparseObject(SparseFile):
    def __init__(self, objects: ObjectCache, writer_id: str, key: str, index: PublishedIndex) -> None:
        memory = mmap.mmap(-1, index.index_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        super().__init__(memoryview(memory), index.chunk_bytes)
        self._objects, self._writer_id, self._key = objects, writer_id, key
        self._checksums = index.chunk_checksums

    def _load(self, firsts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        requests = _requests_for(firsts, ends, _LARGEST_REQUEST_BYTES // self._chunk_bytes)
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
        self.memory[start : start + len(content)] = content.cast("B")
        self._has_loaded(first, end)


def _requests_for(
    firsts: NDArray[np.int64], ends: NDArray[np.int64], most_chunks: int
) -> list[tuple[int, int]]:
    """The first and end chunk of each."""
    joined = np.argsort(ends[:-1] - firsts[1:], kind="stable")[_MOST_RANGES - 1 :]
    firsts, ends = np.delete(firsts, joined + 1), np.delete(ends, joined)
    return [
        (chunk, min(chunk + most_chunks, end))
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)
        for chunk in range(first, end, most_chunks)
    ]
