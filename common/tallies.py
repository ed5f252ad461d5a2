"""Durations counted in plain numbers, for paths on which prometheus-client's calls and locks would show."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Durations:
    """Its owner keeps two threads from adding at once."""

    __slots__ = ("_bounds_seconds", "_counts", "_seconds")

    def __init__(self, bounds_seconds: Sequence[float]) -> None:
        self._bounds_seconds = bounds_seconds
        self._counts = [0] * (len(bounds_seconds) + 1)
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds_seconds, seconds)] += 1
        self._seconds += seconds

    def export(self, family: HistogramMetricFamily, labels: Iterable[str]) -> None:
        bounds = [*map(floatToGoString, self._bounds_seconds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family.add_metric(list(labels), buckets, self._seconds)
