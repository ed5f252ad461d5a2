"""Decoded requests as plain Python, to compare with what was sent."""

import struct

import numpy as np

from promlake.ingest.decoder import Decoder
from promlake.ingest.settings import IngestSettings
from promlake.model.fingerprint import fingerprints_of
from promlake.model.tables import Table
from tests.support import remote_write


def bits(value):
    return struct.pack("<d", value)


def decode_message(message, version=1, decoder=None, **settings):
    body = remote_write.compress(message if isinstance(message, bytes) else message.SerializeToString())
    return (decoder or Decoder()).decode(body, "snappy", version == 2, IngestSettings(**settings))[0]


def decode(series, version=1, decoder=None, **settings):
    return decode_message(remote_write.request(series, version), version, decoder, **settings)


def rows_of(request, table=Table.SAMPLES):
    """(labels, time, payload) for each point. Also checks what the store relies on."""
    if table not in request.points:
        return []
    points = request.points[table]
    positions, row_of = np.unique(points.series.astype(np.int64), return_inverse=True)
    labels = request.labels_of(positions)
    labels.names.validate(full=True)
    labels.values.validate(full=True)
    assert fingerprints_of(labels).tolist() == request.fingerprints[positions].tolist()
    pairs = list(zip(labels.names.to_pylist(), labels.values.to_pylist(), strict=True))
    numbers = (labels.pairs[labels.offsets[row] : labels.offsets[row + 1]] for row in range(len(labels)))
    label_sets = [dict(pairs[number] for number in row) for row in numbers]
    assert [len(one) for one in label_sets] == np.diff(labels.offsets).tolist()
    assert all(one["__name__"] and all(one) and all(one.values()) for one in label_sets)
    if table is Table.SAMPLES:
        payload = points.payload.tolist()
    else:
        points.payload.validate(full=True)
        payload = points.payload.to_pylist()
    return list(zip([label_sets[row] for row in row_of], points.ts_ms.tolist(), payload, strict=True))
