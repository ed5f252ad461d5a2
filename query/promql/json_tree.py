"""A syntax tree in the form that `/api/v1/parse_query` gives."""

import math
from typing import Any

from promlake.common.numbers import format_number

from . import nodes
from .durations import Term
from .functions import FUNCTIONS
from .literals import valid_utf8
from .nodes import Expr


def to_json_tree(expr: Expr) -> dict[str, Any]:
    """Plain dicts and lists. The deepest trees are past orjson's limit, so encode them with `json`."""
    match expr:
        case nodes.NumberLiteral():
            return {"type": "numberLiteral", "val": format_number(expr.value)}
        case nodes.StringLiteral():
            return {"type": "stringLiteral", "val": valid_utf8(expr.value)}
        case nodes.VectorSelector():
            matchers = [{"name": m.name, "type": m.op.value, "value": m.value} for m in expr.matchers]
            return {
                "type": "vectorSelector",
                "name": expr.name,
                "matchers": matchers,
                "anchored": expr.edges == "anchored",
                "smoothed": expr.edges == "smoothed",
                **_modifiers(expr),
            }
        case nodes.MatrixSelector():
            length = _duration("range", expr.range_ms, expr.range_expr)
            return {**to_json_tree(expr.selector), "type": "matrixSelector", **length}
        case nodes.Subquery():
            return {
                "type": "subquery",
                "expr": to_json_tree(expr.expr),
                **_duration("range", expr.range_ms, expr.range_expr),
                **_duration("step", expr.step_ms, expr.step_expr),
                **_modifiers(expr),
            }
        case nodes.Paren():
            return {"type": "parenExpr", "expr": to_json_tree(expr.expr)}
        case nodes.Unary():
            return {"type": "unaryExpr", "op": expr.op, "expr": to_json_tree(expr.expr)}
        case nodes.Binary():
            return {
                "type": "binaryExpr",
                "op": expr.op,
                "lhs": to_json_tree(expr.lhs),
                "rhs": to_json_tree(expr.rhs),
                "matching": expr.matching and _matching(expr.matching),
                "bool": expr.return_bool,
            }
        case nodes.Call():
            return {"type": "call", "func": _function(expr.name), "args": list(map(to_json_tree, expr.args))}
        case nodes.Aggregate():
            return {
                "type": "aggregation",
                "op": expr.op,
                "expr": to_json_tree(expr.expr),
                "param": expr.param and to_json_tree(expr.param),
                "grouping": list(expr.grouping),
                "without": expr.without,
            }
    raise AssertionError(f"not from the parser: {expr}")


def _modifiers(expr: nodes.VectorSelector | nodes.Subquery) -> dict[str, Any]:
    return {
        **_duration("offset", expr.offset_ms, expr.offset_expr),
        "timestamp": expr.at if isinstance(expr.at, int) else None,
        "startOrEnd": expr.at if isinstance(expr.at, str) else None,
    }


def _duration(name: str, duration_ms: int, arithmetic: nodes.Arithmetic | None) -> dict[str, Any]:
    return {name: 0 if arithmetic else duration_ms, f"{name}Expr": arithmetic and _term(arithmetic)}


def _term(term: Term) -> dict[str, Any]:
    if isinstance(term, nodes.NumberLiteral):
        return {**to_json_tree(term), "duration": term.is_duration}
    lhs, rhs = (None, None, *map(_term, term.operands))[-2:]
    return {"type": "durationExpr", "op": term.op, "lhs": lhs, "rhs": rhs, "wrapped": term.is_wrapped}


def _fill(value: float | None) -> float | str | None:
    """JSON has no number for NaN or an infinity."""
    return value if value is None or math.isfinite(value) else format_number(value)


def _matching(matching: nodes.VectorMatching) -> dict[str, Any]:
    return {
        "card": matching.cardinality.value,
        "labels": list(matching.labels),
        "on": matching.on,
        "include": list(matching.include),
        "fillValues": {"lhs": _fill(matching.fill_left), "rhs": _fill(matching.fill_right)},
    }


def _function(name: str) -> dict[str, Any]:
    signature = FUNCTIONS[name]
    return {
        "name": name,
        "argTypes": [arg_type.value for arg_type in signature.arg_types],
        "variadic": signature.variadic,
        "returnType": signature.returns.value,
    }
