"""What the reads that take a PromQL expression share."""

from collections.abc import Hashable, Sequence

from promlake.common.errors import BadInputError
from promlake.query.engine import timing
from promlake.query.engine.engine import Engine, Grid
from promlake.query.guard.read import Kind, Read, SelectorRange
from promlake.query.promql.nodes import Expr, VectorSelector, unwrap
from promlake.query.promql.parser import parse

MAX_STEPS = 11_000


def range_grid(start_ms: int, end_ms: int, step_ms: int) -> Grid:
    """The steps of a range query, within Prometheus's limit."""
    if end_ms < start_ms:
        raise BadInputError('invalid parameter "end": end timestamp must not be before start time')
    if step_ms <= 0:
        raise BadInputError('invalid parameter "step": it must be positive, and at least one millisecond')
    if (end_ms - start_ms) // step_ms > MAX_STEPS:
        raise BadInputError(
            f"exceeded maximum resolution of {MAX_STEPS:,} points per timeseries. "
            "Lengthen the step or shorten the time range."
        )
    return Grid.range(start_ms, end_ms, step_ms)


def parse_query(text: str) -> Expr:
    try:
        return parse(text)
    except BadInputError as error:
        raise BadInputError(f'invalid parameter "query": {error}') from None


def ranges_of(engine: Engine, expr: Expr, grid: Grid, lookback_ms: int | None = None) -> list[SelectorRange]:
    return for_guard(engine.selector_ranges(expr, grid, lookback_ms))


def for_guard(wanted: Sequence[timing.SelectorRange]) -> list[SelectorRange]:
    return [SelectorRange(each.selector.matchers, each.start_ms, each.end_ms) for each in wanted]


class ExpressionRead(Read):
    """`options` is whatever else changes the answer."""

    _expr: Expr
    _wanted: Sequence[timing.SelectorRange]

    def __init__(
        self, kind: Kind, engine: Engine, text: str, grid: Grid, lookback_ms: int | None, options: Hashable
    ) -> None:
        key = (grid.start_ms, grid.step_ms, grid.size, grid.is_instant, lookback_ms, options)
        super().__init__(kind, text, key)
        self._engine, self._grid, self._lookback_ms, self.step_ms = engine, grid, lookback_ms, grid.step_ms

    @property
    def _is_bare_selector(self) -> bool:
        """Only then can the size of the reply be foreseen."""
        return isinstance(unwrap(self._expr), VectorSelector)

    def parse(self) -> Sequence[SelectorRange]:
        self._expr = parse_query(self.text)
        self._wanted = self._engine.selector_ranges(self._expr, self._grid, self._lookback_ms)
        return for_guard(self._wanted)
