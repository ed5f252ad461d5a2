"""Decodes some columns of a row group of rollups, and joins rows from several places."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, numpy_of
from promlake.common.cache_hints import will_read
from promlake.common.jit import I64, MutI64, brief_kernel, kernel
from promlake.common.units import KIB
from promlake.model.rollups import FLOAT_COLUMNS, ROLLUP_SCHEMA, Rollups
from promlake.model.rows import SERIES_AHEAD
from promlake.storage.parquet.columns import reporting_damage, value_cells
from promlake.storage.parquet.footers import chunk_span
from promlake.storage.parquet.parts import (
    Footer,
    Part,
    PartFile,
    RowGroup,
    read_columns,
    read_range,
    series_of,
)
from promlake.storage.parquet.sample_pages import decode_cells, decode_integers

OVERLAP_COLUMNS = ("count", "span_ms")
_BYTES_WORTH_A_READ = 64 * KIB
_UNIFORM_PAGE_BYTES = 128
# A day of hourly rows is too short a run for the processor to fetch ahead by itself.
_HINTED_ROWS, _ROWS_A_CACHE_LINE = 32, 8
_NUMBERS = {name: number for number, name in enumerate(ROLLUP_SCHEMA.names)}


class RollupPiece(NamedTuple):
    """Rows from one place: `starts[i]:ends[i]` belong to the series numbered `targets[i]`.

    `constants` has the bits of some columns that are known to hold one value.
    """

    targets: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    columns: dict[str, NDArray[Any]]
    constants: Mapping[str, int] = {}


class RollupGroup(NamedTuple):
    """`series` has the ids and the times, but no cells."""

    series: RowGroup
    columns: dict[str, NDArray[Any]]
    constants: Mapping[str, int]

    @classmethod
    def read(
        cls, file: Part, path: PartFile, footer: Footer, group: int, names: Sequence[str]
    ) -> RollupGroup:
        place, wanted = (file, path, footer, group), ["series_id", "ts", *names]
        constants: dict[str, int] = {}
        decoded = _decode_pages(*place, wanted, constants)
        row_ids, ts_ms, *cells = decoded or _decode_with_arrow(*place, wanted)
        ids, offsets = series_of(path, footer, group, row_ids)
        order = np.argsort(ids, kind="stable")
        series = RowGroup(ids[order], offsets[order], offsets[order + 1], ts_ms, ts_ms[:0], None)
        columns = {name: _typed(name, bits) for name, bits in zip(names, cells, strict=True)}
        return cls(series, columns, constants)

    @property
    def size_bytes(self) -> int:
        return 24 * len(self.series.ids) + (len(self.columns) + 1) * (self.series.ts_ms.nbytes + 256)

    def holds(self, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        own = self.series.ids
        return own.take(own.searchsorted(ids), mode="clip") == ids

    def pick(
        self, ids: NDArray[np.int64], targets: NDArray[np.int64], start_ms: int, end_ms: int
    ) -> RollupPiece:
        found, _ = self.series.pick(ids, targets, start_ms, end_ms)
        return RollupPiece(targets, found.starts, found.ends, found.ts_ms, self.columns, self.constants)


def join(pieces: Sequence[RollupPiece], series_count: int, names: Sequence[str]) -> Rollups:
    """It is quickest if each series' pieces come in time order."""
    offsets = np.zeros(series_count + 1, np.int64)
    for piece in pieces:
        _count_rows(piece.targets, piece.starts, piece.ends, offsets)
    np.cumsum(offsets, out=offsets)
    ts_ms, *cells = joined = np.empty((len(names) + 1, offsets[-1]), np.int64)
    cursors = offsets[:-1].copy()
    copied = []
    for name, out in zip(names, cells, strict=True):
        if len(values := {piece.constants.get(name) for piece in pieces}) == 1 and None not in values:
            out.fill(values.pop())
        else:
            copied.append((name, out))
    for targets, starts, ends, piece_ts_ms, columns, _ in pieces:
        for name, out in copied:
            _copy_rows(targets, starts, ends, columns[name].view(np.int64), cursors, False, out)
        _copy_rows(targets, starts, ends, piece_ts_ms, cursors, True, ts_ms)
    if not _is_in_order(offsets, ts_ms):
        ts_ms, *cells = joined.take(np.lexsort((ts_ms, series_of_rows(offsets))), axis=1)
    return Rollups(
        offsets, ts_ms, {name: _typed(name, bits) for name, bits in zip(names, cells, strict=True)}
    )


