"""One sample each of some series, grouped by metric and ready for either format."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of, offsets_of, string_buffers, text_scalar
from promlake.common.jit import F64, I32, I64, MutF64, kernel
from promlake.common.protobuf_writing import flat_lists
from promlake.model.labels import METRIC_NAME, LabelRows, LabelTable

from .escaping import LABEL_CHARACTERS, METRIC_CHARACTERS, Escaping, escaped

CUSTOM_BUCKETS_SCHEMA = -53
GAUGE_HINT = 3


class SeriesType(IntEnum):
    FLOAT = 0
    # A native histogram with custom buckets. Both formats carry those as a classic one.
    CLASSIC_HISTOGRAM = 1
    NATIVE_HISTOGRAM = 2
    NATIVE_GAUGE_HISTOGRAM = 3


class ClassicBuckets(NamedTuple):
    """Histogram `i` has `offsets[i]:offsets[i + 1]`, of which the last is +Inf."""

    offsets: NDArray[np.int64]
    upper_bounds: NDArray[np.float64]
    cumulative_counts: NDArray[np.float64]


class Families(NamedTuple):
    """All series have one type. Series `i` is named `metrics[metric_codes[i]]`, and that is not in `labels`.

    Each has an `instance`, even an empty one: it keeps a scraper with honor_labels from adding its own.
    """

    type: SeriesType
    metrics: pa.StringArray
    metric_codes: NDArray[np.int32]
    starts_metric: NDArray[np.bool_]
    labels: LabelRows
    ts_ms: NDArray[np.int64]
    values: NDArray[np.float64]
    histograms: pa.RecordBatch

    @classmethod
    def of(
        cls,
        series_type: SeriesType,
        labels: LabelTable,
        starts_metric: NDArray[np.bool_],
        ts_ms: NDArray[np.int64],
        values: NDArray[np.float64],
        histograms: pa.RecordBatch,
        escaping: Escaping,
    ) -> Families:
        metric = labels.column(METRIC_NAME).compact()
        metrics, rows = (
            escaped(metric.values, METRIC_CHARACTERS, escaping),
            _instance_in_place_of_name(labels),
        )
        rows = LabelRows(
            rows.offsets, rows.pairs, escaped(rows.names, LABEL_CHARACTERS, escaping), rows.values
        )
        return cls(series_type, metrics, metric.codes, starts_metric, rows, ts_ms, values, histograms)

    def text_bytes(self, bytes_per_label: int) -> NDArray[np.int64]:
        """Of each series' name and labels."""
        pair_bytes = _lengths(self.labels.names) + _lengths(self.labels.values) + bytes_per_label
        label_bytes = np.diff(offsets_of(pair_bytes[self.labels.pairs])[self.labels.offsets])
        return label_bytes + _lengths(self.metrics)[self.metric_codes]

    def classic_buckets(self) -> ClassicBuckets:
        bound_offsets, bounds = flat_lists(self.histograms.column("custom_values"), np.float64)
        offsets = offsets_of(np.diff(bound_offsets) + 1)
        cumulative_counts = np.zeros(offsets[-1], np.float64)
        _cumulate(
            *flat_lists(self.histograms.column("positive_indexes"), np.int32),
            flat_lists(self.histograms.column("positive_counts"), np.float64)[1],
            offsets,
            cumulative_counts,
        )
        cumulative_counts[offsets[1:] - 1] = numpy_of(self.histograms.column("count"), np.float64)
        return ClassicBuckets(offsets, np.insert(bounds, bound_offsets[1:], np.inf), cumulative_counts)


def _instance_in_place_of_name(labels: LabelTable) -> LabelRows:
    rows = labels.to_rows()
    is_name = numpy_of(pc.equal(rows.names, text_scalar(METRIC_NAME)).cast(pa.int8()), np.int8) != 0
    name_places = np.flatnonzero(is_name[rows.pairs])
    has_instance = labels.peek("instance").codes != 0
    pairs = rows.pairs.copy()
    pairs[name_places] = len(rows.names)
    return LabelRows(
        offsets_of(np.diff(rows.offsets) - has_instance),
        np.delete(pairs, name_places[has_instance]),
        pa.concat_arrays([rows.names, pa.repeat(text_scalar("instance"), 1)]),
        pa.concat_arrays([rows.values, pa.repeat(text_scalar(""), 1)]),
    )


def _lengths(texts: pa.StringArray) -> NDArray[np.int64]:
    return np.diff(string_buffers(texts)[0]).astype(np.int64)


@kernel
def _cumulate(index_offsets: I32, indexes: I32, counts: F64, offsets: I64, out: MutF64) -> None:
    for i in range(len(offsets) - 1):
        k, total = index_offsets[i], 0.0
        for bucket in range(offsets[i + 1] - offsets[i]):
            while k < index_offsets[i + 1] and indexes[k] <= bucket:
                total += counts[k]
                k += 1
            out[offsets[i] + bucket] = total
