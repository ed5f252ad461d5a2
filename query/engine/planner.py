"""Turns a syntax tree into operators, working out every output's labels on the way."""

import math
from collections.abc import Callable

from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.model.matchers import MatchOp
from promlake.query.promql import nodes
from promlake.query.promql.functions import FUNCTIONS, ValueType
from promlake.query.promql.literals import valid_utf8
from promlake.query.promql.nodes import TRIM_OPERATORS, Expr, unwrap, walk

from .context import Context, Overwrite, Source
from .grid import Grid
from .labelsets import METADATA
from .operators import subqueries
from .operators.aggregations import Folded, Quantiles
from .operators.base import Operator, RangeVector, Scalar, Windows, stack_values
from .operators.buckets import Estimated, Question
from .operators.counting import count_values
from .operators.edges import Smoothed, WithEdges, check_function
from .operators.elementwise import ELEMENTWISE_FUNCTIONS, Mapped, step_time
from .operators.fills import filled
from .operators.info import add_info
from .operators.joins import join
from .operators.members import Copied, members_of
from .operators.operations import negate, with_scalar
from .operators.quantile_labels import label_quantiles
from .operators.ranking import Best, First, Sampled
from .operators.relabelling import label_join, label_replace
from .operators.renaming import drop_metadata, spare_metadata
from .operators.rolled_up import RolledUp
from .operators.scalars import (
    Absent,
    Constant,
    Extreme,
    NoSeries,
    OneSeries,
    OnlyValue,
    ScalarOperation,
    Time,
)
from .operators.selectors import Latest, Stored
from .operators.sets import Filtered, union
from .operators.sorting import sort_by_labels, sort_by_value
from .operators.windows import PICKING_FUNCTIONS, WINDOW_FUNCTIONS, Windowed
from .timing import Window

MAY_READ_TO_PLAN = ("count_values", "info", "histogram_quantiles")
_READ_TOTALS = ("histogram_count", "histogram_sum", "histogram_avg")
_READ_BUCKETS = ("histogram_quantile", "histogram_quantiles", "histogram_fraction")
_WITH_PARAMETER: dict[str, Callable[[nodes.Aggregate, Operator, Scalar], Operator]] = {
    "quantile": Quantiles,
    "topk": Best,
    "bottomk": Best,
    "limitk": First,
    "limit_ratio": Sampled,
}


def reads_samples_to_plan(expr: Expr) -> bool:
    return not expr.calls.isdisjoint(MAY_READ_TO_PLAN) and any(map(_has_labels_from_samples, walk(expr)))


def _has_labels_from_samples(node: Expr) -> bool:
    match node:
        case nodes.Aggregate(op="count_values") | nodes.Call(name="info"):
            return True
        case nodes.Call(name="histogram_quantiles"):
            return any(
                isinstance(part, nodes.VectorSelector) for each in node.args[2:] for part in walk(each)
            )
    return False


