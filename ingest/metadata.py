"""Metric metadata. Senders repeat it endlessly, so the kernel passes on only what was not stored lately."""

import time

import numpy as np
from numpy.typing import NDArray

from promlake.model.batch import MetricMetadata

_TYPES = dict(
    enumerate(["unknown", "counter", "gauge", "histogram", "gaugehistogram", "summary", "info", "stateset"])
)
# 2.0 describes each series, while the metadata API names the family.
_MEMBER_SUFFIXES = {
    "histogram": ("_bucket", "_count", "_sum"),
    "gaugehistogram": ("_bucket", "_gcount", "_gsum"),
    "summary": ("_count", "_sum"),
}
_SLOTS = 1 << 16
# Forgetting lets a description that was replaced come back.
_MEMORY_SECONDS = 60


class KnownMetadata:
    def __init__(self) -> None:
        self._digests = np.zeros(_SLOTS, np.uint64)
        self._cleared_at = time.monotonic()

    def digests(self) -> NDArray[np.uint64]:
        """A table in which each digest has one slot: its remainder by the length."""
        if time.monotonic() - self._cleared_at > _MEMORY_SECONDS:
            self._digests[:] = 0
            self._cleared_at = time.monotonic()
        return self._digests

    def remember(self, digests: NDArray[np.uint64]) -> None:
        self._digests[digests % np.uint64(_SLOTS)] = digests


def family_of(name: str, type_number: int) -> str:
    suffixes = _MEMBER_SUFFIXES.get(_TYPES.get(type_number, "unknown"), ())
    return name.rpartition("_")[0] if name.endswith(suffixes) else name


def read_metadata(
    data: NDArray[np.uint8], rows: NDArray[np.int64], is_v2: bool, max_text_bytes: int
) -> dict[str, MetricMetadata]:
    """The entries that the kernel located. A text is cut at `max_text_bytes`."""
    message = data.data

    def text(start: int, length: int) -> str:
        return str(message[start : start + min(length, max_text_bytes)], "utf-8", "replace")

    entries = {}
    for _, type_number, *spans in rows.tolist():
        name, metric_type = text(*spans[0:2]), _TYPES.get(type_number, "unknown")
        if is_v2:
            name = family_of(name, type_number)
        if name:
            entries[name] = MetricMetadata(metric_type, text(*spans[2:4]), text(*spans[4:6]))
    return entries
