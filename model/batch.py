"""What a writer hands to the store, and what it hears back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .labels import LabelRows
from .tables import Table

_SUFFIXES = {
    "counter": ("_total", "_created"),
    "histogram": ("_bucket", "_count", "_sum", "_created"),
    "gaugehistogram": ("_bucket", "_gcount", "_gsum"),
    "summary": ("_count", "_sum", "_created"),
    "info": ("_info",),
}


class MetricMetadata(NamedTuple):
    type: str
    help: str
    unit: str

    def metrics(self, family: str) -> list[str]:
        """The names that the series of a family of this type can have."""
        return [family, *(family + suffix for suffix in _SUFFIXES.get(self.type, ()))]


@dataclass(frozen=True, slots=True)
class Points:
    """Rows for one table, in arrival order. `series` holds positions among the batch's series.

    For samples, `payload` is the float64 values. For the other tables it is a record batch with the
    schema in `tables.PAYLOADS`, without nulls. A stale marker is always a sample, also for a histogram.
    """

    series: NDArray[np.int32]
    ts_ms: NDArray[np.int64]
    payload: NDArray[np.float64] | pa.RecordBatch

    def __len__(self) -> int:
        return len(self.series)


@dataclass(frozen=True, slots=True)
class WriteBatch:
    """One request. A series may be listed more than once, and one without points is ignored.

    `fingerprints` has a row of two 64-bit halves for each series. The store calls `labels_of` with
    rising positions, and only for series that it does not know or must refuse.
    """

    fingerprints: NDArray[np.uint64]
    labels_of: Callable[[NDArray[np.int64]], LabelRows]
    points: Mapping[Table, Points]
    metadata: Mapping[str, MetricMetadata] = field(default_factory=dict)


class Refusal(NamedTuple):
    """Points refused for one reason. `message` names one such series, the cause and the remedy."""

    reason: str
    points: int
    message: str
    metric: str = ""

    @property
    def line(self) -> str:
        return f"refused {self.points}: {self.message}"


@dataclass(slots=True)
class WriteResult:
    """`written` counts the points that are now durable, repeats included.

    `collisions` are points that were left out because their series has another value at that time.
    `over_limit` holds the positions of the series that a limit on active series kept out.
    """

    written: dict[Table, int] = field(default_factory=lambda: dict.fromkeys(Table, 0))
    refusals: list[Refusal] = field(default_factory=list)
    collisions: list[Refusal] = field(default_factory=list)
    over_limit: list[NDArray[np.int32]] = field(default_factory=list)
