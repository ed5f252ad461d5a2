"""Reads a few series from the small pages of recent files, without decoding their row groups.

An hour of a large fleet does not fit the cache, and one node's series are a hundredth of their row group.
Whatever is amiss here gives None. The row group is then read whole, which also deals with damage.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.jit import I64, I32x2D, MutI64, MutI64x2D, brief_kernel
from promlake.model.rows import first_at_least

from .page_headers import NULLS, ROWS, START, STORED_BYTES, list_pages
from .parts import ADDRESSES, Footer, Part, PartFile, read_sample_chunks, series_of
from .sample_pages import decode_integers, decode_pages

_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # Only Linux has it.
_MOST_ROWS = 512 * 1024
_ROW_BYTES = 36  # A time and a value, each as it is stored, inflated and decoded.


@dataclass(slots=True)
class PagedGroup:
    """Series `ids[i]` has the rows `bounds[i, 0]:bounds[i, 1]`, and `ids` rise.

    `pages[p]` lists page `p` of the times and of the values, with their starts in the file. All but the last
    have the same rows. There are none if the group can only be read whole.
    """

    path: str
    ids: NDArray[np.int64]
    bounds: NDArray[np.int32]
    pages: NDArray[np.int64]
    pages_read: int = 0

    @classmethod
    def read(cls, part: Part, path: PartFile, footer: Footer, group: int) -> PagedGroup:
        whole_only = cls("", np.empty(0, np.int64), np.empty((0, 2), np.int32), np.empty(0, np.int64))
        chunks, rows = read_sample_chunks(part, path, footer, group), footer.row_counts[group]
        if not isinstance(path, Path) or chunks is None:
            return whole_only
        times, values = (list_pages(content, rows) for _, content in chunks[1:])
        if times is None or values is None or len(times) < 2 or times[:, NULLS].any():
            return whole_only
        if not np.array_equal(times[:, ROWS], values[:, ROWS]) or np.ptp(times[:-1, ROWS]):
            return whole_only
        if times[-1, ROWS] > times[0, ROWS] or (row_ids := decode_integers(chunks[0][1], rows)) is None:
            return whole_only
        ids, offsets = series_of(path, footer, group, row_ids)
        order, pages = np.argsort(ids, kind="stable"), np.stack([times, values], axis=1)
        pages[:, :, START] += [start for start, _ in chunks[1:]]
        bounds = np.stack([offsets[order], offsets[order + 1]], axis=1).astype(np.int32)
        return cls(str(path), ids[order], bounds, pages)

    @property
    def size_bytes(self) -> int:
        return self.ids.nbytes + self.bounds.nbytes + self.pages.nbytes + 1024

    @property
    def is_worth_decoding(self) -> bool:
        """Once reading its pages has cost eight times as much, so that busy groups end up in the cache."""
        return self.pages_read >= 8 * len(self.pages)


class SomeSeries(NamedTuple):
    """For each group, `addresses` as a row group has them. They point into `arrays`."""

    addresses: list[bytes]
    arrays: tuple[NDArray[np.int64], ...]


def read_series(groups: Sequence[PagedGroup], ids: NDArray[np.int64]) -> SomeSeries | None:
    """`ids` rise."""
    bounds, rows = np.zeros((len(groups), 2, len(ids)), np.int64), 0
    listed, times, values = [], list[memoryview](), list[memoryview]()
    for group, found in zip(groups, bounds, strict=True):
        numbers = np.zeros(len(group.pages), np.int64)
        count = _find_pages(group.ids, group.bounds, group.pages.item(0, 0, ROWS), ids, rows, numbers, found)
        listed.append(group.pages.take(numbers[:count], 0))
        pages = listed[-1].tolist()
        rows += sum([page[0][ROWS] for page in pages])
        if rows > _MOST_ROWS or not _read_pages(group.path, pages, times, values):
            return None
        group.pages_read += count
    with work.holding(_ROW_BYTES * rows):
        both = decode_pages(times + values, np.concatenate(np.concatenate(listed).swapaxes(0, 1)))
    if both is None:
        return None
    own, first, start, size = ids.ctypes.data, bounds.ctypes.data, both.ctypes.data, ids.nbytes
    addresses = [
        ADDRESSES.pack(len(ids), rows, own, at, at + size, start, start + 8 * rows)
        for at in range(first, first + bounds.nbytes, 2 * size)
    ]
    return SomeSeries(addresses, (ids, bounds, both))


def _read_pages(path: str, pages: list[list[list[int]]], *columns: list[memoryview]) -> bool:
    """Adds each page's content to its column's list."""
    if not pages:
        return True
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            for column, contents in enumerate(columns):
                first, last = pages[0][column][START], pages[-1][column]
                span = _read_span(descriptor, first, last[START] + last[STORED_BYTES] - first)
                for page in pages:
                    contents.append(span[page[column][START] - first :][: page[column][STORED_BYTES]])
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def _read_span(descriptor: int, start: int, size_bytes: int) -> memoryview:
    """Bytes that the operating system has cached are no reason to wait."""
    span = memoryview(bytearray(size_bytes))
    with suppress(OSError):
        if _NO_WAIT and os.preadv(descriptor, [span], start, _NO_WAIT) == size_bytes:
            return span
    work.before_waiting()
    return memoryview(os.pread(descriptor, size_bytes, start))


@brief_kernel
def _find_pages(
    ids: I64, bounds: I32x2D, page_rows: int, wanted: I64, rows_before: int, pages: MutI64, found: MutI64x2D
) -> int:
    """List the pages that have rows of the wanted ids in `pages`, which is zeroed. Return how many they are.

    `found` gets each id's first and end row, as if those pages lay end to end after some other rows.
    """
    for i in range(len(wanted)):
        at = first_at_least(ids, np.int64(0), len(ids), wanted[i])
        if at < len(ids) and ids[at] == wanted[i]:
            found[0, i], found[1, i] = bounds[at, 0], bounds[at, 1]
            for page in range(found[0, i] // page_rows, (found[1, i] - 1) // page_rows + 1):
                pages[page] = 1
    count = 0
    for page in range(len(pages)):
        if pages[page]:
            pages[count] = page
            count += 1
    for i in range(len(wanted)):
        page = found[0, i] // page_rows
        shift = rows_before + (first_at_least(pages, np.int64(0), count, page) - page) * page_rows
        if found[1, i]:
            found[0, i], found[1, i] = found[0, i] + shift, found[1, i] + shift
    return count
