"""Finds selectors and expressions that differ only in one label value, and writes one that serves them all.

Thousands of rules mostly come from a few templates, with a node, a team or a service filled in.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of
from promlake.model.labels import METRIC_NAME, LabelColumn
from promlake.model.matchers import Matcher, MatchOp
from promlake.query.promql import nodes
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import Expr, walk
from promlake.query.promql.printer import to_text

# In a merged expression, every series has the value that it was selected for in this label too.
MEMBER_LABEL = "__rule_value__"
# Past this many series the calls are a small part of the cost, and one large read would hold up many rules.
MOST_MERGED_SERIES = 65_536
_FEWEST_MEMBERS, _MOST_MEMBERS = 3, 512
_PUNCTUATION = re.compile(r"[\\.+*?()\[\]{}^$]")
# These look at all series at once, or make some from nothing.
_MIXING_FUNCTIONS = frozenset({"absent", "absent_over_time", "scalar", "vector", "info"})
# These choose by the order of series or by all their labels.
_ARBITRARY_AGGREGATIONS = frozenset({"topk", "bottomk", "limitk", "limit_ratio"})

Matchers = tuple[Matcher, ...]
_Item = TypeVar("_Item")


def can_list(value: str) -> bool:
    return "|" not in value


def one_of(name: str, values: Iterable[str]) -> Matcher:
    """For values that one `can_list`. It is then a set, with no pattern to compile."""
    return Matcher(name, MatchOp.REGEX, _PUNCTUATION.sub(r"\\\g<0>", "|".join(values)))


def positions_among(column: LabelColumn, values: Sequence[str]) -> NDArray[np.int32]:
    """Of each series' value, which must be there."""
    found = pc.index_in(column.values, value_set=pa.array(values, pa.string()))
    return numpy_of(found.fill_null(-1), np.int32)[column.codes]


def variables_of(selector: Sequence[Matcher]) -> dict[str, Matcher]:
    """The matchers that a template may have filled in, by their values."""
    return {
        each.value: each
        for each in selector
        if each.op is MatchOp.EQUAL and each.name != METRIC_NAME and each.value and can_list(each.value)
    }


def merged_selector(selector: Sequence[Matcher], value: str, values: Iterable[str]) -> Matchers:
    """With all the values in the place of this one. That matcher comes last."""
    variable = variables_of(selector)[value]
    return (*(each for each in selector if each is not variable), one_of(variable.name, values))


def values_of(expr: Expr) -> list[str]:
    """Those that all its selectors ask for, if the series of several values would stay apart in it."""
    parts = list(walk(expr))
    found = [variables_of(each.matchers) for each in parts if isinstance(each, nodes.VectorSelector)]
    if not found or expr.type is not ValueType.VECTOR or any(map(_mixes_series, parts)):
        return []
    return [value for value in found[0] if all(value in each for each in found)]


def _mixes_series(node: Expr) -> bool:
    match node:
        case nodes.Call():
            return node.name in _MIXING_FUNCTIONS or (not node.args and node.type is ValueType.VECTOR)
        case nodes.Aggregate():
            return node.op in _ARBITRARY_AGGREGATIONS
        case nodes.Binary():
            return node.matching is not None and node.matching.fills
    return False


def merged(expr: Expr, value: str, values: Sequence[str]) -> Expr:
    """For all the values in the place of this one. It groups and matches by MEMBER_LABEL everywhere."""

    def rewritten(node: Expr) -> Expr:
        match node:
            case nodes.VectorSelector():
                return replace(node, matchers=merged_selector(node.matchers, value, values))
            case nodes.MatrixSelector():
                matchers = merged_selector(node.selector.matchers, value, values)
                return replace(node, selector=replace(node.selector, matchers=matchers))
            case nodes.Paren() | nodes.Unary() | nodes.Subquery():
                return replace(node, expr=rewritten(node.expr))
            case nodes.Call():
                return replace(node, args=tuple(map(rewritten, node.args)))
            case nodes.Aggregate():
                grouping = node.grouping if node.without else (*node.grouping, MEMBER_LABEL)
                return replace(node, expr=rewritten(node.expr), grouping=grouping)
            case nodes.Binary(matching=matching):
                if matching is not None and matching.on:
                    matching = replace(matching, labels=(*matching.labels, MEMBER_LABEL))
                return replace(node, lhs=rewritten(node.lhs), rhs=rewritten(node.rhs), matching=matching)
        return node

    return rewritten(expr)


def template_of(expr: Expr, value: str) -> str:
    """The same for all expressions that differ only in this value."""
    return to_text(merged(expr, value, ["\0"]))


def shared_template(exprs: Sequence[Expr]) -> str | None:
    """A text that groups of rules from one template have in common, if most of theirs can be merged."""
    mergeable = [(expr, values[0]) for expr in exprs if (values := values_of(expr))]
    if 2 * len(mergeable) <= len(exprs):
        return None
    return re.sub(r'"(?:[^"\\]|\\.)*"', "", to_text(mergeable[0][0]))


def families_of(options: Mapping[_Item, Mapping[Hashable, str]]) -> list[dict[_Item, str]]:
    """Each item has a value for each template that it fits, and joins the one that has the most values."""
    counts = Counter(template for template, _ in {pair for each in options.values() for pair in each.items()})
    chosen: dict[Hashable, dict[str, list[_Item]]] = {}
    for item, values in options.items():
        if values:
            template = max(values, key=counts.__getitem__)
            chosen.setdefault(template, {}).setdefault(values[template], []).append(item)
    return [
        {item: value for value in some for item in items[value]}
        for items in chosen.values()
        for first in range(0, len(items), _MOST_MEMBERS)
        if len(some := list(items)[first : first + _MOST_MEMBERS]) >= _FEWEST_MEMBERS
    ]
