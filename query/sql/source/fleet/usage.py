"""`gpu_usage`: a row for each GPU, holder and hour. It reads a day of some GPUs at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of, offsets_of, ranges_within
from promlake.common.lazy import lazy
from promlake.common.units import DAY_MS, HOUR_MS, SECOND_MS
from promlake.model.fleet import definition
from promlake.model.matchers import Selector
from promlake.model.tables import TIMESTAMP
from promlake.query.engine.labelsets import group, group_keys, stable_order
from promlake.query.sql.scan_request import ALL_HOURS, ScanRequest
from promlake.query.sql.source.blocks import MOST_SERIES, block_of, text_column
from promlake.query.sql.source.holdings import Holdings
from promlake.query.sql.source.selecting import Span, spans_to_read
from promlake.storage.read.reader import Reader

from .energy import ENERGY, Meters
from .naming import GPU, POD, gpus_of, keys_of, selector_of, to_percent
from .pods import are_placeholders, jobs_of
from .runs import BYTES_A_RUN, COUNTER_COLUMNS, GAUGE_COLUMNS, Runs, read_runs
from .shares import Parts, Shares

_SOURCES = [source.series for source in definition.UTILISATION]
METRICS = [each.metric for each in (*_SOURCES, ENERGY, definition.OWNERS, definition.PLACEHOLDERS)]

_BYTES_A_SERIES = 400
# Naming a small fleet's series takes as long as reading their day, so days share it, up to this many in all.
_NAMED_AT_ONCE = 2**16
# Of a read's memory. DuckDB needs most of it.
_BLOCK_SHARE = 1 / 8
_JOULES_A_KWH = 3.6e6


class _Read(NamedTuple):
    runs: Runs
    intervals_ms: NDArray[np.int64]
    parts: Parts


class GpuUsage:
    """It reads only the metrics and rollups that the request's columns need."""

    def __init__(self, reader: Reader, request: ScanRequest, holdings: Holdings) -> None:
        self._reader, self._request, self._holdings = reader, request, holdings
        self._meters = Meters()
        # For a block with too few samples to tell its own.
        self._interval_ms = 0

    def blocks(self) -> Iterator[pa.RecordBatch]:
        holdings = self._holdings
        selectors = list(map(selector_of, [*_SOURCES, ENERGY] if self._wants("kwh") else _SOURCES))
        most_series = min(int(holdings.memory_limit_bytes * _BLOCK_SHARE) // (24 * BYTES_A_RUN), MOST_SERIES)
        for days_ms in self._days_to_name_together(selectors):
            holdings.release_all()
            fleet = _Fleet(self._reader, selectors, (days_ms[0][0], days_ms[-1][1]))
            if self._wants("job"):
                fleet.name_jobs()
            if self._wants("kwh"):
                self._meters.renumber(keys_of(fleet.names.take(fleet.gpus.firsts), GPU))
            for day_ms in days_ms:
                for rows in fleet.series_of_whole_gpus(day_ms, most_series):
                    holdings.checkpoint()
                    with holdings.holding(len(rows) * 24 * BYTES_A_RUN):
                        block = self._block_of(fleet, rows, day_ms)
                    if block is not None:
                        yield block

    def _wants(self, *columns: str) -> bool:
        return any(column in self._request.columns for column in columns)

    def _days_to_name_together(self, selectors: Sequence[Selector]) -> Iterator[list[Span]]:
        days_ms: list[Span] = []
        total, (start_ms, end_ms) = 0, self._request.span_ms
        for day_ms in spans_to_read(self._reader, selectors[0], (start_ms, end_ms), ALL_HOURS):
            if count := self._reader.count_series(selectors, *day_ms, stop_after=_NAMED_AT_ONCE):
                if days_ms and total + count > _NAMED_AT_ONCE:
                    yield days_ms
                    days_ms, total = [], 0
                days_ms.append(day_ms)
                total += count
        if days_ms:
            yield days_ms

    def _block_of(self, fleet: "_Fleet", rows: NDArray[np.int64], day_ms: Span) -> pa.RecordBatch | None:
        names = ["zero_count"] if self._wants("idle_seconds") else []
        names += GAUGE_COLUMNS if self._wants("used_seconds", "utilisation") else ()
        is_energy = fleet.to_percent[rows] == 0
        if not (use := self._read(fleet, rows[~is_energy], day_ms, names)):
            return None
        table = _Table(fleet.holders.ids, rows, use.runs)
        numbers = {
            name: make() for name, make in _columns_of_use(fleet, use, table).items() if self._wants(name)
        }
        if self._wants("kwh"):
            numbers["kwh"] = self._kwh(
                fleet, self._read(fleet, rows[is_energy], day_ms, COUNTER_COLUMNS), table
            )
        day = day_ms[0] // DAY_MS
        if self._wants("ts"):
            numbers["ts"] = arrow_of(day * DAY_MS + table.hours() * HOUR_MS).view(TIMESTAMP)
        of_holders = {"date": arrow_of(np.full(len(table.holders), day, np.int32)).view(pa.date32())}
        for name in filter(fleet.holder_names.has, self._request.columns):
            of_holders[name] = text_column(fleet.holder_names.column(name).take(table.holders))
        return block_of(table.offsets, of_holders, numbers)

    def _read(
        self, fleet: "_Fleet", rows: NDArray[np.int64], day_ms: Span, names: Sequence[str]
    ) -> _Read | None:
        def weighed(runs: Runs) -> _Read:
            intervals_ms = runs.intervals_ms(self._interval_ms)
            self._interval_ms = int(intervals_ms[0])
            return _Read(runs, intervals_ms, fleet.shares.parts(runs, intervals_ms))

        runs = read_runs(fleet.selection, rows, day_ms, HOUR_MS, names)
        if not len(runs.series):
            return None
        _, intervals_ms, parts = read = weighed(runs)
        if parts.is_uneven.any():
            return weighed(fleet.shares.cut_evenly(fleet.selection, runs, parts, intervals_ms))
        return read

    def _kwh(self, fleet: "_Fleet", energy: _Read | None, table: "_Table") -> pa.Array:
        if energy is None:
            return pa.nulls(table.offsets[-1], pa.float64())
        runs, intervals_ms, parts = energy
        joules = self._meters.joules(runs, fleet.gpus.ids[runs.series], parts, intervals_ms)
        is_known, cells = np.isfinite(joules), table.cells_of(runs)
        kwh = table.sums(np.where(is_known, joules, 0), cells) / _JOULES_A_KWH
        return pa.array(kwh, mask=table.sums(is_known, cells) == 0)


def _columns_of_use(fleet: "_Fleet", use: _Read, table: "_Table") -> dict[str, Callable[[], pa.Array]]:
    """What makes each of the columns that come from utilisation."""
    runs, sample_seconds = use.runs, use.parts.of_gpu * (use.intervals_ms / SECOND_MS)
    is_held = fleet.holder_names.column("pod").codes > 0

    def seconds(samples: NDArray[Any], of_holders: NDArray[np.bool_]) -> pa.Array:
        return arrow_of(table.sums(samples * sample_seconds) * table.spread(of_holders))

    def busy_samples() -> NDArray[np.float64]:
        count, total = runs.readable()
        return np.minimum(total * fleet.to_percent[runs.series] / definition.MAX_PERCENT, count)

    def utilisation() -> pa.Array:
        busy, read = (table.sums(each * sample_seconds) for each in (busy_samples(), runs.readable()[0]))
        return pa.array(100 * busy / np.where(read > 0, read, 1), mask=read == 0)

    return {
        "is_placeholder": lambda: pa.array(table.spread(fleet.is_placeholder)),
        "held_seconds": lambda: seconds(runs.columns["count"], is_held),
        "used_seconds": lambda: seconds(busy_samples(), is_held),
        "idle_seconds": lambda: seconds(runs.columns["zero_count"], is_held & ~fleet.is_placeholder),
        "free_seconds": lambda: seconds(runs.columns["count"], ~is_held),
        "utilisation": utilisation,
    }


class _Fleet:
    """Some days' series, grouped by GPU and by holder. A GPU's free shares count as one more holder."""

    def __init__(self, reader: Reader, selectors: Sequence[Selector], span_ms: Span) -> None:
        self._reader, self._span_ms = reader, span_ms
        self.selection = reader.select(selectors, *span_ms)
        work.reserve(len(self.selection) * _BYTES_A_SERIES)
        self.names, self.to_percent = gpus_of(self.selection.labels), to_percent(self.selection.labels)
        self.gpus, self.holders = group(self.names, GPU), group(self.names, (*GPU, *POD))
        self.shares = Shares(self.names, self.gpus.ids)
        self.holder_names = self.names.take(self.holders.firsts)

    def series_of_whole_gpus(self, day_ms: Span, most: int) -> Iterator[NDArray[np.int64]]:
        alive = self.selection.lives.rows_between(*day_ms)
        gpus = self.gpus.ids[alive]
        by_gpu, offsets = alive[stable_order(gpus)], offsets_of(np.bincount(gpus))
        return (np.sort(by_gpu[offsets[first] : offsets[end]]) for first, end in ranges_within(offsets, most))

    @lazy
    def is_placeholder(self) -> NDArray[np.bool_]:
        return are_placeholders(self._reader, self.holder_names, self._span_ms)

    def name_jobs(self) -> None:
        jobs = jobs_of(self._reader, self.holder_names, self._span_ms)
        self.holder_names = self.holder_names.with_columns({"job": jobs})


class _Table:
    """A cell for each of some series' holders and each hour. Those with runs of utilisation are the rows."""

    def __init__(self, holder_ids: NDArray[np.int64], series: NDArray[np.int64], runs: Runs) -> None:
        holders = group_keys(holder_ids[series])
        self.holders = holder_ids[series[holders.firsts]]
        self._first_cells = np.empty(series[-1] + 1, np.int64)
        self._first_cells[series] = holders.ids * 24
        self._cells = self.cells_of(runs)
        is_row = np.zeros(holders.size * 24, bool)
        is_row[self._cells] = True
        self._rows, self._sizes = np.flatnonzero(is_row), is_row.reshape(-1, 24).sum(axis=1)
        self.offsets = offsets_of(self._sizes)

    def cells_of(self, runs: Runs) -> NDArray[np.int64]:
        return self._first_cells[runs.series] + runs.hours

    def hours(self) -> NDArray[np.int64]:
        return self._rows % 24

    def spread(self, of_all_holders: NDArray[Any]) -> NDArray[Any]:
        return of_all_holders[self.holders].repeat(self._sizes)

    def sums(self, of_runs: NDArray[Any], cells: NDArray[np.int64] | None = None) -> NDArray[Any]:
        cells = self._cells if cells is None else cells
        return np.bincount(cells, of_runs, len(self.holders) * 24)[self._rows]
