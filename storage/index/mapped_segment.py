"""An index segment on the disk, of which only the pieces that queries use are read and verified."""

import bisect
import mmap
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from promlake.common.allocator import advise
from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.packing import pack
from promlake.common.units import KIB

from .partial_segment import PartialSegment
from .segment import Segment
from .segment_kernels import FIRST_BIT, FIRST_COLUMN, FIRST_ROW, WIDTH
from .series_files import CHUNK_BYTES, HEADER_BYTES, chunk_checksums, map_file
from .sparse_file import SparseFile

_CHEAP_BYTES = 64 * KIB
# A metric with up to this many series is read whole, which spares its later queries all the planning.
_SMALL_BLOCK_ROWS = 8192


class MappedFile(SparseFile):
    """`checksums` are those that `series_files.py` describes. `mend` is called in place of raising."""

    def __init__(self, path: Path, size_bytes: int, checksums: NDArray[np.uint32]) -> None:
        super().__init__(map_file(path)[:size_bytes], CHUNK_BYTES)
        self.checksums = checksums
        self.mend: Callable[[], None] | None = None
        self._path = path

    def _load(self, firsts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        runs = list(zip(firsts.tolist(), ends.tolist(), strict=True))
        for first, end in runs:  # Or each fault would wait for its own read, and read far around it.
            advise(self._address + first * CHUNK_BYTES, (end - first) * CHUNK_BYTES, mmap.MADV_WILLNEED)
        for first, end in runs:
            content = self.memory[max(first * CHUNK_BYTES, HEADER_BYTES) : end * CHUNK_BYTES]
            if crc32(content, int(self.checksums[first])) != self.checksums[end]:
                if self.mend is None:
                    raise DamagedFileError(f"{self._path} fails its checksum")
                self.mend()
                self.is_whole = True
                return
            self._has_loaded(first, end)


class MappedSegment(PartialSegment):
    """Should a piece prove damaged, it goes on with the arrays of the segment that `read_whole` gives."""

    def __init__(
        self,
        name: str,
        day: int,
        file: MappedFile,
        hours: NDArray[np.uint32],
        read_whole: Callable[[], Segment | None],
    ) -> None:
        super().__init__(name, day, file, hours, _CHEAP_BYTES)
        self._whole_blocks: set[int] = set()
        # Not a cycle, which would keep the mapping until the garbage collector came by.
        segment, checksum = weakref.proxy(self), file.checksums[-1]

        def mend() -> None:
            whole = read_whole()
            # The query may already hold codes, which mean the same only if all the bytes are the same.
            if whole is None or chunk_checksums(pack(whole.fields))[-1] != checksum:
                raise RetryLaterError("A file of the index is damaged, and is being repaired. Try again.")
            segment.use_arrays(whole.fields)

        file.mend = mend

    def _lacks_rows(self, rows: NDArray[np.int64]) -> bool:
        if not super()._lacks_rows(rows):
            return False
        block = bisect.bisect_right(self._first_rows, rows.item(0)) - 1
        return block not in self._whole_blocks or rows.item(-1) >= self._first_rows[block + 1]

    def _need_columns(self, blocks: NDArray[np.int64], names: Sequence[int]) -> None:
        if len(blocks) > 1 or (len(blocks) and self._block_sizes[blocks[0]] > _SMALL_BLOCK_ROWS):
            super()._need_columns(blocks, names)
        elif len(blocks) and (block := int(blocks[0])) not in self._whole_blocks:
            self._need_block(block)
            self._whole_blocks.add(block)

    def _need_block(self, block: int) -> None:
        file, bounds = self._file, self.fields["blocks"][block : block + 2]
        (first_row, end_row), (first, end) = bounds[:, FIRST_ROW].tolist(), bounds[:, FIRST_COLUMN].tolist()
        keys = (file.ranges_of(array, first_row, end_row) for array in (self.ids, self.fingerprints))
        file.need(file.ranges_of(self.fields["columns"], first, end), *keys)
        if len(columns := self.fields["columns"][first:end]):
            end_bit = columns[-1, FIRST_BIT] + (end_row - first_row) * columns[-1, WIDTH]
            file.need(file.ranges_of(self.fields["words"], columns[0, FIRST_BIT] // 32, (end_bit + 31) // 32))
