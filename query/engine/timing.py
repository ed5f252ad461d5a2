"""Which times each part of an expression is evaluated at, and which samples that needs."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp
from promlake.query.promql.nodes import (
    Call,
    Edges,
    Expr,
    MatrixSelector,
    Paren,
    Subquery,
    VectorSelector,
    children,
    unwrap,
    walk,
)

from .grid import Grid

# Stands for the function that picks a series' latest sample.
INSTANT_SELECTOR = "selector"
_SELECTORS = (VectorSelector, MatrixSelector)


class SelectorRange(NamedTuple):
    """A selector and the times that it reads, both ends included.

    Those are windows of `length_ms`, a step apart, for `function`. A lone window has the step 0, and samples
    that are themselves the answer have no function.
    """

    selector: VectorSelector
    start_ms: int
    end_ms: int
    step_ms: int = 0
    length_ms: int = 0
    function: str | None = None


class Window(NamedTuple):
    """At a step `t`, the samples in `(t - offset - length, t - offset]`. `at_ms` stands in for every `t`.

    With `edges`, it also has those up to `margin_ms` before that, and if it is smoothed, as long after.
    """

    length_ms: int
    offset_ms: int = 0
    at_ms: int | None = None
    edges: Edges = None
    margin_ms: int = 0

    @property
    def is_smoothed(self) -> bool:
        return self.edges == "smoothed"

    def with_margins(self) -> "Window":
        """The plain window that has the same samples."""
        lead_ms = self.margin_ms * self.is_smoothed
        return Window(self.length_ms + self.margin_ms + lead_ms, self.offset_ms - lead_ms, self.at_ms)

    def ends_ms(self, grid: Grid) -> NDArray[np.int64]:
        if self.at_ms is None:
            return grid.times_ms(-self.offset_ms)
        return np.full(grid.size, self.at_ms - self.offset_ms)

    def span_ms(self, grid: Grid) -> tuple[int, int]:
        """The first and last time in any window."""
        if self.edges:
            return self.with_margins().span_ms(grid)
        first, last = (grid.start_ms, grid.end_ms) if self.at_ms is None else (self.at_ms, self.at_ms)
        return first - self.offset_ms - self.length_ms + 1, last - self.offset_ms

    def inner_grid(self, grid: Grid, step_ms: int) -> Grid:
        """A subquery's steps: the multiples of `step_ms` in the span. There may be none."""
        start_ms, end_ms = self.span_ms(grid)
        start_ms += -start_ms % step_ms
        return Grid(start_ms, step_ms, max((end_ms - start_ms) // step_ms + 1, 0))


class Timing(NamedTuple):
    """`grid` is that of the whole query, which `@ start()` and `@ end()` refer to."""

    grid: Grid
    lookback_ms: int
    default_subquery_step_ms: int

    def window(self, node: VectorSelector | MatrixSelector | Subquery, function: str | None = None) -> Window:
        """`function` is the one that takes the node."""
        modified = node.selector if isinstance(node, MatrixSelector) else node
        at_ms = modified.at
        if isinstance(at_ms, str):
            at_ms = self.grid.start_ms if at_ms == "start" else self.grid.requested_end_ms
        edges = modified.edges if isinstance(modified, VectorSelector) else None
        if not isinstance(node, VectorSelector):
            return Window(node.range_ms, modified.offset_ms, at_ms, edges, self.lookback_ms if edges else 0)
        if edges == "smoothed" and function != "timestamp":
            return Window(0, node.offset_ms, at_ms, edges, self.lookback_ms)
        return Window(self.lookback_ms, node.offset_ms, at_ms)

    def step_ms(self, subquery: Subquery) -> int:
        return subquery.step_ms or self.default_subquery_step_ms

    def step_counts(self, expr: Expr, grid: Grid) -> list[int]:
        """The grid's, and then those of each subquery."""
        counts, pending = [grid.size], [(expr, grid)]
        while pending:
            node, steps = pending.pop()
            if isinstance(node, Subquery):
                steps = self.window(node).inner_grid(steps, self.step_ms(node))
                counts.append(steps.size)
            pending += [(child, steps) for child in children(node)]
        return counts

    def info_selector(self, call: Call) -> VectorSelector:
        """What `info()` reads. It follows the `offset` and `@` of its argument's first selector."""
        given = unwrap(call.args[1]) if len(call.args) > 1 else None
        matchers = given.matchers if isinstance(given, VectorSelector) else ()
        if not (of_names := [matcher for matcher in matchers if matcher.name == METRIC_NAME]):
            matchers = (Matcher(METRIC_NAME, MatchOp.EQUAL, "target_info"), *matchers)
        elif all(matcher.is_negated for matcher in of_names):
            matchers = (Matcher(METRIC_NAME, MatchOp.REGEX, ".+_info"), *matchers)
        first = next((node for node in walk(call.args[0]) if isinstance(node, VectorSelector)), None)
        if first is None:
            return VectorSelector(matchers)
        return VectorSelector(matchers, offset_ms=first.offset_ms, at=first.at)

    def selector_range(
        self, node: VectorSelector | MatrixSelector, grid: Grid, function: str | None = None
    ) -> SelectorRange:
        return self.range_in(self.window(node, function), node, grid, function)

    def range_in(
        self, window: Window, node: VectorSelector | MatrixSelector, grid: Grid, function: str | None
    ) -> SelectorRange:
        """For a caller that already has the node's window."""
        step_ms = grid.step_ms if grid.size > 1 and window.at_ms is None else 0
        selector, function = (
            (node, INSTANT_SELECTOR) if isinstance(node, VectorSelector) else (node.selector, function)
        )
        if function and window.edges:  # Another function, as far as rollups are concerned.
            function = f"{window.edges} {function}"
        return SelectorRange(selector, *window.span_ms(grid), step_ms, window.length_ms, function)

    def selector_ranges(self, expr: Expr, grid: Grid, function: str | None = None) -> list[SelectorRange]:
        """`function` is the one that takes `expr`."""
        if isinstance(expr, _SELECTORS):
            return [self.range_in(self.window(expr, function), expr, grid, function)]
        if isinstance(expr, Subquery):
            inner = self.window(expr).inner_grid(grid, self.step_ms(expr))
            return self.selector_ranges(expr.expr, inner) if inner.size else []
        if isinstance(expr, Paren):
            return self.selector_ranges(expr.expr, grid, function)
        function, operands = (expr.name, expr.args) if isinstance(expr, Call) else (None, children(expr))
        if function == "info":
            function, operands = None, (operands[0], self.info_selector(cast(Call, expr)))
        ranges = []
        for operand in operands:
            ranges += self.selector_ranges(operand, grid, function)
        return ranges
