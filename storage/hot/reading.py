"""Reads a few series of one metric from the hot copies of their parts."""

import bisect
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.errors import DamagedFileError
from promlake.common.jit import I64, I64x2D, MutI64x2D, brief_kernel, integers_at
from promlake.common.units import KIB
from promlake.common.words import PADDING_BYTES, as_int
from promlake.model.rows import Assembled, Piece, few_rows, in_time_order

from .blocks import unpack
from .copies import BlockFile, HotCopy

logger = logging.getLogger(__name__)

_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # Only Linux has it.
_MOST_BYTES_A_ROW, _MOST_READS = 8, 256
# Reading past so much costs no more than another system call.
_GAP_BYTES = 10 * KIB
# An SSD answers well within this, which is about what it costs to start again on a thread.
_POLLED_SECONDS = 0.002
_Span = tuple[BlockFile, memoryview, int]


def read_copies(
    copies: Sequence[HotCopy],
    metric: str,
    ids: NDArray[np.int64],
    span_ms: tuple[int, int],
    head: Piece | None,
) -> Assembled | None:
    """Of a repeated key the earliest row is kept, the head's being last. None if the parts must be read."""
    files, listings = [], []
    for copy in copies:
        if (file := copy.file) is None:
            return None
        at = bisect.bisect_left(file.metrics, metric)
        first, end = file.first_blocks[at : at + 2] if file.metrics[at : at + 1] == [metric] else (0, 0)
        listings.append((file.address + 16 * first, end - first, copy.hour_ms))
        files.append(file)
    reads, sources = np.empty((_MOST_READS, 3), np.int64), np.empty((len(copies), 2), np.int64)
    count = _plan_reads(np.array(listings, np.int64), ids, reads, sources)
    if count < 0 or (size_bytes := sources.item(-1, 0)) > _MOST_BYTES_A_ROW * few_rows():
        return None
    with work.holding(size_bytes):
        content, at = np.empty(size_bytes + PADDING_BYTES, np.uint8), 0
        room, spans = content.data, []
        for number, start, end in reads[:count].tolist():
            spans.append((files[number], room[at : at + end - start], start))
            at += end - start
        if not _fill(spans):
            return None
        try:
            rows = unpack(content, sources, ids, span_ms, head)
        except DamagedFileError:
            logger.warning(
                "A hot copy of %s fails its checksum, so its part is read. Check the disk.", metric
            )
            for copy in copies:
                copy.file = None
            return None
    return None if rows is None else in_time_order(rows)[0]


def _fill(spans: Sequence[_Span]) -> bool:
    """What the system has cached is no reason to wait. Asking for the rest starts all its reads at once."""
    deadline = time.monotonic() + _POLLED_SECONDS
    with suppress(OSError):  # Some file systems cannot be asked.
        while _NO_WAIT and time.monotonic() < deadline:
            if not (spans := [span for span in spans if not _fill_from_cache(*span)]):
                return True
    work.before_waiting()
    try:
        return all(os.preadv(file.descriptor, [room], start) == len(room) for file, room, start in spans)
    except OSError:
        return False


def _fill_from_cache(file: BlockFile, room: memoryview, start: int) -> bool:
    try:
        return os.preadv(file.descriptor, [room], start, _NO_WAIT) == len(room)
    except BlockingIOError:
        return False


@brief_kernel
def _plan_reads(listings: I64x2D, wanted: I64, reads: MutI64x2D, sources: MutI64x2D) -> int:
    """List the copy, start and end of each read, and fill `sources` for `unpack`. -1 if they are too many."""
    count = size_bytes = as_int(0)
    for copy in range(len(listings)):
        blocks, after = integers_at(listings[copy, 0], 2 * listings[copy, 1] + 2), as_int(0)
        for series_id in wanted:
            high = listings[copy, 1]
            while after < high:
                middle = (after + high) >> 1
                after, high = (middle + 1, high) if blocks[2 * middle] <= series_id else (after, middle)
            if after == 0:
                continue
            start, end = blocks[2 * after - 1], blocks[2 * after + 1]
            if count == 0 or reads[count - 1, 0] != copy or start > reads[count - 1, 2] + _GAP_BYTES:
                if count == len(reads):
                    return -1
                reads[count, 0], reads[count, 1], reads[count, 2] = copy, start, start
                count += 1
            size_bytes += end - reads[count - 1, 2]
            reads[count - 1, 2] = end
        sources[copy, 0], sources[copy, 1] = size_bytes, listings[copy, 2]
    return count
