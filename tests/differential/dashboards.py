"""Queries from public dashboards and rules, with their variables filled in and series made for them.

Each query gets two imaginary things of its own, such as nodes or pods. Every label that its matchers leave
free has the thing's name as its value, so that joins match, and other queries' series stay out of them.
"""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from promlake.common.units import SECOND_MS
from promlake.model.matchers import MatchOp
from promlake.query.promql.nodes import Aggregate, Binary, Call, StringLiteral, VectorSelector, walk
from promlake.query.promql.parser import parse
from tests.differential.untidy import counter, cumulative_buckets, sampled, scrapes
from tests.support.remote_write import Series

_LABEL_VALUES = re.compile(r"label_values\((.*), (\w+)\)")
_BUCKET_BOUNDS = ("0.1", "1", "100", "+Inf")
_COUNTER_NAME = re.compile(r".*_(total|count|sum)")


class DashboardQuery(NamedTuple):
    """With `label`, it is a variable's query for the values of that label."""

    expr: str
    label: str | None
    things: tuple[str, str]


def filled_in(number, text):
    things = (f"q{number}a", f"q{number}b")
    text = text.replace("$__rate_interval", "4m")
    text = re.sub(r'=~"\$[a-z]+"', f'=~"({things[0]}|{things[1]})"', text)
    text = re.sub(r"\$[a-z]+", things[0], text)
    variable = _LABEL_VALUES.fullmatch(text)
    return (
        DashboardQuery(variable[1], variable[2], things) if variable else DashboardQuery(text, None, things)
    )


def series_for(queries, rng):
    trees = [list(walk(parse(query.expr))) for query in queries]
    labels_of_metric = defaultdict(set)
    for query, nodes in zip(queries, trees, strict=True):
        for selector in _selectors(nodes):
            labels_of_metric[selector.metric_name] |= _labels_named(nodes) | {query.label or "instance"}
    series = {}
    for query, nodes in zip(queries, trees, strict=True):
        selectors = _selectors(nodes)
        names = set().union(*(labels_of_metric[selector.metric_name] for selector in selectors)) - {"le"}
        matchers = [
            matcher for selector in selectors for matcher in selector.matchers if matcher.name != "le"
        ]
        for thing in query.things:
            times = scrapes(rng, 30 * SECOND_MS, trouble=0.01)
            shared = _satisfying(dict.fromkeys(sorted(names), thing), matchers)
            for selector in selectors:
                for labels, values in _values_by_labels(_satisfying(shared, selector.matchers), times, rng):
                    series.setdefault(frozenset(labels.items()), Series(labels, sampled(times, values)))
    return list(series.values())


def _selectors(nodes):
    return [node for node in nodes if isinstance(node, VectorSelector)]


def _labels_named(nodes):
    names = set()
    for node in nodes:
        match node:
            case VectorSelector():
                names.update(matcher.name for matcher in node.matchers)
            case Aggregate():
                names.update(node.grouping)
            case Binary() if node.matching:
                names.update(node.matching.labels, node.matching.include)
            case Call(name="label_replace", args=(_, _, _, StringLiteral() as source, _)):
                names.add(source.value)
    return names - {""}


def _satisfying(labels, matchers):
    """`labels`, with a value changed wherever one can be found that passes more of its matchers."""
    labels = dict(labels)
    for name in dict.fromkeys(matcher.name for matcher in matchers):
        own = [matcher for matcher in matchers if matcher.name == name]
        candidates = [
            labels.get(name, ""),
            *(value for matcher in own for value in _examples(matcher)),
            "other",
        ]
        labels[name] = max(candidates, key=lambda value: sum(matcher.matches(value) for matcher in own))
    return {name: value for name, value in labels.items() if value}


def _examples(matcher):
    """Guesses at values that it accepts."""
    if matcher.op is not MatchOp.REGEX:
        return [matcher.value]
    words = re.split(r"[|()]", matcher.value)
    return words + [re.sub(r"\.[*+]?", "0", word) for word in words]


def _values_by_labels(labels, times, rng):
    name = labels["__name__"]
    if name.endswith("_bucket"):
        bounds = sorted({*_BUCKET_BOUNDS, labels.get("le", "1")}, key=float)
        rows = [row for row, _ in zip(cumulative_buckets(rng, len(bounds)), times, strict=False)]
        return [(labels | {"le": bound}, [row[i] for row in rows]) for i, bound in enumerate(bounds)]
    if _COUNTER_NAME.fullmatch(name):
        return [(labels, counter(rng, 10 ** rng.uniform(-1, 4)))]
    return [(labels, _moody_gauge(rng))]


def _moody_gauge(rng):
    """Spells of 0, of 1 and of numbers of any size, so that thresholds are crossed."""
    while True:
        scale = rng.choice((0, 1, None, None))
        size = 10 ** rng.uniform(-2, 6)
        for _ in range(rng.randint(5, 20)):
            if scale is not None:
                yield float(scale)
            else:
                yield size * rng.uniform(0.5, 1) if rng.random() > 0.02 else rng.choice((math.nan, math.inf))
