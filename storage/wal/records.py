"""What the log holds, and each record's bytes.

Metadata is JSON. The rest are packed arrays, in which histograms and exemplars are an Arrow IPC record batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.packing import pack, unpack
from promlake.common.units import DAY_MS
from promlake.model.batch import MetricMetadata
from promlake.model.labels import LabelRows
from promlake.model.tables import PAYLOADS, Table

_SERIES_KIND, _METADATA_KIND, _CARRIED_KIND = 1, 2, 6
_TABLE_KINDS = {Table.SAMPLES: 3, Table.HISTOGRAMS: 4, Table.EXEMPLARS: 5}
_TABLE_OF_KIND = {kind: table for table, kind in _TABLE_KINDS.items()}


@dataclass(frozen=True, slots=True)
class SeriesRecord:
    """Series that get a row for this day."""

    day: int
    ids: NDArray[np.int64]
    fingerprints: NDArray[np.uint64]
    labels: LabelRows

    def take(self, rows: NDArray[np.int64]) -> "SeriesRecord":
        return SeriesRecord(self.day, self.ids[rows], self.fingerprints[rows], self.labels.take(rows))


@dataclass(frozen=True, slots=True)
class CarriedRecord:
    """Series that get a row for this day, and whose labels are in the series files of the day before."""

    day: int
    ids: NDArray[np.int64]
    fingerprints: NDArray[np.uint64]


@dataclass(frozen=True, slots=True)
class PointsRecord:
    table: Table
    ids: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    payload: NDArray[np.float64] | pa.RecordBatch
    min_ts_ms: int
    max_ts_ms: int


@dataclass(frozen=True, slots=True)
class MetadataRecord:
    entries: Mapping[str, MetricMetadata]


Registration = SeriesRecord | CarriedRecord
Record = Registration | PointsRecord | MetadataRecord


def encode(record: Record) -> tuple[int, int, int, list[bytes | memoryview]]:
    """Its kind, the first and last time that it concerns, and its body."""
    if isinstance(record, PointsRecord):
        payload = record.payload
        if not isinstance(payload, np.ndarray):
            payload = np.frombuffer(payload.serialize(), np.uint8)
        body = pack({"ids": record.ids, "ts": record.ts_ms, "payload": payload})
        return _TABLE_KINDS[record.table], record.min_ts_ms, record.max_ts_ms, body
    if isinstance(record, SeriesRecord):
        labels = record.labels
        body = pack(
            {
                "ids": record.ids,
                "fingerprints": record.fingerprints,
                "offsets": labels.offsets,
                "pairs": labels.pairs,
                "names": labels.names,
                "values": labels.values,
            }
        )
        return _SERIES_KIND, record.day * DAY_MS, (record.day + 1) * DAY_MS - 1, body
    if isinstance(record, CarriedRecord):
        body = pack({"ids": record.ids, "fingerprints": record.fingerprints})
        return _CARRIED_KIND, record.day * DAY_MS, (record.day + 1) * DAY_MS - 1, body
    return _METADATA_KIND, 0, -1, [orjson.dumps({name: [*entry] for name, entry in record.entries.items()})]


def decode(kind: int, min_ts_ms: int, max_ts_ms: int, body: bytes) -> Record:
    if kind == _METADATA_KIND:
        return MetadataRecord({name: MetricMetadata(*entry) for name, entry in orjson.loads(body).items()})
    fields = unpack(body)
    if kind == _SERIES_KIND:
        labels = LabelRows(fields["offsets"], fields["pairs"], fields["names"], fields["values"])
        return SeriesRecord(min_ts_ms // DAY_MS, fields["ids"], fields["fingerprints"], labels)
    if kind == _CARRIED_KIND:
        return CarriedRecord(min_ts_ms // DAY_MS, fields["ids"], fields["fingerprints"])
    table, payload = _TABLE_OF_KIND[kind], fields["payload"]
    if table != Table.SAMPLES:
        payload = pa.ipc.read_record_batch(pa.py_buffer(payload), PAYLOADS[table])
    return PointsRecord(table, fields["ids"], fields["ts"], payload, min_ts_ms, max_ts_ms)
