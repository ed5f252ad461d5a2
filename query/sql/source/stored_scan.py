"""One scan of a relation of stored rows, a block at a time.

Within a day it goes hour by hour, as the files do, so that each row group is decoded once, and each series'
rows come in time order.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.tables import STALE_BITS, TIMESTAMP, Table
from promlake.query.sql.quoting import FIRST_TIME_US
from promlake.query.sql.scan_request import (
    ALL_HOURS,
    POSITION_COLUMNS,
    STEP_COLUMNS,
    TOTAL_COLUMNS,
    Relation,
    ScanRequest,
)
from promlake.storage.read.reader import DaySeries, Reader
from promlake.storage.read.selection import Selection

from .blocks import MOST_SERIES, Rows, block_of, label_columns
from .holdings import Holdings
from .rollup_rows import RollupRows
from .selecting import Span, hours_of, matcher_of, parts_of, spans_to_read
from .steps import BYTES_A_SERIES, Counters, Ends

# As read, with the columns made of it, and on its way to DuckDB.
_BYTES_A_ROW = 64
# How many samples take the memory of a histogram or an exemplar.
_WIDE_ROW_SAMPLES = 8
_SELECTED_SERIES_BYTES = 160
# Past this size a block no longer fits the processor's cache.
_MOST_ROWS = 2**18
# Of a read's memory, for a block and for a day's series. DuckDB needs most of it.
_BLOCK_SHARE, _SERIES_SHARE = 1 / 16, 1 / 8
_MOST_SELECTED_SERIES = 2**19


class _Read(NamedTuple):
    """The rows of a range of series. With a payload, their column `cells` holds row numbers in it."""

    first: int
    end: int
    rows: Rows
    payload: pa.RecordBatch | None = None


class StoredScan:
    def __init__(self, reader: Reader, request: ScanRequest, holdings: Holdings) -> None:
        self._reader, self._request, self._holdings = reader, request, holdings
        self._relation = relation = Relation(request.relation)
        self._table = Table(relation) if relation in list(Table) else Table.SAMPLES
        self._has_steps = relation is Relation.COUNTER_STEPS or self._wants(*STEP_COLUMNS)
        self._counters = Counters() if self._has_steps or self._wants(*POSITION_COLUMNS) else None
        rows = min(int(holdings.memory_limit_bytes * _BLOCK_SHARE) // _BYTES_A_ROW, _MOST_ROWS)
        self._block_rows = rows if self._table is Table.SAMPLES else rows // _WIDE_ROW_SAMPLES

    def blocks(self) -> Iterator[pa.RecordBatch]:
        reader, holdings = self._reader, self._holdings
        selector = [matcher_of(*test) for test in self._request.tests]
        most_series = min(
            int(holdings.memory_limit_bytes * _SERIES_SHARE) // _SELECTED_SERIES_BYTES, _MOST_SELECTED_SERIES
        )
        hours = self._request.hours if self._counters is None else ALL_HOURS
        blocks_of = self._series_blocks if self._relation is Relation.SERIES else self._row_blocks
        for span_ms in spans_to_read(reader, selector, self._span_to_read(), hours):
            for selectors in parts_of(reader, selector, span_ms, most_series):
                holdings.release_all()
                series = reader.select_in_day(selectors, *span_ms)
                if len(series.selection):
                    self._require_samples(series.selection, span_ms)
                    holdings.reserve(len(series.selection) * _SELECTED_SERIES_BYTES)
                    yield from blocks_of(series, span_ms)

    def _wants(self, *columns: str) -> bool:
        return any(column in self._request.columns for column in columns)

    def _require_samples(self, selection: Selection, span_ms: Span) -> None:
        """Expired hours must not look idle. Only a read with no start means whatever is left."""
        first_ms = max(self._request.span_ms[0], self._request.wanted_ms[0])
        if self._relation not in (Relation.SERIES, Relation.ROLLUPS) and first_ms * 1000 > FIRST_TIME_US:
            selection.require_samples(
                max(first_ms, span_ms[0]), span_ms[1], remedy=lambda: "Use rollups or metric_rollups"
            )

    def _span_to_read(self) -> Span:
        """A filter on the time must not change the rows that pass it."""
        (start_ms, end_ms), (first_ms, last_ms) = self._request.span_ms, self._request.wanted_ms
        if self._relation is Relation.ROLLUPS:
            first_ms, last_ms = first_ms // HOUR_MS * HOUR_MS, (last_ms // HOUR_MS + 1) * HOUR_MS - 1
        return start_ms if self._has_steps else max(start_ms, first_ms), min(end_ms, last_ms)

    def _series_blocks(self, series: DaySeries, span_ms: Span) -> Iterator[pa.RecordBatch]:
        selection = series.selection
        fingerprints = np.ascontiguousarray(selection.plain_fingerprints())
        is_listed = (
            self._have_rows(selection, span_ms) if series.has_deletes else np.ones(len(selection), bool)
        )
        for first, end in _ranges(len(selection), 1):
            of_series = self._series_columns(series, span_ms[0] // DAY_MS, first, end)
            content = [None, pa.py_buffer(fingerprints[first:end])]
            of_series["fingerprint"] = pa.Array.from_buffers(pa.binary(16), end - first, content)
            yield block_of(offsets_of(is_listed[first:end]), of_series, {})

    def _row_blocks(self, series: DaySeries, span_ms: Span) -> Iterator[pa.RecordBatch]:
        selection = series.selection
        numbers = np.arange(len(selection))
        if self._counters is not None:
            numbers = self._counters.numbers_of(selection)
            self._holdings.reserve(len(self._counters) * BYTES_A_SERIES)
        read = self._rollups if self._relation is Relation.ROLLUPS else self._stored_rows
        read = self._totals if self._wants(*TOTAL_COLUMNS) else read
        described, of_series = (0, 0), {}
        for first, end, rows, payload in read(selection, span_ms, numbers):
            rows = self._only_wanted(rows, span_ms)
            if rows.offsets[-1]:
                if described != (first, end):
                    described = (first, end)
                    of_series = self._series_columns(series, span_ms[0] // DAY_MS, first, end)
                    if self._wants("promlake_series"):
                        of_series["promlake_series"] = arrow_of(numbers[first:end])
                yield block_of(rows.offsets, of_series, self._row_columns(rows, payload))

    def _totals(self, selection: Selection, span_ms: Span, numbers: NDArray[np.int64]) -> Iterator[_Read]:
        """Of the samples, which unlike rollups do not include those that have expired."""
        if len(selection.expired_hours(*span_ms)):
            for read in self._stored_rows(selection, span_ms, numbers):
                values = read.rows.columns["value"]
                read.rows.columns.update(promlake_count=np.ones(len(values), np.int64), promlake_sum=values)
                yield read
            return
        for read in self._rollups(selection, span_ms, numbers):
            columns = read.rows.columns
            columns.update(promlake_count=columns["count"], promlake_sum=columns["sum"])
            yield read

    def _rollups(self, selection: Selection, span_ms: Span, numbers: NDArray[np.int64]) -> Iterator[_Read]:
        columns = ["sum"] if self._wants(*TOTAL_COLUMNS) else self._request.columns
        rollups = RollupRows(selection, span_ms, columns, self._counters)
        # About as many samples take the same memory.
        size = len(selection) * len(rollups.hours) * (len(rollups.names) + 3) // 4
        with self._holdings.holding(min(size, self._block_rows) * _BYTES_A_ROW):
            for first, end in _ranges(len(selection), size // self._block_rows + 1):
                self._holdings.checkpoint()
                yield _Read(first, end, rollups.read(first, end, numbers[first:end]))

    def _stored_rows(
        self, selection: Selection, span_ms: Span, numbers: NDArray[np.int64]
    ) -> Iterator[_Read]:
        for first, end, window_ms in self._pieces(selection, self._table, span_ms):
            offsets, ts_ms, cells, payload = selection.assembled(self._table, first, end, *window_ms)
            if self._table is Table.SAMPLES:
                rows = Rows(offsets, {"ts": ts_ms, "value": cells.view(np.float64)}).where(
                    cells != STALE_BITS
                )
                yield _Read(first, end, self._with_steps(rows, numbers[first:end]))
            else:
                yield _Read(first, end, Rows(offsets, {"ts": ts_ms, "cells": cells}), payload)

    def _pieces(self, selection: Selection, table: Table, span_ms: Span) -> Iterator[tuple[int, int, Span]]:
        """Ranges of series, each with a span of time in which they have about a block of rows."""
        if table is not Table.SAMPLES and not selection.has_rows(table):
            return
        expected = selection.estimate_rows(table, *span_ms)
        windows_ms = [span_ms] if expected <= self._block_rows else hours_of(span_ms)
        for window_ms in windows_ms:
            rows = expected if len(windows_ms) == 1 else selection.estimate_rows(table, *window_ms)
            with self._holdings.holding(min(rows, self._block_rows) * _BYTES_A_ROW):
                for first, end in _ranges(len(selection), rows // self._block_rows + 1):
                    self._holdings.checkpoint()
                    yield first, end, window_ms

    def _have_rows(self, selection: Selection, span_ms: Span) -> NDArray[np.bool_]:
        """A series leaves a date when a delete has left it no rows there."""
        found = np.zeros(len(selection), bool)
        for table in Table:
            for first, end, window_ms in self._pieces(selection, table, span_ms):
                if not found[first:end].all():
                    found[first:end] |= (
                        np.diff(selection.assembled(table, first, end, *window_ms).offsets) > 0
                    )
        return found

    def _with_steps(self, rows: Rows, numbers: NDArray[np.int64]) -> Rows:
        if self._counters is None:
            return rows
        samples = Ends(rows.columns["ts"], rows.columns["value"])
        steps = self._counters.follow(numbers, rows.offsets, samples, samples)
        if not self._has_steps:
            rows.columns.update(promlake_position=steps.position, promlake_lost=steps.lost)
            return rows
        rows.columns.update(increase=steps.rise, seconds=steps.gap_ms / 1000)
        return rows.where(steps.gap_ms > 0)

    def _only_wanted(self, rows: Rows, span_ms: Span) -> Rows:
        (first_ms, last_ms), hours = self._request.wanted_ms, self._request.hours
        if first_ms <= span_ms[0] and span_ms[1] <= last_ms and len(hours) == len(ALL_HOURS):
            return rows
        ts_ms = rows.columns["ts"]
        return rows.where((first_ms <= ts_ms) & (ts_ms <= last_ms) & np.isin(ts_ms // HOUR_MS % 24, hours))

    def _series_columns(self, series: DaySeries, day: int, first: int, end: int) -> dict[str, pa.Array]:
        columns = label_columns(series.selection.labels, first, end, self._request)
        if self._wants("date"):
            columns["date"] = arrow_of(np.full(end - first, day, np.int32)).view(pa.date32())
        if self._wants("series_id"):
            columns["series_id"] = arrow_of(series.ids[first:end])
        return columns

    def _row_columns(self, rows: Rows, payload: pa.RecordBatch | None) -> dict[str, pa.Array]:
        columns = {}
        for name in self._request.columns:
            stored = "labels" if name == "exemplar_labels" else name
            if name == "ts":
                columns[name] = arrow_of(rows.columns["ts"]).view(TIMESTAMP)
            elif name == "hour":
                columns[name] = arrow_of((rows.columns["ts"] // HOUR_MS % 24).astype(np.int32))
            elif name in rows.columns:
                columns[name] = (
                    _with_nulls(rows.columns[name])
                    if name == "previous_value"
                    else arrow_of(rows.columns[name])
                )
            elif payload is not None and name != "labels" and stored in payload.schema.names:
                columns[name] = payload[stored].take(arrow_of(rows.columns["cells"]))
        return columns


def _with_nulls(values: NDArray[Any]) -> pa.Array:
    is_present = np.packbits(values.view(np.int64) != STALE_BITS, bitorder="little")
    return pa.Array.from_buffers(pa.float64(), len(values), [pa.py_buffer(is_present), pa.py_buffer(values)])


def _ranges(series: int, least: int) -> Iterator[tuple[int, int]]:
    """At least so many of about one size, if there are that many series."""
    size = min(-(-series // least), MOST_SERIES)
    return ((first, min(first + size, series)) for first in range(0, series, size))
