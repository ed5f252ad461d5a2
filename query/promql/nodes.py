"""The syntax tree of a PromQL expression.

Trees from `parse` are type-checked and at most `MAX_DEPTH` deep, so they may be walked by recursion.
Nodes compare and hash by meaning: their place in the source is left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp

from .functions import CLOCK_FUNCTIONS, FUNCTIONS, QUERY_FUNCTIONS, ValueType

MAX_DEPTH = 256
# Where many queries run as one, this label has the number of the member that a series belongs to.
MEMBER_LABEL = "__member__"
_NO_FUNCTIONS = frozenset[str]()

ARITHMETIC_OPERATORS = frozenset({"+", "-", "*", "/", "%", "^", "atan2"})
COMPARISON_OPERATORS = frozenset({"==", "!=", "<", "<=", ">", ">="})
TRIM_OPERATORS = frozenset({"</", ">/"})
SET_OPERATORS = frozenset({"and", "or", "unless"})

# A line and a byte column, from 1, as errors and warnings show them.
Position = tuple[int, int]
# The `@` modifier: a time in milliseconds, or one end of the query's range.
At = int | Literal["start", "end"] | None
# How a selector treats the edges of its window, if not in the usual way.
Edges = Literal["anchored", "smoothed"] | None


class Cardinality(StrEnum):
    ONE_TO_ONE = "one-to-one"
    MANY_TO_ONE = "many-to-one"  # group_left
    ONE_TO_MANY = "one-to-many"  # group_right
    MANY_TO_MANY = "many-to-many"  # and, or, unless


@dataclass(frozen=True, slots=True)
class VectorMatching:
    """`labels` are those of `on` or, without it, of `ignoring`. `include` are those of `group_x`."""

    cardinality: Cardinality = Cardinality.ONE_TO_ONE
    on: bool = False
    labels: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    fill_left: float | None = None
    fill_right: float | None = None

    @property
    def fills(self) -> bool:
        return self.fill_left is not None or self.fill_right is not None


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """On durations. `op` is an operator, a sign before one operand, or the name of a function."""

    op: str
    operands: tuple[Arithmetic | NumberLiteral, ...]
    is_wrapped: bool = False
    position: Position = field(default=(1, 1), compare=False, repr=False)
    height: int = field(init=False, compare=False, repr=False)
    query_functions: frozenset[str] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        inner = (each.query_functions for each in self.operands)
        object.__setattr__(self, "height", 1 + max((each.height for each in self.operands), default=0))
        object.__setattr__(self, "query_functions", (QUERY_FUNCTIONS & {self.op}).union(*inner))


@dataclass(frozen=True, kw_only=True)
class Node:
    """`position` is where the node starts. `height` counts the levels from it down to its deepest leaf.

    `query_functions` are those of `QUERY_FUNCTIONS` that it or anything in it calls: see `binding`. `calls`
    has the names of all functions and aggregations there. It `is_timeless` if it has the same value at every
    step, as when every selector has `@`. None of these depends on a matcher's value: see `shapes`.
    """

    position: Position = field(default=(1, 1), compare=False, repr=False)
    height: int = field(init=False, compare=False, repr=False)
    query_functions: frozenset[str] = field(init=False, compare=False, repr=False)
    calls: frozenset[str] = field(init=False, compare=False, repr=False)
    is_timeless: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        below = children(self)
        name = self.name if isinstance(self, Call) else self.op if isinstance(self, Aggregate) else None
        calls = frozenset([name]) if name else _NO_FUNCTIONS
        for child in below:
            calls = calls | child.calls if calls else child.calls
        if isinstance(self, VectorSelector | Subquery):
            is_timeless = self.at is not None
        else:
            is_timeless = name not in CLOCK_FUNCTIONS and all(child.is_timeless for child in below)
        own = frozenset([name]) if name in QUERY_FUNCTIONS else _NO_FUNCTIONS
        for part in (*below, *arithmetic_of(self).values()):
            own = own | part.query_functions if part.query_functions else own
        height = 1 + max((child.height for child in below), default=0)
        vars(self).update(height=height, query_functions=own, calls=calls, is_timeless=is_timeless)


@dataclass(frozen=True)
class NumberLiteral(Node):
    """A duration such as `5m` is a number of seconds."""

    value: float
    is_duration: bool = field(default=False, compare=False)

    type = ValueType.SCALAR


@dataclass(frozen=True)
class StringLiteral(Node):
    """Escapes can spell bytes that are not UTF-8. `value` holds those as surrogate escapes."""

    value: str

    type = ValueType.STRING


@dataclass(frozen=True)
class VectorSelector(Node):
    """`matchers` is complete. `name` is the metric name if written before the braces, else "".

    Here and in other nodes, an `_expr` field has the arithmetic that gives its `_ms` field, if there is any.
    That is 0 for as long as the arithmetic calls `step()` or `range()`.
    """

    matchers: tuple[Matcher, ...]
    name: str = ""
    offset_ms: int = 0
    at: At = None
    edges: Edges = None
    offset_expr: Arithmetic | None = None

    type = ValueType.VECTOR

    @property
    def metric_name(self) -> str | None:
        """The one metric that it selects, however that is written."""
        named = (m.value for m in self.matchers if m.name == METRIC_NAME and m.op is MatchOp.EQUAL)
        return next(named, None)


@dataclass(frozen=True)
class MatrixSelector(Node):
    """Its modifiers are on `selector`."""

    selector: VectorSelector
    range_ms: int
    range_expr: Arithmetic | None = None

    type = ValueType.MATRIX


@dataclass(frozen=True)
class Subquery(Node):
    """`step_ms` is 0 when the step is left to the server."""

    expr: Expr
    range_ms: int
    step_ms: int = 0
    offset_ms: int = 0
    at: At = None
    range_expr: Arithmetic | None = None
    step_expr: Arithmetic | None = None
    offset_expr: Arithmetic | None = None

    type = ValueType.MATRIX


@dataclass(frozen=True)
class Paren(Node):
    expr: Expr

    @property
    def type(self) -> ValueType:
        return self.expr.type


@dataclass(frozen=True)
class Unary(Node):
    """`op` is "-" or "+". A sign before a number is part of the number instead."""

    op: str
    expr: Expr

    @property
    def type(self) -> ValueType:
        return self.expr.type


@dataclass(frozen=True)
class Binary(Node):
    """`op` is in lower case. `matching` is set exactly when both sides are vectors."""

    op: str
    lhs: Expr
    rhs: Expr
    matching: VectorMatching | None = None
    return_bool: bool = False
    op_position: Position = field(default=(1, 1), compare=False, repr=False)

    @property
    def type(self) -> ValueType:
        is_scalar = self.matching is None and self.rhs.type is self.lhs.type is ValueType.SCALAR
        return ValueType.SCALAR if is_scalar else ValueType.VECTOR


@dataclass(frozen=True)
class Call(Node):
    """`name` is a key of `FUNCTIONS`. Any argument may be in parentheses: see `unwrap`."""

    name: str
    args: tuple[Expr, ...]

    @property
    def type(self) -> ValueType:
        return FUNCTIONS[self.name].returns


@dataclass(frozen=True)
class Aggregate(Node):
    """`op` is a key of `AGGREGATIONS`. `grouping` is as written: unsorted, perhaps with repeats."""

    op: str
    expr: Expr
    param: Expr | None = None
    grouping: tuple[str, ...] = ()
    without: bool = False

    type = ValueType.VECTOR


class MemberValues(NamedTuple):
    """Member `i` has the series whose labels `names` are `values[i]`."""

    names: tuple[str, ...]
    values: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ForEachMember(Node):
    """Never parsed. A copy of each series for every member that has it, under MEMBER_LABEL."""

    expr: Expr
    wanted: MemberValues

    type = ValueType.VECTOR


@dataclass(frozen=True)
class MemberScalars(Node):
    """Never parsed. A constant for each member, as the operand of an operator whose other one is a vector."""

    constants: tuple[Expr, ...]

    type = ValueType.SCALAR


Expr = (
    NumberLiteral
    | StringLiteral
    | VectorSelector
    | MatrixSelector
    | Subquery
    | Paren
    | Unary
    | Binary
    | Call
    | Aggregate
    | ForEachMember
    | MemberScalars
)


def children(expr: Node) -> tuple[Expr, ...]:
    """In source order."""
    match expr:
        case Binary():
            return (expr.lhs, expr.rhs)
        case Call():
            return expr.args
        case Aggregate():
            return (expr.expr,) if expr.param is None else (expr.param, expr.expr)
        case Paren() | Unary() | Subquery() | ForEachMember():
            return (expr.expr,)
        case MatrixSelector():
            return (expr.selector,)
    return ()


def arithmetic_of(node: Node) -> dict[str, Arithmetic]:
    """That of the node's own "range", "step" and "offset"."""
    found = {name: getattr(node, f"{name}_expr", None) for name in ("range", "step", "offset")}
    return {name: arithmetic for name, arithmetic in found.items() if arithmetic is not None}


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first, in source order. A range selector is followed by its `selector`."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(children(node)))


def unwrap(expr: Expr) -> Expr:
    """The expression inside any parentheses."""
    while isinstance(expr, Paren):
        expr = expr.expr
    return expr
