"""Replaces `start()`, `end()`, `step()` and `range()` by their values in one query."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .durations import duration_ms
from .functions import QUERY_FUNCTIONS
from .nodes import (
    Aggregate,
    Binary,
    Call,
    Expr,
    MatrixSelector,
    NumberLiteral,
    Paren,
    Subquery,
    Unary,
    arithmetic_of,
    walk,
)


def bind(expr: Expr, start_ms: int, end_ms: int, step_ms: int) -> Expr:
    """An instant query has the step 0. Raises ParseError if a duration turns out to be invalid."""
    times_ms = {"start": start_ms, "end": end_ms, "step": step_ms, "range": end_ms - start_ms}
    return _bind(expr, {name: ms / 1000 for name, ms in times_ms.items()})


def depends_on_range(expr: Expr) -> bool:
    """Whether a step of a range query can differ from the instant query at that time."""
    return bool(expr.query_functions) or any(isinstance(getattr(n, "at", None), str) for n in walk(expr))


def _bind(expr: Expr, query: Mapping[str, float]) -> Expr:
    if not expr.query_functions:
        return expr
    changes: dict[str, Any] = {}
    match expr:
        case Call() if expr.name in QUERY_FUNCTIONS:
            # In durations, a range of no length still has its step.
            value = query[expr.name] if expr.name != "step" or query["range"] else 0.0
            return NumberLiteral(value, position=expr.position)
        case Call():
            changes = {"args": tuple(_bind(argument, query) for argument in expr.args)}
        case Binary():
            changes = {"lhs": _bind(expr.lhs, query), "rhs": _bind(expr.rhs, query)}
        case Aggregate():
            changes = {"expr": _bind(expr.expr, query), "param": expr.param and _bind(expr.param, query)}
        case Paren() | Unary() | Subquery():
            changes = {"expr": _bind(expr.expr, query)}
        case MatrixSelector():
            changes = {"selector": _bind(expr.selector, query)}
    for name, arithmetic in arithmetic_of(expr).items():
        changes |= {f"{name}_ms": duration_ms(arithmetic, name == "offset", query), f"{name}_expr": None}
    return replace(expr, **changes)
