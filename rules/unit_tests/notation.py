"""Prometheus's notation for a series and its values: `metric{a="b"} 1 2+3x4 _ stale {{sum:1 count:2}}x3`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import METRIC_NAME, LabelRows
from promlake.model.matchers import MatchOp
from promlake.model.tables import PAYLOADS, STALE_BITS, Table
from promlake.query.promql.parser import parse_selector

MAX_VALUES = 1_000_000
STALE = float(np.uint64(STALE_BITS).view(np.float64))

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`"""
_METRIC = re.compile(
    rf"(?:(?!(?i:inf|nan)(?:\s|$))[A-Za-z_:][\w:]*)?\s*(?:\{{(?!\{{)(?:{_STRING}|[^}}\"'`])*\}})?"
)
_NUMBER = r"(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:inf|nan)"
_VALUE = rf"\{{\{{[^}}]*\}}\}}|{_NUMBER}"
_ITEM = re.compile(rf"\s*(_|stale|[-+]?(?:{_VALUE}))(?:(?:([-+])({_VALUE}))?x([0-9]+))?(?:\s+#.*|(?=\s|$))")
_FIELD = re.compile(r"(\w+):\s*(\[[^\]]*\]|\S+)")
_CUSTOM_BUCKETS = -53
_UNKNOWN, _GAUGE = 0, 3
_RESET_HINTS = {"unknown": _UNKNOWN, "reset": 1, "not_reset": 2, "gauge": _GAUGE}
_SIDES = ("positive", "negative")


@dataclass(frozen=True)
class Histogram:
    """Buckets map an index to its own count."""

    count: float = 0.0
    sum: float = 0.0
    schema: int = 0
    zero_threshold: float = 0.0
    zero_count: float = 0.0
    positive: Mapping[int, float] = field(default_factory=dict)
    negative: Mapping[int, float] = field(default_factory=dict)
    custom_values: list[float] = field(default_factory=list)
    reset_hint: int = _UNKNOWN

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> Histogram:
        rest = dict(row)
        for side in _SIDES:
            rest[side] = dict(zip(rest.pop(f"{side}_indexes"), rest.pop(f"{side}_counts"), strict=True))
        return cls(**rest)

    def row(self) -> dict[str, Any]:
        """As the table of histograms holds it."""
        row = dict(vars(self))
        for side in _SIDES:
            buckets = dict(sorted(row.pop(side).items()))
            row |= {f"{side}_indexes": list(buckets), f"{side}_counts": list(buckets.values())}
        return row


# None is a gap.
Value = float | Histogram | None


def read_series(line: str) -> tuple[dict[str, str], list[Value]]:
    """The labels, and a value for each step. Raises ValueError or BadInputError."""
    metric = found[0] if (found := _METRIC.match(line)) else ""
    # The braces make a name of any word, also one that PromQL keeps for itself.
    name, brace, rest = metric.partition("{")
    matchers = parse_selector(brace + rest or "{}")
    if any(matcher.op is not MatchOp.EQUAL for matcher in matchers):
        raise ValueError("a series' labels take only =")
    labels = {METRIC_NAME: name.strip()} | {matcher.name: matcher.value for matcher in matchers}
    values: list[Value] = []
    position, end = len(metric), len(line.rstrip())
    while position < end:
        if (item := _ITEM.match(line, position)) is None:
            raise ValueError(
                f"cannot read {line[position:].strip()[:50]!r}; write values like 1 2+3x4 _ stale"
            )
        if len(values) + int(item[4] or 0) > MAX_VALUES:
            raise ValueError(f"a series may have at most {MAX_VALUES:,} values")
        values += _expand(*item.groups())
        position = item.end()
    return {name: value for name, value in labels.items() if value}, values


def _expand(first: str, sign: str, increment: str | None, times: str | None) -> list[Value]:
    if first == "_":
        return [None] * int(times or 1)
    values: list[Value] = [value := _value(first)]
    if increment is None:
        return values * (int(times or 0) + 1)
    step, factor = _value(increment), int(sign + "1")
    for _ in range(int(times or 0)):
        if isinstance(value, Histogram) and isinstance(step, Histogram):
            values.append(value := _add(value, step, factor))
        elif isinstance(value, float) and isinstance(step, float):
            values.append(value := value + factor * step)
        else:
            raise ValueError("a number and a histogram cannot be added")
    return values


def _value(text: str) -> float | Histogram:
    if text.startswith("{{"):
        return _histogram(text[2:-2])
    return STALE if text == "stale" else float(text)