class Planner:
    """Each method takes all the steps at which its expression will be evaluated."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._timing = context.timing
        self._path: list[Expr] = []  # From the root to what is being planned.

    def scalar(self, expr: Expr, grid: Grid) -> Scalar:
        match expr := unwrap(expr):
            case nodes.NumberLiteral():
                return Constant(self._context, expr.value)
            case nodes.Unary(op="+"):
                return self.scalar(expr.expr, grid)
            case nodes.Unary():
                return ScalarOperation("*", Constant(self._context, -1.0), self.scalar(expr.expr, grid))
            case nodes.Binary():
                return ScalarOperation(expr.op, self.scalar(expr.lhs, grid), self.scalar(expr.rhs, grid))
            case nodes.Call(name="time"):
                return Time(self._context)
            case nodes.Call(name="pi"):
                return Constant(self._context, math.pi)
            case nodes.Call(name="max_of" | "min_of"):
                return Extreme(1 if expr.name == "max_of" else -1, *self._scalars(expr, grid))
            case nodes.Call(name="scalar"):
                return OnlyValue(self.vector(expr.args[0], grid))
        raise AssertionError(f"not a scalar: {expr}")

    def vector(self, expr: Expr, grid: Grid) -> Operator:
        self._context.checkpoint()
        if grid.size > 1 and expr.is_timeless:
            return subqueries.Pinned(self.vector(expr, Grid.instant(grid.start_ms)), grid.start_ms)
        self._path.append(unwrap(expr))
        planned = self._vector(self._path[-1], grid)
        self._path.pop()
        return planned

    def _vector(self, expr: Expr, grid: Grid) -> Operator:
        match expr:
            case nodes.VectorSelector():
                return self._selected(expr, grid)
            case nodes.Unary():
                operand = self.vector(expr.expr, grid)
                return negate(operand) if expr.op == "-" else operand
            case nodes.Binary():
                return self._binary(expr, grid)
            case nodes.Aggregate():
                return self._aggregate(expr, grid)
            case nodes.Call() if expr.name in WINDOW_FUNCTIONS:
                return self._windowed(expr, grid)
            case nodes.Call():
                return self._call(expr, grid)
            case nodes.ForEachMember():
                return Copied(expr, self.vector(expr.expr, grid), grid)
        raise AssertionError(f"not an instant vector: {expr}")

    def matrix(self, expr: Expr, grid: Grid) -> RangeVector:
        expr = unwrap(expr)
        if isinstance(expr, nodes.MatrixSelector):
            source = self._context.source(self._timing.selector_range(expr, grid))
            stored = self._samples(source, self._timing.window(expr))
            return WithEdges(stored) if stored.window.edges else stored
        assert isinstance(expr, nodes.Subquery)
        window, step_ms = self._timing.window(expr), self._timing.step_ms(expr)
        steps = window.inner_grid(grid, step_ms)
        self._path.append(expr)
        inner = self.vector(expr.expr, steps) if steps.size else NoSeries(self._context)
        self._path.pop()
        self._context.subquery_points += inner.max_rows_per_step * steps.size
        return subqueries.SubquerySamples(inner, window, step_ms, grid.step_ms)

    def _selected(self, node: nodes.VectorSelector, grid: Grid) -> Operator:
        window, source = self._source(node, grid, None)
        # As most are, in an `or` of the forms that a metric can take.
        if not (source.resolution.spans or source.selection.size):
            return NoSeries(self._context)
        windows = self._windows(source, window)
        return Smoothed(windows, node) if window.edges else Latest(windows)

    def _stored(
        self, node: nodes.VectorSelector | nodes.MatrixSelector, grid: Grid, function: str | None = None
    ) -> Windows:
        window, source = self._source(node, grid, function)
        return self._windows(source, window)

    def _source(
        self, node: nodes.VectorSelector | nodes.MatrixSelector, grid: Grid, function: str | None
    ) -> tuple[Window, Source]:
        window = self._timing.window(node, function)
        return window, self._context.source(self._timing.range_in(window, node, grid, function))

    def _windows(self, source: Source, window: Window) -> Windows:
        if source.resolution.spans:
            return RolledUp(self._context, source, window)
        return self._samples(source, window)

    def _samples(self, source: Source, window: Window) -> Stored:
        stored = Stored(self._context, source, window, _needs_only_totals(self._path))
        self._context.reads_histograms |= stored.may_hold_histograms
        return stored

    def _binary(self, node: nodes.Binary, grid: Grid) -> Operator:
        if node.matching is None:
            scalar_is_left = node.lhs.type is ValueType.SCALAR
            scalar, vector = (node.lhs, node.rhs) if scalar_is_left else (node.rhs, node.lhs)
            operand = self.vector(vector, grid)
            if isinstance(operand, NoSeries) and isinstance(scalar, nodes.NumberLiteral):
                return operand
            if not isinstance(scalar, nodes.MemberScalars):
                return with_scalar(node, operand, self.scalar(scalar, grid), scalar_is_left)
            any_time = Grid.instant(0)
            numbers = stack_values([self.scalar(each, any_time) for each in scalar.constants], any_time)
            return with_scalar(node, operand, numbers[members_of(operand.labels)], scalar_is_left)
        left, right = self.vector(node.lhs, grid), self.vector(node.rhs, grid)
        if node.op == "or":
            return union(left, right, node.matching)
        if node.op in ("and", "unless"):
            return Filtered(left, right, node.matching, keep_matched=node.op == "and")
        return join(node, node.matching, *filled(node.matching, left, right))

    def _aggregate(self, node: nodes.Aggregate, grid: Grid) -> Operator:
        vector = self.vector(node.expr, grid)
        if node.param is None:
            return Folded(node, vector)
        if node.op == "count_values":
            return spare_metadata(count_values(node, _text(node.param), vector, grid))
        return _WITH_PARAMETER[node.op](node, vector, self.scalar(node.param, grid))

    def _scalars(self, call: nodes.Call, grid: Grid) -> list[Scalar]:
        return [self.scalar(argument, grid) for argument in call.args if argument.type is ValueType.SCALAR]

    def _windowed(self, call: nodes.Call, grid: Grid) -> Operator:
        matrix = call.args[FUNCTIONS[call.name].arg_types.index(ValueType.MATRIX)]
        if isinstance(selector := unwrap(matrix), nodes.MatrixSelector):
            if selector.selector.edges:
                check_function(selector.selector.edges, call.name)
            source = self._stored(selector, grid, call.name)
        else:
            source = self.matrix(matrix, grid)
        result = Windowed(call, source, self._scalars(call, grid) if len(call.args) > 1 else (), grid)
        if call.name == "absent_over_time":
            return Absent(result, _absent_labels(matrix))
        if call.name in PICKING_FUNCTIONS:
            return result
        # The result cache must know of every renaming that looks at the whole range.
        self._context.overwrites.append(Overwrite(call.position, result.labels, METADATA))
        return drop_metadata(result, whole_range=True)

    def _call(self, call: nodes.Call, grid: Grid) -> Operator:
        name, parameters = call.name, self._scalars(call, grid)
        if name == "vector":
            return OneSeries(parameters[0])
        argument = next((unwrap(given) for given in call.args if given.type is ValueType.VECTOR), None)
        if name == "timestamp" and isinstance(argument, nodes.VectorSelector):
            return drop_metadata(Latest(self._stored(argument, grid, name), want_time=True))
        vector = OneSeries(Time(self._context)) if argument is None else self.vector(argument, grid)
        texts = [_text(given) for given in call.args if given.type is ValueType.STRING]
        if name.startswith("sort") and not grid.is_instant:
            self._context.notes.sorted_range(call)
        match name:
            case "timestamp":
                return drop_metadata(Mapped(vector, step_time, [Time(self._context)]))
            case "absent":
                return Absent(vector, _absent_labels(call.args[0]))
            case "histogram_quantile" | "histogram_fraction":
                return drop_metadata(Estimated(call.args[-1], vector, [Question(parameters, call.args[0])]))
            case "histogram_quantiles":
                questions = [Question([each], at) for each, at in zip(parameters, call.args[2:], strict=True)]
                estimated = Estimated(call.args[0], vector, questions)
                return drop_metadata(label_quantiles(estimated, texts[0], parameters, grid))
            case "label_replace":
                return label_replace(vector, *texts)
            case "label_join":
                return label_join(vector, texts[0], texts[1], texts[2:])
            case "sort" | "sort_desc":
                return sort_by_value(vector, descending=name == "sort_desc")
            case "sort_by_label" | "sort_by_label_desc":
                return sort_by_labels(vector, texts, descending=name == "sort_by_label_desc")
            case "info":
                selector = self._timing.info_selector(call)
                return add_info(spare_metadata(vector), self._stored(selector, grid), selector.matchers, grid)
        return drop_metadata(Mapped(vector, ELEMENTWISE_FUNCTIONS[name], parameters))


# Chooses the planner for a whole query, given its expression.
NewPlanner = Callable[[Context, Expr], Planner]


def local_planner(context: Context, root: Expr) -> Planner:
    return Planner(context)


def _needs_only_totals(path: list[Expr]) -> bool:
    """There Prometheus reads no buckets, and marks each counter reset as it reads instead."""
    if not path or path[0].calls.isdisjoint(_READ_TOTALS):
        return False
    needs_totals = False
    for node in path:
        match node:
            case nodes.Subquery():
                return False
            case nodes.Binary() if node.op in TRIM_OPERATORS:
                return False
            case nodes.Call() if node.name in _READ_BUCKETS:
                return False
            case nodes.Call():
                needs_totals |= node.name in _READ_TOTALS
    return needs_totals


def _text(expr: Expr) -> str:
    literal = unwrap(expr)
    assert isinstance(literal, nodes.StringLiteral)
    return literal.value


def _absent_labels(argument: Expr) -> LabelTable:
    """What equality matchers say of the missing series, unless a later or negated one cancels it."""
    selector = unwrap(argument)
    if isinstance(selector, nodes.MatrixSelector):
        selector = selector.selector
    labels: dict[str, str] = {}
    matchers = selector.matchers if isinstance(selector, nodes.VectorSelector) else ()
    for matcher in sorted(matchers, key=lambda matcher: matcher.is_negated):
        if matcher.name != METRIC_NAME and (matcher.op is MatchOp.EQUAL or matcher.name in labels):
            labels[matcher.name] = "" if matcher.name in labels else valid_utf8(matcher.value)
    return LabelTable.from_dicts([labels])
