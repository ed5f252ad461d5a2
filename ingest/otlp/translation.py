"""From an OTLP request to remote-write bodies, as Prometheus translates by default."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from promlake.common.units import DAY_MS

from . import points, wire
from .names import InvalidNameError, labels_of, metric_name, text_of, unit_suffixes

_SERVICE = ("service.namespace", "service.name", "service.instance.id")
# Half of the lookback, so that a join finds `target_info` at any time.
_TARGET_INFO_INTERVAL_MS = 150_000
_COUNTER, _GAUGE, _HISTOGRAM, _SUMMARY = 1, 2, 3, 5
_NOT_CUMULATIVE = (
    "sums and histograms must have cumulative temporality, not delta. In an SDK, set "
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=cumulative; in a collector, add the deltatocumulative "
    "processor"
)


class _Kind(NamedTuple):
    series_of: Callable[[Any, int], Iterable[points.Series]]
    type_number: int
    has_temporality: bool
    # The label that tells a point's series apart.
    own_label: str = ""


_KINDS = {
    "gauge": _Kind(points.number, _GAUGE, False),
    "sum": _Kind(points.number, _GAUGE, True),
    "summary": _Kind(points.summary, _SUMMARY, False, "quantile"),
    "histogram": _Kind(points.histogram, _HISTOGRAM, True, "le"),
    "exponential_histogram": _Kind(points.exponential_histogram, _HISTOGRAM, True),
}


class _Resource:
    """Raises InvalidNameError."""

    def __init__(self, attributes: Collection[KeyValue], promoted: Collection[str]) -> None:
        service = {one.key: text_of(one.value) for one in attributes if one.key in _SERVICE}
        namespace, name, instance = map(service.get, _SERVICE)
        job = name if name is None or namespace is None else f"{namespace}/{name}"
        self._identity = {label: text for label, text in (("job", job), ("instance", instance)) if text}
        self._promoted = labels_of(one for one in attributes if one.key in promoted)
        self._description = labels_of(one for one in attributes if one.key not in _SERVICE)
        self._known: dict[tuple[str | bytes, ...], bytes] = {}
        self.times_ms: set[int] = set()

    def labels_for(self, point: points.Point, own_label: str) -> bytes:
        """A resource's metrics mostly share their attributes."""
        key: tuple[str | bytes, ...] = (
            own_label,
            *[attribute.SerializeToString() for attribute in point.attributes],
        )
        if (known := self._known.get(key)) is None:
            given = {name: text for name, text in labels_of(point.attributes).items() if text}
            labels = self._promoted | given | self._identity
            labels.pop(own_label, None)
            known = self._known[key] = wire.labels(labels)
        return known

    def target_info(self) -> Iterator[bytes]:
        """Its samples, from the time of the first point to that of the last."""
        named = self._description | self._identity
        if not (self._description and self.times_ms and named.keys() & {"job", "instance"}):
            return
        first_ms, last_ms = min(self.times_ms), max(self.times_ms)
        times_ms: Collection[int] = range(first_ms, last_ms, _TARGET_INFO_INTERVAL_MS)
        if last_ms - first_ms > DAY_MS:  # One wrong clock must not make years of samples.
            times_ms = {
                time_ms - (time_ms - first_ms) % _TARGET_INFO_INTERVAL_MS for time_ms in self.times_ms
            }
        labels = wire.labels(named | {"__name__": "target_info"})
        for time_ms in sorted({*times_ms, last_ms}):
            yield labels + wire.sample_at(time_ms) + wire.double(1)


class Translation:
    """`refusals` has, for each cause: the reason, the count of data points, the message and the metric."""

    def __init__(self, bodies: wire.Bodies, promoted_attributes: Collection[str]) -> None:
        self.points = 0
        self.refusals: dict[str, tuple[str, int, str, str]] = {}
        self._bodies = bodies
        self._promoted = frozenset(promoted_attributes)
        self._described: set[str] = set()
        self._target_infos: list[Iterator[bytes]] = []

    def add(self, group: otlp.ResourceMetrics) -> None:
        metrics = [metric for scope in group.scope_metrics for metric in scope.metrics if _count_of(metric)]
        self.points += sum(map(_count_of, metrics))
        try:
            resource = _Resource(group.resource.attributes, self._promoted)
        except InvalidNameError as error:
            for metric in metrics:
                self._refuse("invalid_labels", str(error), metric, _count_of(metric))
            return
        for metric in metrics:
            self._add_metric(metric, resource)
        self._target_infos.append(resource.target_info())

    def add_target_info(self) -> None:
        """Last, and apart from the data points: whether it is stored says nothing about them."""
        for fields in itertools.chain.from_iterable(self._target_infos):
            self._describe(_GAUGE, "target_info", "Target metadata", "")
            self._bodies.add_series(fields)

    def _add_metric(self, metric: otlp.Metric, resource: _Resource) -> None:
        kind_name = str(metric.WhichOneof("data"))
        kind, data = _KINDS[kind_name], getattr(metric, kind_name)
        if kind.has_temporality and data.aggregation_temporality != otlp.AGGREGATION_TEMPORALITY_CUMULATIVE:
            self._refuse("delta_temporality", _NOT_CUMULATIVE, metric, len(data.data_points))
            return
        is_counter = metric.sum.is_monotonic
        try:
            name = metric_name(metric.name, metric.unit, is_counter, kind_name == "gauge")
        except InvalidNameError as error:
            self._refuse("invalid_labels", str(error), metric, len(data.data_points))
            return
        self._describe(_COUNTER if is_counter else kind.type_number, name, metric.description, metric.unit)
        names = {
            suffix: wire.label("__name__", name + suffix) for suffix in ("", "_sum", "_count", "_bucket")
        }
        for point in data.data_points:
            try:
                labels, time_ms = (
                    resource.labels_for(point, kind.own_label),
                    point.time_unix_nano // points.NS_PER_MS,
                )
                for suffix, fields in kind.series_of(point, time_ms):
                    self._bodies.add_series(names[suffix] + labels + fields)
                resource.times_ms.add(time_ms)
            except InvalidNameError as error:
                self._refuse("invalid_labels", str(error), metric, 1)
            except points.InvalidPointError as error:
                self._refuse("invalid_point", str(error), metric, 1)

    def _describe(self, type_number: int, name: str, description: str, unit: str) -> None:
        if name not in self._described:
            self._described.add(name)
            self._bodies.add_metadata(type_number, name, description, "_".join(unit_suffixes(unit)))

    def _refuse(self, reason: str, cause: str, metric: otlp.Metric, count: int) -> None:
        name = metric.name[:200]
        _, earlier, message, name = self.refusals.get(reason, (reason, 0, f"{cause}: {name!r}", name))
        self.refusals[reason] = (reason, earlier + count, message, name)


def _count_of(metric: otlp.Metric) -> int:
    kind_name = metric.WhichOneof("data")
    return len(getattr(metric, kind_name).data_points) if kind_name else 0
