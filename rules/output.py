"""Turns a rule's results into a write, with a stale marker for each series that has gone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.errors import ExecutionError
from promlake.model.batch import Points, WriteBatch, WriteResult
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import METRIC_NAME, LabelColumn, LabelRows, LabelTable
from promlake.model.tables import STALE_BITS, Table
from promlake.query.engine.labelsets import constant_column
from promlake.query.engine.result import QueryResult

from .files import RuleSpec

SAME_LABELS = "vector contains metrics with the same labelset after applying rule labels"

# Picks some of the series with these labels.
Choice = Callable[[LabelRows], NDArray[np.bool_]]


class Destination(Protocol):
    """Takes the results of rules, and has a directory for their state."""

    directory: Path

    def append(self, batches: Sequence[WriteBatch]) -> list[WriteResult]: ...


@dataclass(frozen=True, slots=True)
class SeriesSet:
    labels: LabelRows
    fingerprints: NDArray[np.uint64]

    @classmethod
    def of(cls, labels: LabelRows) -> SeriesSet:
        return cls(labels, fingerprints_of(labels))

    def __len__(self) -> int:
        return len(self.fingerprints)

    def equals(self, other: SeriesSet) -> bool:
        return self is other or np.array_equal(self.fingerprints, other.fingerprints)

    def keys(self) -> pa.Array:
        return pa.Array.from_buffers(
            pa.binary(16), len(self), [None, pa.py_buffer(self.fingerprints.ravel())]
        )

    def batch(self, points: Mapping[Table, Points]) -> WriteBatch:
        return WriteBatch(self.fingerprints, self.labels.take, points)


@dataclass(frozen=True, slots=True)
class Output:
    """One value for each series. `histograms` has a row for each series that `is_histogram`."""

    series: SeriesSet
    values: NDArray[np.float64]
    is_histogram: NDArray[np.bool_]
    histograms: pa.RecordBatch | None = None

    @classmethod
    @functools.cache
    def empty(cls) -> Output:
        return cls.of_floats([], [])

    @classmethod
    def of_floats(cls, label_sets: list[dict[str, str]], values: list[float]) -> Output:
        series = SeriesSet.of(LabelRows.from_dicts(label_sets))
        return cls(series, np.array(values, np.float64), np.zeros(len(values), np.bool_))

    @classmethod
    def already_stored(cls, series: SeriesSet) -> Output:
        """It has no values, but still ends the series that have gone."""
        return replace(cls.empty(), series=series)

    def batches(self, previous: SeriesSet | None, time_ms: int, wanted: Choice) -> list[WriteBatch]:
        """These values, and the end of every series in `previous` that is not among them."""
        values = self.values_at(time_ms, wanted(self.series.labels))
        return values + self.markers_at(previous, time_ms, wanted)

    def values_at(self, time_ms: int, is_wanted: NDArray[np.bool_]) -> list[WriteBatch]:
        if not len(self.values) or not is_wanted.any():
            return []
        floats = np.flatnonzero(~self.is_histogram & is_wanted)
        points = {Table.SAMPLES: _points(floats, time_ms, self.values[floats])}
        if self.histograms is not None and len(rows := np.flatnonzero(self.is_histogram & is_wanted)):
            payload = self.histograms.take(arrow_of(np.flatnonzero(is_wanted[self.is_histogram])))
            points[Table.HISTOGRAMS] = _points(rows, time_ms, payload)
        return [self.series.batch(points)]

    def markers_at(self, previous: SeriesSet | None, time_ms: int, wanted: Choice) -> list[WriteBatch]:
        if previous is None or previous.equals(self.series):
            return []
        remains = pc.is_in(previous.keys(), value_set=self.series.keys())
        gone = numpy_of(pc.indices_nonzero(pc.invert(remains)), np.int64)
        gone = gone[wanted(previous.labels.take(gone))]
        markers = np.full(len(gone), STALE_BITS, np.uint64).view(np.float64)
        return [previous.batch({Table.SAMPLES: _points(gone, time_ms, markers)})] if len(gone) else []


def recorded_series(name: str, labels: Mapping[str, str], result_labels: LabelTable) -> SeriesSet:
    size = len(result_labels)
    own_labels = {
        label: constant_column(size, value) if value else LabelColumn.absent(size)
        for label, value in {**labels, METRIC_NAME: name}.items()
    }
    return SeriesSet.of(result_labels.with_columns(own_labels).to_rows())


def check_limit(limit: int, series_count: int) -> None:
    if 0 < limit < series_count:
        raise ExecutionError(f"exceeded limit of {limit} with {series_count} series")


def distinct_series(rule: RuleSpec, result_labels: LabelTable) -> SeriesSet:
    series = recorded_series(rule.name, rule.labels, result_labels)
    if len(pc.unique(series.keys())) < len(series):
        raise ExecutionError(SAME_LABELS)
    return series


def recorded_output(series: SeriesSet, result: QueryResult) -> Output:
    if result.histograms is None or not (is_histogram := result.is_histogram).any():
        return Output(series, result.values, np.zeros(len(result.values), np.bool_))
    return Output(series, result.values, is_histogram, result.histogram_payload())


def joined_batches(outputs: Sequence[Output], time_ms: int) -> list[WriteBatch]:
    """All their values. The store's cost is mostly for each batch, so floats share one."""
    batches = [
        batch
        for each in outputs
        if each.histograms is not None
        for batch in each.values_at(time_ms, np.ones(len(each.values), np.bool_))
    ]
    if floats := [each for each in outputs if each.histograms is None and len(each.values)]:
        values = np.concatenate([each.values for each in floats])
        batches.append(
            WriteBatch(
                np.concatenate([each.series.fingerprints for each in floats]),
                lambda rows: labels().take(rows),
                {Table.SAMPLES: _points(np.arange(len(values)), time_ms, values)},
            )
        )
        labels = functools.cache(lambda: LabelRows.concatenate([each.series.labels for each in floats]))
    return batches


def every_series(labels: LabelRows) -> NDArray[np.bool_]:
    return np.ones(len(labels), np.bool_)


def _points(rows: NDArray[np.int64], time_ms: int, payload: NDArray[np.float64] | pa.RecordBatch) -> Points:
    return Points(rows.astype(np.int32), np.full(len(rows), time_ms, np.int64), payload)
