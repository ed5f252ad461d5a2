"""When an answer counts as the one that a script expects."""

import math
import re
import sys

from promlake.rules.unit_tests.notation import Histogram, read_series

# As in Prometheus's own runner: relative to the sum of the two magnitudes.
TOLERANCE = 1e-6
_POSITION = re.compile(r" \([0-9]+:[0-9]+\)$")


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
    for labels, values in map(read_series, case.result_lines):
        points = {
            case.start_ms + i * case.step_ms: (
                _histogram(value.row(), Near) if isinstance(value, Histogram) else Near(value)
            )
            for i, value in enumerate(values)
            if value is not None
        }
        assert case.step_ms or len(values) == 1, "an instant query expects one value for each series"
        if points:
            answer[_key(labels)] = points
    return answer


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
    """Empty buckets and the reset hint make no difference."""
    compared = {name: number(row[name]) for name in ("count", "sum", "zero_count")}
    for side in ("positive", "negative"):
        buckets = zip(row[f"{side}_indexes"], row[f"{side}_counts"], strict=True)
        compared[side] = {index: number(count) for index, count in buckets if count != 0}
    return compared | {name: row[name] for name in ("schema", "zero_threshold", "custom_values")}


def annotation_problems(expectations, kind, annotations):
    """`kind` is "warn" or "info". Scripts give messages without their position in the query."""
    messages = [_POSITION.sub("", annotation) for annotation in annotations]
    if f"no_{kind}" in expectations:
        return [f"unexpected: {message}" for message in messages]
    if kind in expectations and not messages:
        return [f"missing: any {kind}"]
    if not (patterns := expectations.get(kind)):
        return []
    return [f"missing: {p}" for p in patterns if not any(re.search(p, m) for m in messages)] + [
        f"unexpected: {m}" for m in messages if not any(re.search(p, m) for p in patterns)
    ]
