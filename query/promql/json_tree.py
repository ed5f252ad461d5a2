"""A syntax tree in the form that `/api/v1/parse_query` gives."""

from typing import Any

from promlake.common.numbers import format_number

from . import nodes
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
            return {"type": "vectorSelector", "name": expr.name, "matchers": matchers, **_modifiers(expr)}
        case nodes.MatrixSelector():
            return {**to_json_tree(expr.selector), "type": "matrixSelector", "range": expr.range_ms}
        case nodes.Subquery():
            return {
                "type": "subquery",
                "expr": to_json_tree(expr.expr),
                "range": expr.range_ms,
                "step": expr.step_ms,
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


def _modifiers(expr: nodes.VectorSelector | nodes.Subquery) -> dict[str, Any]:
    return {
        "offset": expr.offset_ms,
        "timestamp": expr.at if isinstance(expr.at, int) else None,
        "startOrEnd": expr.at if isinstance(expr.at, str) else None,
    }


def _matching(matching: nodes.VectorMatching) -> dict[str, Any]:
    return {
        "card": matching.cardinality.value,
        "labels": list(matching.labels),
        "on": matching.on,
        "include": list(matching.include),
    }


def _function(name: str) -> dict[str, Any]:
    signature = FUNCTIONS[name]
    return {
        "name": name,
        "argTypes": [arg_type.value for arg_type in signature.arg_types],
        "variadic": signature.variadic,
        "returnType": signature.returns.value,
    }
