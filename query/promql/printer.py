"""Writes a syntax tree as PromQL, laid out as Prometheus does it."""

import re
from typing import NamedTuple

from promlake.common.numbers import format_general, format_number
from promlake.common.units import format_duration
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, Selector

from . import nodes
from .durations import Term, is_open_ended
from .literals import quote
from .nodes import Expr, children

_LINE_BYTES = 100
_INDENT = "  "
_GROUP_SIDES = {nodes.Cardinality.MANY_TO_ONE: "group_left", nodes.Cardinality.ONE_TO_MANY: "group_right"}
_BARE_IN_MATCHER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_BARE_IN_LIST = re.compile(r"(?!(?i:inf|nan|without)\Z)[A-Za-z_:][A-Za-z0-9_:]*")


def to_text(expr: Expr) -> str:
    """On one line. Parsing the text gives the same expression, with its matchers sorted."""
    return _join(expr, [to_text(child) for child in _operands(expr)])


def pretty(expr: Expr) -> str:
    """As `/api/v1/format_query` gives it: a part too long for one line has each operand on its own."""
    return _lay_out(expr, 0).indented


def selector_text(selector: Selector) -> str:
    return "{" + ",".join(sorted(map(_matcher, selector))) + "}"


class _Layout(NamedTuple):
    one_line: str
    indented: str


def _operands(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, nodes.Binary) and expr.op in "+-*/%^" and _ends_in_open_offset(expr.lhs):
        return nodes.Paren(expr.lhs), expr.rhs
    return () if isinstance(expr, nodes.MatrixSelector) else children(expr)


def _ends_in_open_offset(expr: Expr) -> bool:
    while isinstance(expr, nodes.Binary | nodes.Unary):
        expr = children(expr)[-1]
    offset = expr.offset_expr if isinstance(expr, nodes.VectorSelector) else None
    return offset is not None and is_open_ended(offset)


def _lay_out(expr: Expr, level: int) -> _Layout:
    inner_level = level if isinstance(expr, nodes.Unary | nodes.Subquery) else level + 1
    operands = [_lay_out(child, inner_level) for child in _operands(expr)]
    one_line = _join(expr, [operand.one_line for operand in operands])
    lines = [operand.indented for operand in operands]
    indent = _INDENT * level
    fits = len(one_line[: _LINE_BYTES + 1].encode()) <= _LINE_BYTES
    match expr:
        case nodes.Unary():
            text = indent + expr.op + lines[0].strip()
        case nodes.Subquery():
            # Prometheus does not indent a short subquery.
            text = one_line if fits else lines[0] + _subquery_suffix(expr)
        case nodes.Binary() if not fits:
            text = f"{lines[0]}\n{indent}{_operator(expr)}\n{lines[1]}"
        case nodes.Aggregate() | nodes.Call() | nodes.Paren() if not fits:
            text = f"{indent}{_opening(expr)}(\n" + ",\n".join(lines) + f"\n{indent})"
        case _:
            text = indent + one_line
    return _Layout(one_line, text)


def _join(expr: Expr, operands: list[str]) -> str:
    match expr:
        case nodes.NumberLiteral():
            return _term(expr)
        case nodes.StringLiteral():
            return quote(expr.value)
        case nodes.VectorSelector():
            return _selector(expr) + _at(expr) + _edges(expr) + _offset(expr)
        case nodes.MatrixSelector():
            selector, length = expr.selector, _duration(expr.range_ms, expr.range_expr)
            return f"{_selector(selector)}[{length}]{_edges(selector)}{_at(selector)}{_offset(selector)}"
        case nodes.Subquery():
            return operands[0] + _subquery_suffix(expr)
        case nodes.Unary():
            return expr.op + operands[0]
        case nodes.Binary():
            return f"{operands[0]} {_operator(expr)} {operands[1]}"
    return f"{_opening(expr)}({', '.join(operands)})"


def _opening(expr: Expr) -> str:
    match expr:
        case nodes.Call():
            return expr.name
        case nodes.Aggregate() if expr.without or expr.grouping:
            return f"{expr.op} {'without' if expr.without else 'by'} {_label_list(expr.grouping)} "
        case nodes.Aggregate():
            return expr.op
    return ""


def _operator(expr: nodes.Binary) -> str:
    words = [expr.op, "bool"] if expr.return_bool else [expr.op]
    if (matching := expr.matching) is not None:
        side = _GROUP_SIDES.get(matching.cardinality)
        if matching.on or matching.labels or side:
            words += ["on" if matching.on else "ignoring", _label_list(matching.labels)]
        if side:
            words += [side, _label_list(matching.include)]
        fills = {"fill_left": matching.fill_left, "fill_right": matching.fill_right}
        if matching.fill_left == matching.fill_right:
            fills = {"fill": matching.fill_left}
        words += [f"{name} ({format_general(value)})" for name, value in fills.items() if value is not None]
    return " ".join(words)


def _label_name(name: str, bare: re.Pattern[str]) -> str:
    return name if bare.fullmatch(name) else quote(name)


def _label_list(names: tuple[str, ...]) -> str:
    return f"({', '.join(_label_name(name, _BARE_IN_LIST) for name in names)})"


def _matcher(matcher: Matcher) -> str:
    return f"{_label_name(matcher.name, _BARE_IN_MATCHER)}{matcher.op}{quote(matcher.value)}"


def _selector(selector: nodes.VectorSelector) -> str:
    if not selector.name:
        return selector_text(selector.matchers)
    others = [matcher for matcher in selector.matchers if matcher.name != METRIC_NAME]
    return selector.name + (selector_text(others) if others else "")


def _duration(duration_ms: int, arithmetic: nodes.Arithmetic | None) -> str:
    return format_duration(duration_ms) if arithmetic is None else _term(arithmetic)


def _term(term: Term) -> str:
    if isinstance(term, nodes.NumberLiteral):
        return format_duration(round(term.value * 1000)) if term.is_duration else format_number(term.value)
    operands = list(map(_term, term.operands))
    if term.op.isidentifier():
        text = f"{term.op}({', '.join(operands)})"
    elif len(operands) == 1:
        text = term.op + operands[0]
    else:
        is_negative_base = term.op == "^" and operands[0].startswith("-")
        text = f"{f'({operands[0]})' if is_negative_base else operands[0]} {term.op} {operands[1]}"
    return f"({text})" if term.is_wrapped else text


def _subquery_suffix(expr: nodes.Subquery) -> str:
    step = _duration(expr.step_ms, expr.step_expr) if expr.step_ms or expr.step_expr else ""
    return f"[{_duration(expr.range_ms, expr.range_expr)}:{step}]{_at(expr)}{_offset(expr)}"


def _at(expr: nodes.VectorSelector | nodes.Subquery) -> str:
    if expr.at is None:
        return ""
    return f" @ {expr.at / 1000:.3f}" if isinstance(expr.at, int) else f" @ {expr.at}()"


def _edges(selector: nodes.VectorSelector) -> str:
    return f" {selector.edges}" if selector.edges else ""


def _offset(expr: nodes.VectorSelector | nodes.Subquery) -> str:
    has_offset = expr.offset_ms or expr.offset_expr
    return f" offset {_duration(expr.offset_ms, expr.offset_expr)}" if has_offset else ""
