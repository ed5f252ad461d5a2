"""Stands a 64-bit number in for a histogram or an exemplar, to tell a repeat from a collision."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of, offsets_of

from .fingerprint import fingerprints_of
from .labels import LabelRows

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def is_exemplars(payload: pa.RecordBatch) -> bool:
    return "labels" in payload.schema.names


def label_digests(exemplars: pa.RecordBatch) -> NDArray[np.int64]:
    """The order of an exemplar's labels does not matter."""
    labels = exemplars["labels"]
    offsets = numpy_of(labels.offsets, np.int32).astype(np.int64)
    rows = LabelRows(offsets, np.arange(offsets[-1], dtype=np.int32), labels.keys, labels.items)
    return fingerprints_of(rows)[:, 0].view(np.int64)


def value_digests(payload: pa.RecordBatch) -> NDArray[np.int64]:
    """Empty buckets and the reset hint are left out: they depend on the way by which a histogram came."""
    if is_exemplars(payload):
        return numpy_of(payload["value"], np.int64)
    digests = _mixed(numpy_of(payload["schema"], np.int32).astype(np.uint64))
    for name in ("count", "sum", "zero_threshold", "zero_count"):
        digests = _mixed(digests + numpy_of(payload[name], np.uint64))
    for side in ("positive", "negative"):
        indexes = numpy_of(payload[f"{side}_indexes"].flatten(), np.int32).astype(np.uint64)
        counts = numpy_of(payload[f"{side}_counts"].flatten(), np.uint64)
        buckets = _mixed(_mixed(indexes) + counts) * (counts != 0)
        digests = _mixed(digests + _sums(buckets, payload[f"{side}_counts"]))
    bounds = _mixed(numpy_of(payload["custom_values"].flatten(), np.uint64))
    return _mixed(digests + _sums(bounds, payload["custom_values"])).view(np.int64)


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ (words >> np.uint64(32))) * _MIXER
    return (words ^ (words >> np.uint64(29))) * _MIXER


def _sums(words: NDArray[np.uint64], lists: pa.ListArray) -> NDArray[np.uint64]:
    running = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(words, out=running[1:])
    return np.diff(running[offsets_of(numpy_of(pc.list_value_length(lists), np.int32))])