def _histogram(text: str) -> Histogram:
    fields = {name.lower(): value for name, value in _FIELD.findall(text)}

    def numbers(name: str) -> list[float]:
        return [float(number) for number in fields.pop(name, "").strip("[]").split()]

    if (hint := _RESET_HINTS.get(fields.pop("counter_reset_hint", "unknown").lower())) is None:
        raise ValueError(f"counter_reset_hint must be one of: {', '.join(_RESET_HINTS)}")
    histogram = Histogram(
        count=float(fields.pop("count", 0)),
        sum=float(fields.pop("sum", 0)),
        schema=int(fields.pop("schema", 0)),
        zero_threshold=float(fields.pop("z_bucket_w", 0)),
        zero_count=float(fields.pop("z_bucket", 0)),
        positive=dict(enumerate(numbers("buckets"), int(fields.pop("offset", 0)))),
        negative=dict(enumerate(numbers("n_buckets"), int(fields.pop("n_offset", 0)))),
        custom_values=numbers("custom_values"),
        reset_hint=hint,
    )
    if unknown := " ".join([*fields, *_FIELD.sub("", text).split()]):
        raise ValueError(f"a histogram has no {unknown[:100]!r}")
    if not (-4 <= histogram.schema <= 8 or histogram.schema == _CUSTOM_BUCKETS):
        raise ValueError(f"a histogram's schema must be -4 to 8, or {_CUSTOM_BUCKETS}")
    if any(abs(index) >= 2**31 for index in (*histogram.positive, *histogram.negative)):
        raise ValueError("a histogram's offset is too large")
    return histogram


def _add(base: Histogram, step: Histogram, factor: int) -> Histogram:
    """The step may have finer buckets or another zero bucket; the result has the coarser of each."""
    if step.schema < base.schema or step.custom_values != base.custom_values:
        raise ValueError("a histogram's increment needs the same buckets, or finer ones")
    while abs(base.zero_threshold - step.zero_threshold) > 0:
        step = _widen_zero_bucket(step, base.zero_threshold)
        base = _widen_zero_bucket(base, step.zero_threshold)

    def buckets(own: Mapping[int, float], added: Mapping[int, float]) -> dict[int, float]:
        total = dict(own)
        for index, count in added.items():
            coarser = ((index - 1) >> (step.schema - base.schema)) + 1
            total[coarser] = total.get(coarser, 0.0) + factor * count
        return total

    hint = base.reset_hint
    if factor > 0 and step.reset_hint != hint:
        hint = _GAUGE if _GAUGE in (hint, step.reset_hint) else _UNKNOWN
    return replace(
        base,
        count=base.count + factor * step.count,
        sum=base.sum + factor * step.sum,
        zero_count=base.zero_count + factor * step.zero_count,
        positive=buckets(base.positive, step.positive),
        negative=buckets(base.negative, step.negative),
        reset_hint=hint,
    )


def _widen_zero_bucket(histogram: Histogram, threshold: float) -> Histogram:
    """To `threshold`, or further if that lies inside a bucket that is not empty."""
    if threshold <= histogram.zero_threshold:
        return histogram
    kept: dict[str, Any] = {side: {} for side in _SIDES}
    zero_count, width = histogram.zero_count, 2.0**-histogram.schema
    buckets = [(index, side, count) for side in kept for index, count in getattr(histogram, side).items()]
    for index, side, count in sorted(buckets):
        if 2 ** ((index - 1) * width) >= threshold:
            kept[side][index] = count
        elif count:
            zero_count += count
            threshold = max(threshold, 2 ** (index * width))
    return replace(histogram, zero_threshold=threshold, zero_count=zero_count, **kept)


def batch_of(series: Sequence[tuple[Mapping[str, str], Iterable[tuple[int, Value]]]]) -> WriteBatch:
    """Of labels, each with times and values. It runs Python for each sample, so it is only for tests."""
    by_table: dict[Table, list[tuple[int, int, Any]]] = {}
    for position, (_, samples) in enumerate(series):
        for time_ms, value in samples:
            if isinstance(value, Histogram):
                by_table.setdefault(Table.HISTOGRAMS, []).append((position, time_ms, value.row()))
            elif value is not None:
                by_table.setdefault(Table.SAMPLES, []).append((position, time_ms, value))
    points = {}
    for table, entries in by_table.items():
        positions, times_ms, values = map(list, zip(*entries, strict=True))
        is_float = table is Table.SAMPLES
        payload = (
            np.array(values, np.float64) if is_float else pa.RecordBatch.from_pylist(values, PAYLOADS[table])
        )
        points[table] = Points(np.array(positions, np.int32), np.array(times_ms, np.int64), payload)
    rows = LabelRows.from_dicts(labels for labels, _ in series)
    return WriteBatch(fingerprints_of(rows), rows.take, points)
