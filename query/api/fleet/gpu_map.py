"""Every GPU at one time, as columns. Texts are sent once each, and a GPU has their numbers."""

from collections.abc import Sequence
from dataclasses import astuple
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.errors import SamplesExpiredError
from promlake.common.units import HOUR_MS
from promlake.model.fleet import definition, readings
from promlake.model.fleet.promql import selector
from promlake.model.labels import LabelColumn, LabelTable
from promlake.query.api.envelope import Envelope
from promlake.query.api.expressions import ranges_of
from promlake.query.engine.engine import Engine, Grid, PreparedQuery, QueryResult
from promlake.query.engine.labelsets import group
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.guard.refusals import check_reply_bytes
from promlake.query.meter import Cost
from promlake.query.promql.parser import parse
from promlake.query.sql.source.fleet.naming import GPU, POD, find, gpus_of, keys_of, selector_of
from promlake.query.sql.source.fleet.periods import ratio, windows_of
from promlake.query.sql.source.fleet.pods import are_placeholders, jobs_of
from promlake.query.sql.source.fleet.runs import BYTES_A_RUN, read_runs
from promlake.storage.read.reader import Reader

from .node_labels import NODE, NODE_LABELS, labels_of_nodes

# A GPU that has fallen silent stays on the map for this long.
MISSING_FOR_MS = 6 * HOUR_MS
# A card that replaces another takes its place.
_SLOT = (*NODE, "gpu")
_BYTES_A_SERIES = 600
# DCGM marks a failed reading with a huge value. No temperature, power or XID comes near this one.
_LARGEST_READING = 2**16
_SOURCES = [selector(source.series) for source in definition.UTILISATION]
_CELSIUS, _WATTS, _XID = readings.CELSIUS(), readings.WATTS(), readings.XID()
_ON_THE_HOUR = "Only hourly rollups are kept of that time, so the map shows the start of its hour."

Numbers = NDArray[np.float64]


class State(IntEnum):
    WORKING = 0
    IDLE = 1
    RESERVED = 2
    FREE = 3
    UNREADABLE = 4
    MISSING = 5


class _Plan(NamedTuple):
    time_ms: int
    is_hourly: bool
    queries: dict[str, PreparedQuery]


