"""Many native histograms in a few arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, expand_ranges, numpy_of, offsets_of
from promlake.model.tables import PAYLOADS, Table
from promlake.query.engine.cells import Cells, histogram_numbers, holds_histogram

CUSTOM_SCHEMA = -53
# The columns of `Histograms.totals`.
COUNT, SUM, ZERO_COUNT, ZERO_THRESHOLD = range(4)
# A positive bucket's key is its index plus this, and a negative one's is minus that: keys rise with values.
KEY_BIAS = 1 << 32

# Hints say whether a counter was reset since the sample before. They are bits, so that a sum has its terms'.
STORED_HINTS = UNKNOWN, RESET, NOT_RESET, GAUGE = 1, 2, 4, 8

_TOTAL_NAMES = ("count", "sum", "zero_count", "zero_threshold")


class Histograms(NamedTuple):
    """Histogram `i` has the buckets `offsets[i]:offsets[i + 1]`, by rising key. Bounds are alike."""

    totals: NDArray[np.float64]
    schemas: NDArray[np.int32]
    hints: NDArray[np.int8]
    offsets: NDArray[np.int64]
    keys: NDArray[np.int64]
    counts: NDArray[np.float64]
    bound_offsets: NDArray[np.int64]
    bounds: NDArray[np.float64]

    @property
    def size(self) -> int:
        return len(self.schemas)

    @property
    def size_bytes(self) -> int:
        return sum(column.nbytes for column in self)

    @property
    def is_gauge(self) -> NDArray[np.bool_]:
        return self.hints & GAUGE > 0

    @property
    def is_custom(self) -> NDArray[np.bool_]:
        return self.schemas == CUSTOM_SCHEMA

    def as_gauges(self, wanted: Any = True) -> Histograms:
        return self._replace(hints=np.where(wanted, np.int8(GAUGE), self.hints))

    @classmethod
    def from_payload(cls, payload: pa.RecordBatch) -> Histograms:
        """From stored rows. As in Prometheus, resets are found by comparison: only the gauge hint is kept."""

        def flat(name: str, dtype: Any) -> NDArray[Any]:
            return numpy_of(payload[name].flatten(), dtype)

        def lengths(name: str) -> NDArray[np.int32]:
            return np.diff(numpy_of(payload[name].offsets, np.int32))

        negatives, positives = lengths("negative_counts"), lengths("positive_counts")
        totals = np.column_stack([numpy_of(payload[name], np.float64) for name in _TOTAL_NAMES])
        schemas = numpy_of(payload["schema"], np.int32)
        totals[schemas == CUSTOM_SCHEMA, ZERO_THRESHOLD] = 0
        offsets = offsets_of(negatives + positives)
        keys, counts = np.empty(offsets[-1], np.int64), np.empty(offsets[-1])
        below, above = _places_by_sign(offsets, negatives)
        keys[below] = -(flat("negative_indexes", np.int32).astype(np.int64) + KEY_BIAS)
        keys[above] = flat("positive_indexes", np.int32).astype(np.int64) + KEY_BIAS
        counts[below] = flat("negative_counts", np.float64)
        counts[above] = flat("positive_counts", np.float64)
        is_gauge = numpy_of(payload["reset_hint"], np.int8) == STORED_HINTS.index(GAUGE)
        return cls(
            totals,
            schemas,
            np.where(is_gauge, np.int8(GAUGE), np.int8(UNKNOWN)),
            offsets,
            keys,
            counts,
            offsets_of(lengths("custom_values")),
            flat("custom_values", np.float64),
        )

    def to_payload(self) -> pa.RecordBatch:
        """As rows of the stored table. A hint about resets would not hold for another series."""

        def lists(lengths: NDArray[Any], values: NDArray[Any]) -> pa.ListArray:
            return pa.ListArray.from_arrays(arrow_of(offsets_of(lengths).astype(np.int32)), arrow_of(values))

        negatives = np.diff(offsets_of(self.keys < 0)[self.offsets])
        positives = np.diff(self.offsets) - negatives
        below, above = _places_by_sign(self.offsets, negatives)
        indexes = (np.abs(self.keys) - KEY_BIAS).astype(np.int32)
        columns = {
            **{name: arrow_of(self.totals[:, number]) for number, name in enumerate(_TOTAL_NAMES)},
            "schema": arrow_of(self.schemas),
            "positive_indexes": lists(positives, indexes[above]),
            "positive_counts": lists(positives, self.counts[above]),
            "negative_indexes": lists(negatives, indexes[below]),
            "negative_counts": lists(negatives, self.counts[below]),
            "custom_values": lists(np.diff(self.bound_offsets), self.bounds),
            "reset_hint": arrow_of(self.is_gauge * np.int8(STORED_HINTS.index(GAUGE))),
        }
        schema = PAYLOADS[Table.HISTOGRAMS]
        return pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)

    @classmethod
    def concatenate(cls, tables: Sequence[Histograms]) -> Histograms:
        if len(tables) == 1:
            return tables[0]
        return cls._make(
            offsets_of(np.concatenate([np.diff(column) for column in columns]))
            if name.endswith("offsets")
            else np.concatenate(columns)
            for name, columns in zip(cls._fields, zip(*tables, strict=True), strict=True)
        )

    def take(self, numbers: NDArray[Any]) -> Histograms:
        lengths = self.offsets[numbers + 1] - self.offsets[numbers]
        buckets = expand_ranges(self.offsets[numbers], lengths)
        bound_lengths = self.bound_offsets[numbers + 1] - self.bound_offsets[numbers]
        return Histograms(
            self.totals[numbers],
            self.schemas[numbers],
            self.hints[numbers],
            offsets_of(lengths),
            self.keys[buckets],
            self.counts[buckets],
            offsets_of(bound_lengths),
            self.bounds[expand_ranges(self.bound_offsets[numbers], bound_lengths)],
        )

    def of_cells(self, cells: Cells) -> Histograms:
        """The histograms that some of these cells hold, in order."""
        return self.take(histogram_numbers(cells[holds_histogram(cells)]))

    def compacted(self) -> Histograms:
        return self.keep_buckets(self.counts != 0)

    def keep_buckets(self, wanted: NDArray[np.bool_]) -> Histograms:
        if wanted.all():
            return self
        return self._replace(
            offsets=offsets_of(wanted)[self.offsets], keys=self.keys[wanted], counts=self.counts[wanted]
        )

    def owners(self) -> NDArray[np.int64]:
        """For each bucket, the number of its histogram."""
        return np.repeat(np.arange(self.size), np.diff(self.offsets))


def _places_by_sign(
    offsets: NDArray[np.int64], negatives: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the negative and the positive buckets are, each by rising index."""
    middles = offsets[:-1] + negatives
    return -expand_ranges(1 - middles, negatives), expand_ranges(middles, offsets[1:] - middles)