def without_overlaps(pieces: Sequence[RollupPiece], targets: NDArray[np.int64]) -> RollupPiece:
    """Where rows of one series overlap in time, the one with more samples stays.

    The pieces have `OVERLAP_COLUMNS`, and their own targets are positions in `targets`.
    """
    taken = [(piece, expand_ranges(piece.starts, piece.ends - piece.starts)) for piece in pieces]
    series = np.concatenate([piece.targets.repeat(piece.ends - piece.starts) for piece in pieces])
    ts_ms = np.concatenate([piece.ts_ms[rows] for piece, rows in taken])
    columns = {
        name: np.concatenate([piece.columns[name][rows] for piece, rows in taken])
        for name in pieces[0].columns
    }
    first_ms, counts = ts_ms - columns["span_ms"], columns["count"]
    kept = np.lexsort((first_ms, series))
    while len(
        clashes := np.flatnonzero((np.diff(series[kept]) == 0) & (first_ms[kept[1:]] <= ts_ms[kept[:-1]]))
    ):
        kept = np.delete(kept, clashes + (counts[kept[clashes]] >= counts[kept[clashes + 1]]))
    offsets = series[kept].searchsorted(np.arange(len(targets) + 1))
    columns = {name: column[kept] for name, column in columns.items()}
    return RollupPiece(targets, offsets[:-1], offsets[1:], ts_ms[kept], columns)


def series_of_rows(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def _typed(name: str, bits: NDArray[np.int64]) -> NDArray[Any]:
    return bits.view(np.float64) if name in FLOAT_COLUMNS else bits


def _decode_pages(
    file: Part, path: PartFile, footer: Footer, group: int, names: list[str], constants: dict[str, int]
) -> list[NDArray[np.int64]] | None:
    """None if the row group is unusual or damaged. It adds to `constants`."""
    with reporting_damage(path):
        metadata = footer.metadata.row_group(group)
        spans = [chunk_span(metadata.column(_NUMBERS[name])) for name in names]
    if not 0 < min(spans)[0] < max(spans)[1] < file.size_bytes:
        return None
    columns = []
    for name, page in zip(names, _read_spans(path, spans), strict=True):
        is_float, rows = name in FLOAT_COLUMNS, footer.row_counts[group]
        if len(page) <= _UNIFORM_PAGE_BYTES or name == "series_id":
            column, is_constant = _decode_repeated(bytes(page), rows, is_float)
            if column is not None and is_constant:
                constants[name] = int(column[0])
        else:
            column = _decode(page, rows, is_float)
        if column is None:
            return None
        columns.append(column)
    return columns


def _decode(page: bytes | memoryview, rows: int, is_float: bool) -> NDArray[np.int64] | None:
    return decode_cells(page, rows) if is_float else decode_integers(page, rows)


@functools.lru_cache(maxsize=12)
def _decode_repeated(page: bytes, rows: int, is_float: bool) -> tuple[NDArray[np.int64] | None, bool]:
    """Also whether it holds one value, as `sum_error` of whole numbers does in most row groups.

    The ids of series that last are the same page from day to day.
    """
    if (column := _decode(page, rows, is_float)) is None:
        return None, False
    column.flags.writeable = False
    return column, bool(column[0] == column[-1] and (column == column[0]).all())


def _read_spans(path: PartFile, spans: Sequence[tuple[int, int]]) -> list[memoryview]:
    """A read costs more than a few columns between, and from a bucket more than all of them."""
    reads: list[list[tuple[int, int]]] = []
    for span in sorted(spans):
        if not reads or (isinstance(path, Path) and span[0] - reads[-1][-1][1] > _BYTES_WORTH_A_READ):
            reads.append([])
        reads[-1].append(span)
    pages: dict[tuple[int, int], memoryview] = {}
    for near in reads:
        first = near[0][0]
        content = memoryview(read_range(path, first, near[-1][1]))
        pages |= {(start, end): content[start - first : end - first] for start, end in near}
    return [pages[span] for span in spans]


def _decode_with_arrow(
    file: Part, path: PartFile, footer: Footer, group: int, names: list[str]
) -> list[NDArray[np.int64]]:
    found = read_columns(file, path, footer, group, names)
    return [
        value_cells(found[name]) if name in FLOAT_COLUMNS else numpy_of(found[name], np.int64)
        for name in names
    ]


@brief_kernel
def _count_rows(targets: I64, starts: I64, ends: I64, offsets: MutI64) -> None:
    for i in range(len(targets)):
        offsets[targets[i] + 1] += ends[i] - starts[i]


@kernel
def _is_in_order(offsets: I64, ts_ms: I64) -> bool:
    falls = 0
    for series in range(len(offsets) - 1):
        for row in range(np.uint64(offsets[series] + 1), np.uint64(offsets[series + 1])):
            falls += ts_ms[row] < ts_ms[row - np.uint64(1)]
    return falls == 0


@kernel
def _copy_rows(
    targets: I64, starts: I64, ends: I64, cells: I64, cursors: MutI64, advances: bool, out: MutI64
) -> None:
    """At most one of the runs of each target has rows."""
    for i in range(len(targets)):
        later = min(i + SERIES_AHEAD, len(targets) - 1)
        for k in range(0, min(ends[later] - starts[later], _HINTED_ROWS), _ROWS_A_CACHE_LINE):
            will_read(cells, starts[later] + k)
            will_read(out, cursors[targets[later]] + k)
        # Unsigned indexes need no check for wrapping, which lets the loop vectorise.
        source, target = np.uint64(starts[i]), np.uint64(cursors[targets[i]])
        for k in range(np.uint64(ends[i] - starts[i])):
            out[target + k] = cells[source + k]
        if advances:
            cursors[targets[i]] += ends[i] - starts[i]
