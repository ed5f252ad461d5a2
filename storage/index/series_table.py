"""Series records from Arrow, with the columns of the public series table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of, offsets_of, text_scalar
from promlake.model.labels import METRIC_NAME, LabelRows, sorted_dictionary
from promlake.storage.wal.records import SeriesRecord


def fingerprint_column(fingerprints: NDArray[np.uint64]) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(fingerprints))
    return pa.Array.from_buffers(pa.binary(16), len(fingerprints), [None, buffer])


def record_of_series(day: int, series: pa.RecordBatch) -> SeriesRecord:
    labels, metrics = series["labels"], series["metric"]
    offsets = numpy_of(labels.offsets, np.int32).astype(np.int64)
    named = numpy_of(pc.binary_length(metrics), np.int32) > 0
    metric_pairs = len(labels.keys) + np.flatnonzero(named)
    pairs = np.insert(np.arange(offsets[0], offsets[-1]), offsets[:-1][named] - offsets[0], metric_pairs)
    name_codes, names = sorted_dictionary(
        pa.concat_arrays([labels.keys, pa.repeat(text_scalar(METRIC_NAME), len(series))])
    )
    value_codes, values = sorted_dictionary(pa.concat_arrays([labels.items, metrics]))
    keys = name_codes[pairs].astype(np.int64) * len(values) + value_codes[pairs]
    distinct, numbers = np.unique(keys, return_inverse=True)
    rows = LabelRows(
        offsets_of(np.diff(offsets) + named),
        numbers.astype(np.int32),
        names.take(arrow_of(distinct // len(values))),
        values.take(arrow_of(distinct % len(values))),
    )
    fingerprints = numpy_of(series["fingerprint"], "V16").view(np.uint64).reshape(-1, 2)
    return SeriesRecord(day, numpy_of(series["series_id"], np.int64), fingerprints, rows)
