"""Finds expressions that differ only in label values and numbers, and writes one that serves them all.

Thousands of rules mostly come from a few templates, with a node, a team or a threshold filled in.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.engine.labelsets import METADATA
from promlake.query.promql import nodes
from promlake.query.promql.functions import ValueType
from promlake.query.promql.literals import quote
from promlake.query.promql.nodes import MEMBER_LABEL, Expr, MemberValues, unwrap
from promlake.query.promql.printer import to_text

FEWEST_MEMBERS, _MOST_MEMBERS = 3, 512
_PUNCTUATION = re.compile(r"[\\.+*?()\[\]{}^$]")
# These look at all series at once, or make some from nothing.
_MIXING_FUNCTIONS = frozenset({"absent", "absent_over_time", "vector", "info"})
# These choose by the order of series or by all their labels.
_ARBITRARY_AGGREGATIONS = frozenset({"topk", "bottomk", "limitk", "limit_ratio"})
_BLANK_NUMBER, _BLANK_VALUE = nodes.NumberLiteral(0), "\0"

_Item = TypeVar("_Item")


def can_list(value: str) -> bool:
    return "|" not in value


def one_of(name: str, values: Iterable[str]) -> Matcher:
    """For values that one `can_list`. It is then a set, with no pattern to compile."""
    return Matcher(name, MatchOp.REGEX, _PUNCTUATION.sub(r"\\\g<0>", "|".join(values)))


def families_of(templates: Mapping[_Item, Hashable]) -> list[list[_Item]]:
    """Items with the same template, wherever they are enough to gain by it."""
    alike: dict[Hashable, list[_Item]] = {}
    for item, template in templates.items():
        alike.setdefault(template, []).append(item)
    return [
        some
        for items in alike.values()
        for first in range(0, len(items), _MOST_MEMBERS)
        if len(some := items[first : first + _MOST_MEMBERS]) >= FEWEST_MEMBERS
    ]


def halves_of(members: Sequence[_Item]) -> tuple[Sequence[_Item], Sequence[_Item]]:
    """Neighbours stay together, since they mostly share some of their values."""
    return members[: len(members) // 2], members[len(members) // 2 :]


def selector_template(selector: Selector) -> tuple[Matcher, ...]:
    """The same for all selectors that `merged_selector` takes together."""
    return _with_matchers(
        selector, {name: Matcher(name, MatchOp.EQUAL, _BLANK_VALUE) for name in _variables_of(selector)}
    )


def merged_selector(alike: Sequence[Selector]) -> tuple[tuple[Matcher, ...], MemberValues]:
    """And what tells their series apart. If they differ in several labels, it may have series of none."""
    variables = list(map(_variables_of, alike))
    values = {name: dict.fromkeys(each[name] for each in variables) for name in variables[0]}
    listed = {name: one_of(name, some) for name, some in values.items() if len(some) > 1}
    wanted = MemberValues(tuple(listed), tuple(tuple(each[name] for name in listed) for each in variables))
    return _with_matchers(alike[0], listed), wanted


def _variables_of(selector: Selector) -> dict[str, str]:
    """The labels whose values a template may have filled in."""
    uses = Counter(each.name for each in selector)
    return {
        each.name: each.value
        for each in selector
        if each.op is MatchOp.EQUAL and each.value and can_list(each.value)
        if uses[each.name] == 1 and each.name not in METADATA
    }


def _with_matchers(selector: Selector, changed: Mapping[str, Matcher]) -> tuple[Matcher, ...]:
    return tuple(changed.get(each.name, each) for each in selector)


def can_merge(expr: Expr) -> bool:
    return expr.type is ValueType.VECTOR and not expr.query_functions and MEMBER_LABEL not in to_text(expr)


def template_of(expr: Expr) -> str:
    """The same for all expressions that `merged` takes together. For one that `can_merge`."""

    def blanked(alone: Sequence[Expr]) -> Expr:
        if isinstance(node := alone[0], nodes.VectorSelector):
            return replace(node, matchers=selector_template(node.matchers))
        return _BLANK_NUMBER if node.type is ValueType.SCALAR else _rewritten(alone, blanked)

    return to_text(blanked([expr]))


def shared_template(exprs: Sequence[Expr]) -> str | None:
    """A text that groups of rules from one template have in common, if most of theirs have values."""
    filled = [text for text in map(template_of, filter(can_merge, exprs)) if quote(_BLANK_VALUE) in text]
    return re.sub(r'"(?:[^"\\]|\\.)*"', "", filled[0]) if 2 * len(filled) > len(exprs) else None


def merged(alike: Sequence[Expr]) -> Expr:
    """Member `i` is `alike[i]`. It groups and matches by MEMBER_LABEL everywhere."""
    node, text = alike[0], to_text(alike[0])
    are_same = all(to_text(each) == text for each in alike[1:])
    if node.type is ValueType.SCALAR:
        return node if are_same else nodes.MemberScalars(tuple(alike))
    if are_same and node.type is ValueType.VECTOR:
        return nodes.ForEachMember(node, MemberValues((), ((),) * len(alike)))
    if selectors := [found.matchers for found in map(_selector_read_by, alike) if found]:
        matchers, wanted = merged_selector(selectors)
        return nodes.ForEachMember(_selecting(node, matchers), wanted)
    match node := _rewritten(alike, merged):
        case nodes.Aggregate(without=False):
            return replace(node, grouping=(*node.grouping, MEMBER_LABEL))
        case nodes.Binary(matching=nodes.VectorMatching(on=True) as matching):
            return replace(node, matching=replace(matching, labels=(*matching.labels, MEMBER_LABEL)))
    return node


def _selector_read_by(node: Expr) -> nodes.VectorSelector | None:
    """If it needs that one's samples, and not just a value for each step."""
    for argument in map(unwrap, node.args) if isinstance(node, nodes.Call) else ():
        if isinstance(argument, nodes.MatrixSelector):
            return argument.selector
        if isinstance(argument, nodes.VectorSelector) and getattr(node, "name", "") == "timestamp":
            return argument
    return node if isinstance(node, nodes.VectorSelector) else None


