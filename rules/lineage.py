"""What an expression's shape says about the results that a missing series could change.

In `sum by (rack) (x)`, a series of `x` shares `rack` with the one result that it feeds, so the other racks
do not depend on it. And `sum(x) > 5` stays true whatever series are added, while `sum(x) < 5` may not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from promlake.model.labels import METRIC_NAME
from promlake.query.promql.nodes import (
    COMPARISON_OPERATORS,
    Aggregate,
    Binary,
    Call,
    Cardinality,
    Expr,
    MatrixSelector,
    NumberLiteral,
    StringLiteral,
    Subquery,
    Unary,
    VectorSelector,
    children,
    unwrap,
)

# Series that share one of these come from one machine. The first that a series has names its node.
NODE_LABELS = ("instance", "Hostname", "hostname", "node", "host", "pod", "UUID")

_PICKING = frozenset({"topk", "bottomk", "limitk", "limit_ratio"})
_READS_ALL_SERIES = frozenset({"absent", "absent_over_time", "scalar", "info"})
_READS_BUCKETS = frozenset({"histogram_quantile", "histogram_fraction"})
_KEEPS_ORDER = frozenset(
    {f"{name}_over_time" for name in ("avg", "max", "min", "first", "last")}
    | {"label_replace", "label_join", "ceil", "floor", "round", "clamp", "clamp_max", "clamp_min"}
)


class SharedLabels(NamedTuple):
    """The labels in which a series equals every result that it feeds: `names`, or all but those."""

    names: frozenset[str]
    is_all_but: bool

    @classmethod
    def only(cls, names: Iterable[str]) -> SharedLabels:
        return cls(frozenset(names) - {METRIC_NAME}, False)

    @classmethod
    def all_but(cls, names: Iterable[str]) -> SharedLabels:
        return cls(frozenset({*names, METRIC_NAME}), True)

    def __and__(self, other: SharedLabels) -> SharedLabels:
        if self.is_all_but and other.is_all_but:
            return SharedLabels(self.names | other.names, True)
        if self.is_all_but:
            return SharedLabels(other.names - self.names, False)
        return SharedLabels(self.names - other.names if other.is_all_but else self.names & other.names, False)

    def keeps(self, name: str) -> bool:
        return (name in self.names) != self.is_all_but


NO_LABELS, ALL_LABELS = SharedLabels.only(()), SharedLabels.all_but(())


class SelectorUse(NamedTuple):
    """One place where an expression reads a selector."""

    selector: VectorSelector
    shared: SharedLabels
    is_range: bool


def uses_of(expr: Expr, shared: SharedLabels = ALL_LABELS, is_range: bool = False) -> Iterator[SelectorUse]:
    if isinstance(expr, VectorSelector):
        yield SelectorUse(expr, shared, is_range)
    is_range = is_range or isinstance(expr, MatrixSelector | Subquery)
    for child, narrowed in zip(children(expr), _shared_with_children(expr), strict=True):
        yield from uses_of(child, shared & narrowed, is_range)


def _shared_with_children(expr: Expr) -> list[SharedLabels]:
    shared = ALL_LABELS
    match expr:
        case Binary(matching=matching) if matching is not None:
            matched = (SharedLabels.only if matching.on else SharedLabels.all_but)(matching.labels)
            many = SharedLabels.all_but(matching.include)
            if matching.fills:  # Without its series, a side's stand-in gives a result with fewer labels.
                return [matched & many] * 2
            if expr.op in ("and", "unless") or matching.cardinality is Cardinality.MANY_TO_ONE:
                return [many, matched & many]
            if expr.op == "or" or matching.cardinality is Cardinality.ONE_TO_MANY:
                return [matched & many, many]
            shared = matched
        case Aggregate():
            shared = _grouping_of(expr)
            if expr.param is not None and isinstance(label := unwrap(expr.param), StringLiteral):
                shared &= SharedLabels.all_but([label.value])
        case Call(name="label_replace" | "label_join" | "histogram_quantiles"):
            label = unwrap(expr.args[1])
            assert isinstance(label, StringLiteral)
            shared = SharedLabels.all_but([label.value, *["le"] * expr.name.startswith("histogram")])
        case Call() if expr.name in _READS_BUCKETS:
            shared = SharedLabels.all_but(["le"])
        case Call() if expr.name in _READS_ALL_SERIES:
            shared = NO_LABELS
    return [shared] * len(children(expr))


def _grouping_of(expr: Aggregate) -> SharedLabels:
    return (SharedLabels.all_but if expr.without else SharedLabels.only)(expr.grouping)


class Bound(Enum):
    """How an answer from some of the series compares with the answer from all of them."""

    EXACT = auto()  # Each result is in the whole answer, with this value,
    AT_LEAST = auto()  # or with this value or a higher one,
    AT_MOST = auto()  # or a lower one,
    PRESENT = auto()  # or with any value.
    UNKNOWN = auto()  # It may not be in the whole answer at all.


def bound_of(expr: Expr, of_selector: Callable[[VectorSelector], Bound]) -> Bound:
    """A sum is taken to have no negative terms."""
    if isinstance(expr, VectorSelector):
        return of_selector(expr)
    bounds = [bound_of(child, of_selector) for child in children(expr)]
    if Bound.UNKNOWN in bounds:
        return Bound.UNKNOWN
    inexact = [bound for bound in bounds if bound is not Bound.EXACT]
    match expr:
        case Binary():
            return _binary_bound(expr, *bounds)
        case Aggregate():
            return _aggregate_bound(expr, bounds[-1])
        case Call() if expr.name in _READS_ALL_SERIES:
            return Bound.UNKNOWN
        case Call() | Unary() if inexact:
            keeps_order = isinstance(expr, Call) and expr.name in _KEEPS_ORDER and len(inexact) == 1
            return inexact[0] if keeps_order else Bound.PRESENT
    return inexact[0] if inexact else Bound.EXACT


def _aggregate_bound(expr: Aggregate, inner: Bound) -> Bound:
    if expr.op in _PICKING or expr.op == "count_values":
        return Bound.UNKNOWN
    if expr.op == "group":
        return Bound.EXACT
    if expr.op == "count" or (expr.op in ("sum", "max") and inner in (Bound.EXACT, Bound.AT_LEAST)):
        return Bound.AT_LEAST
    return Bound.AT_MOST if expr.op == "min" and inner in (Bound.EXACT, Bound.AT_MOST) else Bound.PRESENT


def _binary_bound(expr: Binary, left: Bound, right: Bound) -> Bound:
    if expr.op == "unless" or (expr.matching is not None and expr.matching.fills):
        return Bound.UNKNOWN
    if expr.op == "and":
        return left
    if expr.op == "or":
        return Bound.PRESENT
    if left is right is Bound.EXACT:
        return Bound.EXACT
    if expr.op in COMPARISON_OPERATORS and not expr.return_bool:
        larger, smaller = (left, right) if expr.op[0] == ">" else (right, left)
        stays_true = larger in (Bound.EXACT, Bound.AT_LEAST) and smaller in (Bound.EXACT, Bound.AT_MOST)
        if expr.op[0] not in "<>" or not stays_true:
            return Bound.UNKNOWN
        return right if expr.matching is None and left is Bound.EXACT else left
    if _is_positive(expr.rhs) and expr.op in ("+", "-", "*", "/"):
        return left
    return right if _is_positive(expr.lhs) and expr.op in ("+", "*") else Bound.PRESENT


def _is_positive(expr: Expr) -> bool:
    return isinstance(number := unwrap(expr), NumberLiteral) and number.value > 0
