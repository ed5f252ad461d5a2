"""Reads a file of rule tests, in promtool's format."""

import glob
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from promlake.common.errors import BadInputError
from promlake.common.units import MINUTE_MS
from promlake.common.yaml_source import Node, load_yaml
from promlake.rules.files import Fields

from .notation import Histogram, Value, read_series

_FILE_KEYS = ("rule_files", "evaluation_interval", "group_eval_order", "tests", "fuzzy_compare")
_TEST_KEYS = (
    *("name", "interval", "start_timestamp", "input_series", "alert_rule_test", "promql_expr_test"),
    *("external_labels", "external_url"),
)
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(
    ("false", "no", "off", "n", ""), False
)

log = logging.getLogger(__name__)
T = TypeVar("T")
Labels = dict[str, str]


class AlertCase(NamedTuple):
    """`expected` has the labels and annotations of each alert that should be firing."""

    node: Node
    after_ms: int
    name: str
    expected: list[tuple[Labels, Labels]]


class QueryCase(NamedTuple):
    node: Node
    after_ms: int
    query: str
    expected: list[tuple[Labels, float | Histogram]]


@dataclass(frozen=True)
class RuleTest:
    """The series have a value for each `interval_ms` from `start_ms` on."""

    node: Node
    name: str
    start_ms: int
    interval_ms: int
    series: list[tuple[Labels, list[Value]]]
    alert_cases: list[AlertCase]
    query_cases: list[QueryCase]
    external_labels: Labels
    external_url: str


@dataclass(frozen=True)
class RuleTestFile:
    rule_files: list[str]
    evaluation_interval_ms: int
    group_order: list[str]
    is_fuzzy: bool
    tests: list[RuleTest]


def read_test_file(path: Path, is_wanted: Callable[[str], bool]) -> RuleTestFile:
    """With the tests whose names are wanted. Raises ConfigError."""
    fields = Fields(load_yaml(path), "a test file", _FILE_KEYS)
    order = [node.text("a group's name") for node in fields.items("group_eval_order")]
    if len(set(order)) < len(order):
        raise fields.error("group_eval_order", "a group is named twice")
    if (is_fuzzy := _BOOLEANS.get(fields.text("fuzzy_compare").lower())) is None:
        raise fields.error("fuzzy_compare", "it must be true or false")
    interval_ms = fields.duration_ms("evaluation_interval", 0) or MINUTE_MS
    tests = [Fields(node, "a test", _TEST_KEYS) for node in fields.items("tests")]
    return RuleTestFile(
        [found for node in fields.items("rule_files") for found in _matching_files(path.parent, node)],
        interval_ms,
        order,
        is_fuzzy,
        [_read_test(test, interval_ms) for test in tests if is_wanted(test.text("name"))],
    )


def _matching_files(folder: Path, node: Node) -> list[str]:
    pattern = node.text("a rule file")
    if not (found := sorted(glob.glob(pattern, root_dir=folder))):
        log.warning("%s", node.error(f"warning: no rule file matches {pattern!r}"))
    return [str(folder / name) for name in found]


def _read_test(fields: Fields, default_interval_ms: int) -> RuleTest:
    # Of two entries with the same labels, the later one counts.
    series = {
        frozenset(labels.items()): (labels, values)
        for labels, values in map(_read_input, fields.items("input_series"))
    }
    return RuleTest(
        fields.node,
        fields.text("name"),
        _parsed(fields, "start_timestamp", _time_ms),
        fields.duration_ms("interval", 0) or default_interval_ms,
        list(series.values()),
        list(map(_read_alert_case, fields.items("alert_rule_test"))),
        list(map(_read_query_case, fields.items("promql_expr_test"))),
        _texts(fields, "external_labels"),
        fields.text("external_url"),
    )


def _read_input(node: Node) -> tuple[Labels, list[Value]]:
    fields = Fields(node, "an input series", ("series", "values"))
    if not (labels := _parsed(fields, "series", _labels)):
        raise fields.error("series", "a name or some labels are needed")
    return labels, _parsed(fields, "values", _values)


def _read_alert_case(node: Node) -> AlertCase:
    fields = Fields(node, "an alert_rule_test", ("eval_time", "alertname", "exp_alerts"))
    if not (name := fields.text("alertname")):
        raise fields.error("alertname", "it is needed")
    alerts = (
        Fields(each, "an alert", ("exp_labels", "exp_annotations")) for each in fields.items("exp_alerts")
    )
    expected = [
        (_texts(alert, "exp_labels") | {"alertname": name}, _texts(alert, "exp_annotations"))
        for alert in alerts
    ]
    return AlertCase(node, fields.duration_ms("eval_time", 0), name, expected)


def _read_query_case(node: Node) -> QueryCase:
    fields = Fields(node, "a promql_expr_test", ("eval_time", "expr", "exp_samples"))
    expected: list[tuple[Labels, float | Histogram]] = []
    for each in fields.items("exp_samples"):
        sample = Fields(each, "a sample", ("labels", "value", "histogram"))
        key, read = ("histogram", _histogram) if sample.text("histogram") else ("value", _number)
        expected.append((_parsed(sample, "labels", _labels), _parsed(sample, key, read)))
    return QueryCase(node, fields.duration_ms("eval_time", 0), fields.text("expr"), expected)


def _texts(fields: Fields, key: str) -> Labels:
    return {name: node.text(name) for name, node in fields.pairs(key).items()}


def _parsed(fields: Fields, key: str, read: Callable[[str], T]) -> T:
    text = fields.text(key).strip()
    try:
        return read(text)
    except (ValueError, OverflowError, BadInputError) as error:
        raise fields.error(key, str(error)) from None


def _labels(text: str) -> Labels:
    labels, values = read_series(text)
    if values:
        raise ValueError(f'{text[:100]!r} is not a series, like up{{job="a"}}')
    return labels


def _values(text: str) -> list[Value]:
    return read_series(f"{{}} {text}")[1]


def _histogram(text: str) -> float | Histogram:
    match _values(text):
        case [Histogram() as histogram]:
            return histogram
    raise ValueError("expected one histogram, like {{count:2 sum:3 buckets:[2]}}")


def _number(text: str) -> float:
    """As YAML writes it."""
    if re.fullmatch("[-+]?0[xX][0-9a-fA-F]+", text):
        return int(text, 16)
    return float(re.sub(r"(?i)\.(?=inf|nan)", "", text or "0"))


def _time_ms(text: str) -> int:
    is_date = re.match(r"[0-9]{4}-", text)
    if is_date and (moment := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError("write Unix seconds, or a time with its zone, like 2026-01-31T12:00:00Z")
    return round((moment.timestamp() if is_date else float(text or 0)) * 1000)