def _selecting(node: Expr, matchers: tuple[Matcher, ...]) -> Expr:
    if isinstance(node, nodes.VectorSelector):
        return replace(node, matchers=matchers)
    return _rewritten([node], lambda alone: _selecting(alone[0], matchers))


def _rewritten(alike: Sequence[Any], rewrite: Callable[[Sequence[Expr]], Any]) -> Expr:
    """The first of them. Each operand in which members may differ becomes `rewrite` of all of theirs."""
    node: Expr = alike[0]

    def operand(all_theirs: Sequence[Expr], may_be_constant: bool = False) -> Any:
        own = all_theirs[0]
        may_differ = own.type in (ValueType.VECTOR, ValueType.MATRIX) or (
            may_be_constant and _is_constant(own)
        )
        return rewrite(all_theirs) if may_differ else own

    match node:
        case nodes.Aggregate() if node.op in _ARBITRARY_AGGREGATIONS:
            return node
        case nodes.Paren() | nodes.Unary() | nodes.Subquery() | nodes.Aggregate():
            return replace(node, expr=operand([each.expr for each in alike]))
        case nodes.MatrixSelector():
            return replace(node, selector=operand([each.selector for each in alike]))
        case nodes.Call() if node.name not in _MIXING_FUNCTIONS:
            return replace(node, args=tuple(map(operand, zip(*(each.args for each in alike), strict=True))))
        case nodes.Binary() if node.matching is None or not node.matching.fills:
            lhs, rhs = zip(*((each.lhs, each.rhs) for each in alike), strict=True)
            return replace(node, lhs=operand(lhs, True), rhs=operand(rhs, True))
    return node


def _is_constant(expr: Expr) -> bool:
    return expr.type is ValueType.SCALAR and not expr.calls
