"""From one data point to its series. Each is given as its own label, if it has one, and its sample."""

import base64
import functools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from promlake.common.numbers import format_number

from . import wire
from .names import text_of

NS_PER_MS = 1_000_000
_NO_VALUE = otlp.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
_MAX_EXEMPLAR_CHARACTERS = 128
# Prometheus gives this to every exponential histogram.
_DEFAULT_ZERO_THRESHOLD = 1e-128

# The suffix of a series' name, and its fields other than the point's labels.
Series = tuple[str, bytes]


class InvalidPointError(ValueError):
    """Its message names the cause and the remedy."""


def number(point: otlp.NumberDataPoint, time_ms: int) -> list[Series]:
    kind = point.WhichOneof("value")
    if kind is None and not point.flags & _NO_VALUE:
        raise InvalidPointError("a data point has no value; give it one, or the flag for no recorded value")
    sample = _sample(point, time_ms, getattr(point, kind or "as_int"))
    return [("", sample + _exemplars(point.exemplars, time_ms))]


def summary(point: otlp.SummaryDataPoint, time_ms: int) -> Iterator[Series]:
    yield "_sum", _sample(point, time_ms, point.sum)
    yield "_count", _sample(point, time_ms, point.count)
    for quantile in point.quantile_values:
        yield "", _bound_label("quantile", quantile.quantile) + _sample(point, time_ms, quantile.value)


def histogram(point: otlp.HistogramDataPoint, time_ms: int) -> Iterator[Series]:
    bounds = list(point.explicit_bounds)[: len(point.bucket_counts)]
    if bounds and bounds[-1] == float("inf"):
        bounds.pop()
    exemplars = [b""] * (len(bounds) + 1)
    for exemplar in point.exemplars:
        exemplars[bisect_left(bounds, _value_of(exemplar))] += _exemplar(exemplar, time_ms)
    if point.HasField("sum"):
        yield "_sum", _sample(point, time_ms, point.sum)
    yield "_count", _sample(point, time_ms, point.count)
    for bound, count, examples in zip(bounds, accumulate(point.bucket_counts), exemplars, strict=False):
        yield "_bucket", _bound_label("le", bound) + _sample(point, time_ms, count) + examples
    yield "_bucket", _bound_label("le", float("inf")) + _sample(point, time_ms, point.count) + exemplars[-1]


def exponential_histogram(point: otlp.ExponentialHistogramDataPoint, time_ms: int) -> Iterator[Series]:
    if point.flags & _NO_VALUE:
        yield "", _sample(point, time_ms, 0)
        return
    positive, negative = list(point.positive.bucket_counts), list(point.negative.bucket_counts)
    uncounted = point.count - point.zero_count - sum(positive) - sum(negative)
    # An observed NaN is counted but falls in no bucket.
    if uncounted < 0 or (uncounted and point.sum == point.sum):
        raise InvalidPointError("an exponential histogram's buckets must add up to its count; fix the sender")
    # A bucket is numbered by its lower bound in OTLP, and by its upper bound in Prometheus.
    sides = wire.buckets(False, point.negative.offset + 1, negative)
    sides += wire.buckets(True, point.positive.offset + 1, positive)
    threshold = point.zero_threshold or _DEFAULT_ZERO_THRESHOLD
    fields = wire.histogram(point.count, point.sum, point.scale, threshold, point.zero_count, sides, time_ms)
    yield "", fields + _exemplars(point.exemplars, time_ms)


Point = (
    otlp.NumberDataPoint
    | otlp.SummaryDataPoint
    | otlp.HistogramDataPoint
    | otlp.ExponentialHistogramDataPoint
)


def _sample(point: Point, time_ms: int, value: float) -> bytes:
    return wire.sample_at(time_ms) + (wire.STALE if point.flags & _NO_VALUE else wire.double(value))


@functools.lru_cache(maxsize=1024)
def _bound_label(name: str, bound: float) -> bytes:
    return wire.label(name, format_number(bound + 0.0))


def _exemplars(exemplars: Sequence[otlp.Exemplar], time_ms: int) -> bytes:
    return b"".join([_exemplar(exemplar, time_ms) for exemplar in exemplars]) if exemplars else b""


def _exemplar(exemplar: otlp.Exemplar, point_ms: int) -> bytes:
    """Its attributes are left out if they would make it too long."""
    ids = {"trace_id": _id_text(exemplar.trace_id, 16), "span_id": _id_text(exemplar.span_id, 8)}
    ids = {name: text for name, text in ids.items() if text.strip("0")}
    labels = {attribute.key: text_of(attribute.value) for attribute in exemplar.filtered_attributes} | ids
    fits = sum(len(name) + len(text) for name, text in labels.items()) <= _MAX_EXEMPLAR_CHARACTERS
    time_ms = exemplar.time_unix_nano // NS_PER_MS or point_ms
    return wire.exemplar(labels if fits else ids, _value_of(exemplar), time_ms)


def _value_of(exemplar: otlp.Exemplar) -> float:
    return exemplar.as_double if exemplar.HasField("as_double") else exemplar.as_int


def _id_text(content: bytes, size_bytes: int) -> str:
    """OTLP's JSON has ids in hexadecimal, which protobuf's parser takes for base64."""
    return content.hex() if len(content) == size_bytes else base64.b64encode(content).decode().lower()
