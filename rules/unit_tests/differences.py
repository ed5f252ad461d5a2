"""Compares what a test expects with what came, and words the difference."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from promlake.common.numbers import format_number
from promlake.model.labels import METRIC_NAME
from promlake.query.engine.result import ResultSeries
from promlake.query.promql.literals import quote
from promlake.rules.alerts import Alert

from .cases import AlertCase, Labels, QueryCase
from .notation import Histogram


def alert_differences(case: AlertCase, alerts: list[Alert]) -> list[str]:
    """`alerts` are all of that name, so that the pending ones can explain a missing one."""

    def text(labels: Labels, annotations: Labels) -> str:
        return f"{_labels_text(labels)}\n              annotations {_labels_text(annotations)}"

    firing = [text(alert.labels, alert.annotations) for alert in alerts if alert.state == "firing"]
    pending = [f"pending:    {_labels_text(alert.labels)}" for alert in alerts if alert.state == "pending"]
    lines = _differences((text(*each) for each in case.expected), firing)
    return lines and lines + pending


def sample_differences(case: QueryCase, result: list[ResultSeries], is_fuzzy: bool) -> list[str]:
    """With `is_fuzzy`, a number may be off in its last bit."""
    found = {
        _labels_text(labels): floats[0][1] if floats else Histogram.of_row(histograms[0][1])
        for labels, floats, histograms in result
    }
    expected = []
    for labels, value in case.expected:
        actual = found.get(name := _labels_text(labels), value)
        if isinstance(value, Histogram):
            expected.append(f"{name} {_value_text(value)}")
        elif math.isnan(value):
            expected.append(f"{name} NaN, which equals nothing; test `x != bool x` instead")
        else:
            is_near = is_fuzzy and isinstance(actual, float) and math.nextafter(value, actual) == actual
            expected.append(f"{name} {_value_text(actual if is_near else value)}")
    return _differences(expected, (f"{name} {_value_text(value)}" for name, value in found.items()))


def _differences(expected: Iterable[str], actual: Iterable[str]) -> list[str]:
    wanted, found = Counter(expected), Counter(actual)
    lines = [(text, "missing:   ") for text in (wanted - found).elements()]
    lines += [(text, "unexpected:") for text in (found - wanted).elements()]
    # By series, so that the two sides of one are neighbours.
    return [f"{side} {text}" for text, side in sorted(lines, key=lambda line: line[0].partition("}")[0])]


def _labels_text(labels: Mapping[str, str]) -> str:
    pairs = (f"{name}={quote(value)}" for name, value in sorted(labels.items()) if name != METRIC_NAME)
    return labels.get(METRIC_NAME, "") + "{" + ", ".join(pairs) + "}"


def _value_text(value: float | Histogram) -> str:
    """Equal values have equal texts. A histogram's empty buckets and its reset hint do not count."""
    if not isinstance(value, Histogram):
        return format_number(value + 0.0)
    sides = {"positive": value.positive, "negative": value.negative}
    filled = {side: {i: n for i, n in sorted(buckets.items()) if n} for side, buckets in sides.items()}
    fields = vars(value) | filled | {"reset_hint": 0}
    return "{{" + " ".join(f"{name}:{content}" for name, content in fields.items() if content) + "}}"
