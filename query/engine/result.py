"""The answer to a query."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.model.labels import LabelTable
from promlake.model.tables import PAYLOADS, Table
from promlake.query.promql.functions import ValueType

from .cells import holds_histogram
from .histograms.table import Histograms


class ResultSeries(NamedTuple):
    """Points are (time in ms, value). A histogram is a row of the stored table, as a dict."""

    labels: dict[str, str]
    floats: list[tuple[int, float]]
    histograms: list[tuple[int, dict[str, Any]]]


@dataclass(slots=True)  # Never changed, but a frozen one takes three times as long to make.
class QueryResult:
    """Series `i` has the points `offsets[i]:offsets[i + 1]`: at least one, and exactly one in a vector.

    A scalar or a string is one point of a series without labels; a string's value is in `text`.
    Where `is_histogram`, `values` holds a NaN that refers to `histograms`.
    """

    kind: ValueType
    labels: LabelTable
    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    values: NDArray[np.float64]
    histograms: Histograms | None = None
    text: str = ""
    warnings: tuple[str, ...] = ()
    infos: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def point_count(self) -> int:
        return len(self.values)

    @property
    def is_histogram(self) -> NDArray[np.bool_]:
        return holds_histogram(self.values)

    def histogram_payload(self) -> pa.RecordBatch:
        """One row of the stored table for each point that is a histogram, in order."""
        if self.histograms is None:
            return pa.RecordBatch.from_pylist([], PAYLOADS[Table.HISTOGRAMS])
        return self.histograms.of_cells(self.values).to_payload()

    def limit(self, series_count: int) -> QueryResult:
        """The first series, with Prometheus's warning if there were more. 0 means no limit."""
        if not 0 < series_count < len(self):
            return self
        end = self.offsets[series_count]
        return replace(
            self,
            labels=self.labels.take(np.arange(series_count)),
            offsets=self.offsets[: series_count + 1],
            ts_ms=self.ts_ms[:end],
            values=self.values[:end],
            warnings=(*self.warnings, "results truncated due to limit"),
        )

    def to_series(self) -> list[ResultSeries]:
        """For small results: this runs Python for every point."""
        histograms = iter([] if self.histograms is None else self.histogram_payload().to_pylist())
        points = list(zip(self.ts_ms.tolist(), self.values.tolist(), self.is_histogram.tolist(), strict=True))
        series = []
        for labels, first, end in zip(self.labels.to_dicts(), self.offsets, self.offsets[1:], strict=False):
            series.append(one := ResultSeries(labels, [], []))
            for time_ms, value, is_histogram in points[first:end]:
                if is_histogram:
                    one.histograms.append((time_ms, next(histograms)))
                else:
                    one.floats.append((time_ms, value))
        return series
