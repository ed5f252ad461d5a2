"""When an answer counts as the one that a script expects."""

import math
import re
import sys
from unittest.mock import ANY

from promlake.rules.unit_tests.notation import Histogram, read_series

# As in Prometheus's own runner: relative to the sum of the two magnitudes.
TOLERANCE = 1e-6
# What the API adds to a message, and scripts leave out.
_DETAILS = re.compile(r"(?:, from buckets .*)? \([0-9]+:[0-9]+\)$")
_UNKNOWN = "hint:unknown"


class Near:
    """A number that equals those within the tolerance. NaN equals NaN."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return repr(self.value)

    def __eq__(self, other):
        if not isinstance(other, float):
            return False
        if not (math.isfinite(self.value) and math.isfinite(other)):
            return repr(self.value) == repr(other)
        scale = min(abs(self.value) + abs(other), sys.float_info.max)
        return abs(self.value - other) < TOLERANCE * max(scale, sys.float_info.min)


def expected_answer(case):
    """Each series' labels, in the script's order, with its value at each time."""
    answer = {}
    for line in case.result_lines:
        labels, values = read_series(line)
        # An unknown hint is the default, so reading it as another shows where it was spelled out.
        hinted = read_series(line.replace(_UNKNOWN, "hint:gauge"))[1] if _UNKNOWN in line else values
        points = {
            case.times_ms[i]: _expected_value(value, hinted[i])
            for i, value in enumerate(values)
            if value is not None
        }
        if points:
            answer[_key(labels)] = points
    return answer


def _expected_value(value, hinted):
    if not isinstance(value, Histogram):
        return Near(value)
    return _histogram(value.row(), Near) | {"reset_hint": value.reset_hint if hinted.reset_hint else ANY}


def actual_answer(series, moved_times=None):
    """In the form of `expected_answer`. With `moved_times`, only those times, each under its new value."""
    answer = {}
    for labels, floats, histograms in series:
        points = dict(floats) | {time_ms: _histogram(row, float) for time_ms, row in histograms}
        assert len(points) == len(floats) + len(histograms), f"{labels} has two points at one time"
        if moved_times is not None:
            points = {new: points[old] for old, new in moved_times.items() if old in points}
        if points:
            assert _key(labels) not in answer, f"{labels} is in the answer twice"
            answer[_key(labels)] = points
    return answer


def _key(labels):
    return tuple(sorted(labels.items()))


def _histogram(row, number):
    """Empty buckets make no difference."""
    compared = {name: number(row[name]) for name in ("count", "sum", "zero_count")}
    for side in ("positive", "negative"):
        buckets = zip(row[f"{side}_indexes"], row[f"{side}_counts"], strict=True)
        compared[side] = {index: number(count) for index, count in buckets if count != 0}
    return compared | {
        name: row[name] for name in ("schema", "zero_threshold", "custom_values", "reset_hint")
    }


def annotation_problems(expectations, kind, annotations):
    """`kind` is "warn" or "info"."""
    messages = [_DETAILS.sub("", annotation) for annotation in annotations]
    if f"no_{kind}" in expectations:
        return [f"unexpected: {message}" for message in messages]
    if kind in expectations and not messages:
        return [f"missing: any {kind}"]
    if not (patterns := expectations.get(kind)):
        return []
    return [f"missing: {p}" for p in patterns if not any(re.search(p, m) for m in messages)] + [
        f"unexpected: {m}" for m in messages if not any(re.search(p, m) for p in patterns)
    ]
