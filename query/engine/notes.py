"""The warnings and infos that come with an answer, in Prometheus's words."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of
from promlake.common.numbers import format_general
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.query.promql.literals import quote
from promlake.query.promql.nodes import Expr, Subquery, unwrap

_WARNING = "PromQL warning: "
_INFO = "PromQL info: "
MOST_SHOWN = 10

# Each of these is followed by a metric's name.
MIXED_TYPES = _WARNING + "encountered a mix of histograms and floats for metric name"
MIXED_SCHEMAS = (
    _WARNING
    + "vector contains a mix of histograms with exponential and custom buckets schemas for metric name"
)
NOT_A_COUNTER = _WARNING + "this native histogram metric is not a counter:"
NOT_A_GAUGE = _WARNING + "this native histogram metric is not a gauge:"
MAYBE_NOT_A_COUNTER = (
    _INFO + "metric might not be a counter, name does not end in _total/_sum/_count/_bucket:"
)
HISTOGRAMS_IGNORED = (
    _INFO + "ignored histograms in a range containing both floats and histograms for metric name"
)
# These name the metric only if it has a name.
_IF_NAMED = "{for metric name}"
MIXED_CLASSIC_AND_NATIVE = _WARNING + "vector contains a mix of classic and native histograms" + _IF_NAMED
QUANTILE_IS_NAN = _INFO + "input to histogram_quantile has NaN observations, result is NaN" + _IF_NAMED
QUANTILE_IS_SKEWED = (
    _INFO + "input to histogram_quantile has NaN observations, result is skewed higher" + _IF_NAMED
)
FRACTION_EXCLUDES_NAN = (
    _INFO
    + "input to histogram_fraction has NaN observations, which are excluded from all fractions"
    + _IF_NAMED
)
_FORCED_MONOTONIC = _INFO + (
    "input to histogram_quantile needed to be fixed for monotonicity (see "
    f"https://prometheus.io/docs/prometheus/latest/querying/functions/#histogram_quantile){_IF_NAMED}"
)


class Repairs(NamedTuple):
    """Of classic histograms whose counts fell from one bucket to the next."""

    samples: int
    lowest_bound: float
    highest_bound: float
    largest_fall: float
    first_ms: int
    last_ms: int

    def __or__(self, other: "Repairs") -> "Repairs":
        return Repairs(
            self.samples + other.samples,
            min(self.lowest_bound, other.lowest_bound),
            max(self.highest_bound, other.highest_bound),
            max(self.largest_fall, other.largest_fall),
            min(self.first_ms, other.first_ms),
            max(self.last_ms, other.last_ms),
        )

    def __str__(self) -> str:
        bounds = " to ".join(map(format_general, (self.lowest_bound, self.highest_bound)))
        times = " to ".join(f"{np.datetime64(ms // 1000, 's')}Z" for ms in (self.first_ms, self.last_ms))
        fall = f"{self.largest_fall:.2g}".replace("inf", "+Inf")
        return f", from buckets {bounds}, with a max diff of {fall}, over {self.samples} samples from {times}"


def _named(message: str, name: str) -> str:
    if not message.endswith(_IF_NAMED):
        return f"{message} {quote(name)}"
    return message.removesuffix(_IF_NAMED) + (f" for metric name {quote(name)}" if name else "")


class Notes:
    """Any thread may add. A message is kept once, with the last place in the query that caused it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._positions: dict[str, tuple[int, int]] = {}
        self._repairs: dict[str, Repairs] = {}

    @property
    def positions(self) -> dict[str, tuple[int, int]]:
        """Every message so far, for `merge` in another process."""
        with self._lock:
            return dict(self._positions)

    def merge(self, positions: dict[str, tuple[int, int]]) -> None:
        with self._lock:
            for message, position in positions.items():
                self._positions[message] = max(self._positions.get(message, position), position)

    def about_metrics(self, message: str, labels: LabelTable, rows: NDArray[np.int64], where: Expr) -> None:
        """Once for each metric name among these rows."""
        if len(rows):
            column = labels.column(METRIC_NAME)
            for name in column.values.take(arrow_of(np.unique(column.codes[rows]))).to_pylist():
                self.about_metric(message, name, where)

    def about_metric(self, message: str, name: str, where: Expr) -> None:
        work.checkpoint()
        self._add(_named(message, name), where)

    def forced_monotonic(self, name: str, repairs: Repairs, where: Expr) -> None:
        self.about_metric(_FORCED_MONOTONIC, name, where)
        message = _named(_FORCED_MONOTONIC, name)
        with self._lock:
            self._repairs[message] = self._repairs[message] | repairs if message in self._repairs else repairs

    def check_quantiles(self, quantiles: NDArray[np.float64], where: Expr) -> None:
        for value in np.unique(quantiles[~((quantiles >= 0) & (quantiles <= 1))]).tolist():
            self._add(
                f"{_WARNING}quantile value should be between 0 and 1, got {format_general(value)}", where
            )

    def check_extreme_quantiles(self, quantiles: NDArray[np.float64], where: Expr) -> None:
        """Aggregations report only NaN if there is one, else the lowest and the highest."""
        self.check_quantiles(np.array([quantiles.min(), quantiles.max()]), where)

    def capped_ratio(self, ratio: float, where: Expr) -> None:
        self._add(
            f"{_WARNING}ratio value should be between -1 and 1, "
            f"got {format_general(ratio)}, capping to {1 if ratio > 0 else -1}",
            where,
        )

    def bad_bucket_label(self, value: str, name: str, where: Expr) -> None:
        message = f'bucket label "le" is missing or has a malformed value of {quote(value)}'
        self.about_metric(_WARNING + message + _IF_NAMED, name, where)

    def mixed_aggregation(self, where: Expr) -> None:
        self._add(_WARNING + "encountered a mix of histograms and floats for aggregation", where)

    def histogram_not_aggregated(self, aggregation: str, where: Expr) -> None:
        self._add(f"{_INFO}ignored histogram in {aggregation} aggregation", where)

    def incompatible_types(self, left: str, operator: str, right: str, where: Expr) -> None:
        message = f'incompatible sample types encountered for binary operator "{operator}"'
        self._add(f"{_INFO}{message}: {left} {operator} {right}", where)

    def incompatible_layouts(self, operator: str, where: Expr) -> None:
        self._add(f"{_WARNING}incompatible bucket layout encountered for binary operator {operator}", where)

    def conflicting_resets(self, operation: str, where: Expr) -> None:
        self._add(f"{_WARNING}conflicting counter resets during histogram {operation}", where)

    def reconciled_buckets(self, operations: list[str], where: Expr) -> None:
        for operation in operations:
            self._add(f"{_INFO}mismatched custom buckets were reconciled during {operation}", where)

    def sorted_range(self, where: Expr) -> None:
        message = "sort is ineffective for range queries since results are always ordered by labels"
        self._add(_WARNING + message, where)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._listed(_WARNING, "warning") if self._positions else ()

    @property
    def infos(self) -> tuple[str, ...]:
        return self._listed(_INFO, "info") if self._positions else ()

    def _add(self, message: str, where: Expr) -> None:
        where = unwrap(where)
        # Prometheus loses a subquery's position.
        position = (1, 1) if isinstance(where, Subquery) else where.position
        self.merge({message: position})

    def _listed(self, prefix: str, kind: str) -> tuple[str, ...]:
        messages = sorted(message for message in self._positions if message.startswith(prefix))
        listed = [
            "{}{} ({}:{})".format(text, self._repairs.get(text, ""), *self._positions[text])
            for text in messages[:MOST_SHOWN]
        ]
        if len(messages) > MOST_SHOWN:
            listed.append(f"{len(messages) - MOST_SHOWN} more {kind} annotations omitted")
        return tuple(listed)
