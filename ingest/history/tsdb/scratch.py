"""Sorting on disk, in a file without a name, so that even a killed import leaves nothing behind."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.errors import PromlakeError
from promlake.common.jit import I64
from promlake.common.units import MIB
from promlake.common.words import PADDING_BYTES
from promlake.ingest.history.span import TimeSpan

from .binary import binaries_of, binary_buffers, read_at, read_ranges
from .keys import merged_by_key, sorted_by_key
from .points import Points

# Points are found again by the page of their series.
PAGE_SERIES = 64
_RUN_BYTES = 16 * MIB
_TABLE_ROWS = 512
_ROW = np.dtype([("series", np.int32), ("ts_ms", np.int64), ("length", np.int32)])


class Scratch:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append(self, content: Any) -> int:
        """Returns where it is."""
        offset = self._file.tell()
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise PromlakeError(
                f"cannot sort the log on disk: {error.strerror}. Run the import from a folder with more room"
            ) from None
        return offset

    def read(self, starts: I64, ends: I64) -> NDArray[np.uint8]:
        data, is_whole = read_ranges(self._file, starts, ends - starts)
        if not is_whole:
            raise PromlakeError("cannot read the sorted log back: check the disk of the current folder")
        return data[:-PADDING_BYTES]

    def keep(self, table: pa.Table) -> tuple[int, int]:
        """Returns its place, for `table`."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        content = sink.getvalue()
        return self.append(content), len(content)

    def table(self, place: tuple[int, int]) -> pa.Table:
        return pa.ipc.open_stream(read_at(self._file, *place)).read_all()

    def sorted_by_key(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        runs: list[list[tuple[int, int]]] = []
        waiting: list[pa.Table] = []

        def write_run() -> None:
            run = sorted_by_key(waiting)
            runs.append([self.keep(run[row : row + _TABLE_ROWS]) for row in range(0, len(run), _TABLE_ROWS)])
            waiting.clear()

        for table in filter(len, tables):
            waiting.append(table)
            if sum(one.get_total_buffer_size() for one in waiting) >= _RUN_BYTES:
                write_run()
        if waiting:
            write_run()
        return merged_by_key(map(self.table, run) for run in runs)


class Spill:
    """Takes points in any order, and gives them back by series, otherwise in that order.

    They are kept in sorted runs. A run's directory says where each page's rows start, and its fields.
    """

    def __init__(self, scratch: Scratch, series_count: int) -> None:
        self._scratch = scratch
        self._page_starts = np.arange(0, series_count + PAGE_SERIES, PAGE_SERIES)
        self._waiting: list[tuple[Points, int]] = []
        self._waiting_bytes = 0
        self._runs: list[tuple[TimeSpan, int]] = []

    def add(self, points: Points, last_ms: int) -> None:
        self._waiting.append((points, last_ms))
        self._waiting_bytes += points.fields.nbytes + _ROW.itemsize * len(points.series)
        if self._waiting_bytes >= _RUN_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        parts, last_times_ms = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_bytes = [], 0
        points = Points.joined(parts)
        points = points.sorted_by(points.series)
        offsets, fields = binary_buffers(points.fields)
        rows = np.empty(len(points.series), _ROW)
        rows["series"], rows["ts_ms"], rows["length"] = points.series, points.ts_ms, np.diff(offsets)
        firsts = points.series.searchsorted(self._page_starts)
        places = [
            self._scratch.append(rows) + firsts * _ROW.itemsize,
            self._scratch.append(fields) + offsets[firsts],
        ]
        span = TimeSpan(int(points.ts_ms.min()), max(last_times_ms))
        self._runs.append((span, self._scratch.append(np.stack(places, axis=1))))

    def directories(self, first_page: int, end_page: int, span: TimeSpan) -> NDArray[np.int64]:
        """Indexed by run, by page from the first to the end, and by whether it is for rows or fields."""
        starts = np.array([start for run_span, start in self._runs if run_span.overlaps(span)], np.int64)
        content = self._scratch.read(starts + 16 * first_page, starts + 16 * (end_page + 1))
        return content.view(np.int64).reshape(len(starts), end_page + 1 - first_page, 2)

    def read(self, directories: NDArray[np.int64], first: int, end: int) -> Points:
        """The pages between these positions in the directories."""
        rows, fields = (self._scratch.read(directories[:, first, k], directories[:, end, k]) for k in (0, 1))
        table = rows.view(_ROW)
        contents = binaries_of(offsets_of(table["length"]), fields)
        return Points(table["series"].astype(np.int64), table["ts_ms"].copy(), contents)


def rows_before_each_page(directories: NDArray[np.int64]) -> NDArray[np.int64]:
    return (directories[:, :, 0] - directories[:, :1, 0]).sum(axis=0) // _ROW.itemsize
