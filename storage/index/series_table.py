"""Series records to and from Arrow, with the columns of the public series table."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of, offsets_of, text_scalar
from promlake.model.labels import METRIC_NAME, LabelRows, sorted_dictionary
from promlake.model.tables import LABEL_MAP, SERIES_SCHEMA
from promlake.storage.parquet.columns import reporting_damage
from promlake.storage.wal.records import CarriedRecord, SeriesRecord


def series_of_record(record: SeriesRecord) -> pa.RecordBatch:
    labels = record.labels
    name_ranks, _ = sorted_dictionary(labels.names)
    is_metric = numpy_of(pc.equal(labels.names, text_scalar(METRIC_NAME)).cast(pa.int8()), np.bool_)
    rows = np.repeat(np.arange(len(labels)), np.diff(labels.offsets))
    kept = ~is_metric[labels.pairs]
    rows, pairs = rows[kept], labels.pairs[kept]
    in_order = arrow_of(pairs[np.argsort(rows * len(name_ranks) + name_ranks[pairs], kind="stable")])
    offsets = offsets_of(np.bincount(rows, minlength=len(labels))).astype(np.int32)
    columns = [
        arrow_of(record.ids),
        labels.column(METRIC_NAME).to_strings(),
        fingerprint_column(record.fingerprints),
        pa.MapArray.from_arrays(
            arrow_of(offsets), labels.names.take(in_order), labels.values.take(in_order), LABEL_MAP
        ),
    ]
    return pa.record_batch(columns, schema=SERIES_SCHEMA)


def carried_series(records: Sequence[CarriedRecord], paths: Iterable[Path]) -> Iterator[pa.RecordBatch]:
    """Their rows in the day before's public files, under their own ids."""
    ids = arrow_of(np.concatenate([record.ids for record in records]))
    wanted = fingerprint_column(np.concatenate([record.fingerprints for record in records]))
    for path in paths:
        with reporting_damage(path):
            series = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        own_ids = ids.take(pc.index_in(series["fingerprint"], wanted))
        series = series.set_column(0, "series_id", own_ids).filter(own_ids.is_valid())
        yield from series.cast(SERIES_SCHEMA).to_batches()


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