class FleetMap(Read):
    def __init__(self, engine: Engine, time_ms: int) -> None:
        super().__init__(Kind.CONSOLE, "console/fleet", key=time_ms)
        self._engine, self._time_ms = engine, time_ms

    def parse(self) -> Sequence[SelectorRange]:
        grid = Grid.instant(self._time_ms)
        return [each for query in _queries(False) for each in ranges_of(self._engine, parse(query), grid)]

    def estimate(self, attempt: Attempt) -> Cost:
        try:
            return self._prepare(attempt, self._time_ms, is_hourly=False)
        except SamplesExpiredError:
            return self._prepare(attempt, self._time_ms // HOUR_MS * HOUR_MS, is_hourly=True)

    def _prepare(self, attempt: Attempt, time_ms: int, is_hourly: bool) -> Cost:
        queries = {
            query: self._engine.prepare(attempt.reader, parse(query), Grid.instant(time_ms), attempt.meter)
            for query in _queries(is_hourly)
        }
        attempt.prepared = _Plan(time_ms, is_hourly, queries)
        return Cost(*map(sum, zip(*(astuple(each.estimate) for each in queries.values()), strict=True)))

    def answer(self, attempt: Attempt) -> Envelope:
        plan: _Plan = attempt.prepared
        results = {query: each.run() for query, each in plan.queries.items()}
        work.reserve(sum(map(len, results.values())) * _BYTES_A_SERIES)
        is_narrowed = self.view is not None
        data = _Map(attempt.reader, results, plan.time_ms, is_narrowed).describe(plan.is_hourly)
        body = orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
        check_reply_bytes(len(body), attempt.settings.max_reply_size)
        infos = [_ON_THE_HOUR] if plan.time_ms != self._time_ms else []
        return Envelope(lambda: [body], attempt.reader.warnings, infos)


def _queries(is_hourly: bool) -> list[str]:
    faults = (query for queries in readings.faults(is_hourly).values() for query in queries)
    return [*_SOURCES, _CELSIUS, _WATTS, _XID, NODE_LABELS, *faults]


class _Map:
    """`_shares` names the series of utilisation: those with a value now, and then those of missing GPUs."""

    def __init__(
        self, reader: Reader, results: dict[str, QueryResult], time_ms: int, is_narrowed: bool
    ) -> None:
        self._reader, self._results = reader, results
        self._span_ms = (time_ms - MISSING_FOR_MS, time_ms)
        sources = [results[query] for query in _SOURCES]
        self._percent = np.concatenate(
            [
                each.values * source.to_percent
                for each, source in zip(sources, definition.UTILISATION, strict=True)
            ]
        )
        present = LabelTable.concatenate([each.labels for each in sources])
        missing, last_ms = self._silent(gpus_of(present), is_narrowed)
        self._labels = LabelTable.concatenate([present, missing])
        self._shares = gpus_of(self._labels)

        groups = group(self._shares, GPU)
        cluster, node, index = (self._shares.column(name).take(groups.firsts) for name in _SLOT)
        order = np.lexsort((index.codes, index.value_bytes(), node.codes, cluster.codes))
        self._firsts, self._gpu_of_share = groups.firsts[order], np.argsort(order)[groups.ids]
        self._gpus = self._shares.take(self._firsts)
        self._keys = keys_of(self._gpus, GPU)
        self._last_ms = np.append(np.zeros(len(present), np.int64), last_ms)[self._firsts]

    def _silent(self, present: LabelTable, is_narrowed: bool) -> tuple[LabelTable, NDArray[np.int64]]:
        """The last series of each GPU that is not present, and the time of its last sample."""
        sources = [selector_of(source.series) for source in definition.UTILISATION]
        selection = self._reader.select(sources, *self._span_ms)
        work.reserve(len(selection) * _BYTES_A_SERIES)
        names = gpus_of(selection.labels)
        is_absent = find(keys_of(names, _SLOT), keys_of(present, _SLOT)) < 0
        if is_narrowed:  # A GPU that was freed has left the view, but so has its pod.
            is_absent &= find(keys_of(names, POD), keys_of(present, POD)) >= 0
        # The index knows only the hour, in which a series may also have begun after the map's time.
        last_ms = np.zeros(len(selection), np.int64)
        for window_ms in windows_of(self._reader, self._span_ms, 1):
            alive = selection.lives.rows_between(*window_ms)
            if len(rows := alive[is_absent[alive]]):
                work.reserve(len(rows) * BYTES_A_RUN)
                runs = read_runs(selection, rows, window_ms, HOUR_MS, ())
                # An hourly rollup comes whole, even if it has only begun.
                is_past = runs.last_ms <= self._span_ms[1]
                np.maximum.at(last_ms, runs.series[is_past], runs.last_ms[is_past])
        latest_first = np.argsort(-last_ms, kind="stable")[: np.count_nonzero(last_ms)]
        rows = latest_first[group(names.take(latest_first), _SLOT).firsts]
        return selection.labels.take(rows), last_ms[rows]

    def describe(self, is_hourly: bool) -> dict[str, Any]:
        nodes = group(self._gpus, NODE)
        node_names = self._gpus.take(nodes.firsts)
        labels = labels_of_nodes(self._labels, self._shares, node_names, self._results[NODE_LABELS].labels)
        held = np.flatnonzero(self._shares.column("pod").codes)
        pods = group(self._shares.take(held), POD)
        holders = self._shares.take(held[pods.firsts])
        holders = holders.with_columns({"job": jobs_of(self._reader, holders, self._span_ms)})
        is_placeholder = are_placeholders(self._reader, holders, self._span_ms)
        holdings = np.unique(self._gpu_of_share[held] * len(holders) + pods.ids)
        gpus, holder_numbers = np.divmod(holdings, max(len(holders), 1))
        percent, celsius = self._utilisation(), self._highest(_CELSIUS)
        missing = np.flatnonzero(self._last_ms)
        return {
            "time": self._span_ms[1] / 1000,
            "needs": [source.series.metric for source in definition.UTILISATION],
            "states": [state.name.lower() for state in State],
            "nodes": {name: _texts(node_names.column(name)) for name in NODE},
            "nodeLabels": {name: _texts(column) for name, column in labels.items()},
            "holders": {name: _texts(holders.column(name)) for name in ("team", "job", "pod")},
            # Each GPU's are together, in the order of the GPUs.
            "holdings": holder_numbers,
            "gpus": {
                "node": nodes.ids,
                "index": _texts(self._gpus.column("gpu")),
                "model": _texts(self._gpus.column("model")),
                "holders": np.bincount(gpus, minlength=len(self._gpus)),
                "state": self._states(percent, gpus, is_placeholder[holder_numbers]),
                # Any use at all must not read as none.
                "percent": _whole(np.where(percent > 0, np.maximum(percent, 1), percent)),
                "celsius": _whole(celsius),
                "watts": _whole(self._highest(_WATTS)),
            },
            "missing": {"gpus": missing, "lastSeen": self._last_ms[missing] // 1000},
            "faults": self._faults(celsius, is_hourly),
        }

    def _utilisation(self) -> Numbers:
        is_read = (self._percent >= 0) & (self._percent <= definition.MAX_PERCENT)
        gpus, size = self._gpu_of_share[: len(is_read)][is_read], len(self._gpus)
        totals, counts = np.zeros((2, size))
        np.add.at(totals, gpus, self._percent[is_read])
        np.add.at(counts, gpus, 1)
        return ratio(totals, counts)

    def _states(
        self, percent: Numbers, held: NDArray[Any], by_placeholder: NDArray[np.bool_]
    ) -> NDArray[Any]:
        gpus = np.arange(len(percent))
        first_that_fits = {
            State.MISSING: self._last_ms > 0,
            State.UNREADABLE: np.isnan(percent),
            State.WORKING: percent > 0,
            State.IDLE: np.isin(gpus, held[~by_placeholder]),
            State.RESERVED: np.isin(gpus, held),
        }
        return np.select(list(first_that_fits.values()), list(first_that_fits), State.FREE)

    def _found(self, query: str) -> tuple[NDArray[np.int32], Numbers]:
        """The GPU and the value of each of a result's series that is of a GPU on the map."""
        result = self._results[query]
        gpus = find(keys_of(gpus_of(result.labels), GPU), self._keys)
        return gpus[gpus >= 0], result.values[gpus >= 0]

    def _highest(self, query: str) -> Numbers:
        gpus, values = self._found(query)
        highest = np.full(len(self._gpus), np.nan)
        np.fmax.at(highest, gpus, np.where(values < _LARGEST_READING, values, np.nan))
        return highest

    def _faults(self, celsius: Numbers, is_hourly: bool) -> list[dict[str, Any]]:
        """The serious ones first."""
        gpus, codes = self._found(_XID)
        xids = {int(code): gpus[codes == code] for code in np.unique(codes[codes < _LARGEST_READING])}
        found = [
            *((f"fatal XID {code}", True, xids[code]) for code in xids if code in definition.FATAL_XIDS),
            *(
                (name, True, np.concatenate([self._found(query)[0] for query in queries]))
                for name, queries in readings.faults(is_hourly).items()
            ),
            (
                f"{definition.HOT_CELSIUS} °C or more",
                False,
                np.flatnonzero(celsius >= definition.HOT_CELSIUS),
            ),
            *((f"XID {code}", False, xids[code]) for code in xids if code not in definition.FATAL_XIDS),
        ]
        return [
            {"name": name, "isSerious": is_serious, "gpus": np.unique(some)}
            for name, is_serious, some in found
            if len(some)
        ]


def _texts(column: LabelColumn) -> dict[str, Any]:
    column = column.compact()
    return {"values": column.values.to_pylist(), "codes": np.ascontiguousarray(column.codes)}


def _whole(values: Numbers) -> NDArray[np.int32]:
    """-1 stands for no reading."""
    return np.where(values >= 0, np.rint(values), -1).astype(np.int32)
