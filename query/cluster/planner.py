"""Plans a large query as usual, but for the parts that are worth sending to Ray.

Those are per-series expressions. Under an aggregation without a parameter, such as `sum` or `stddev`, a task
returns a partial aggregate for each group. Under anything else, such as `topk`, it returns each series.
"""

from promlake.model.tables import Table
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.operators.aggregations import Folded
from promlake.query.engine.operators.base import Operator
from promlake.query.engine.planner import Planner
from promlake.query.promql.nodes import Aggregate, Expr, unwrap

from .dispatch import Dispatcher
from .operators import Operand, RemoteFolded, RemoteSeries
from .per_series import is_per_series

# Series that come back whole must have shrunk this much, or receiving them costs as much as computing them.
_SAMPLES_PER_CELL = 4


class RayPlanner(Planner):
    """A selector with fewer than `min_samples` is read here."""

    def __init__(self, context: Context, dispatcher: Dispatcher, min_samples: int) -> None:
        super().__init__(context)
        self._dispatcher = dispatcher
        self._min_samples = min_samples
        self._is_in_operand = False

    def vector(self, expr: Expr, grid: Grid) -> Operator:
        node = unwrap(expr)
        fold = node if isinstance(node, Aggregate) and node.param is None else None
        inner = node if fold is None else fold.expr
        if self._is_in_operand or (grid.size > 1 and expr.is_timeless) or not is_per_series(inner):
            return super().vector(expr, grid)
        points_before = self._context.subquery_points
        self._is_in_operand = True
        vector = super().vector(inner, grid)
        self._is_in_operand = False
        subquery_points = self._context.subquery_points - points_before
        least_samples = _SAMPLES_PER_CELL * vector.labels.size * grid.size if fold is None else 0
        operand = self._operand(inner, vector, grid, subquery_points, least_samples)
        if fold is None:
            return vector if operand is None else RemoteSeries(vector, operand)
        return Folded(fold, vector) if operand is None else RemoteFolded(fold, vector, operand)

    def _operand(
        self, expr: Expr, vector: Operator, grid: Grid, subquery_points: int, least_samples: int
    ) -> Operand | None:
        context = self._context
        wanted = next(iter(context.timing.selector_ranges(expr, grid)), None)
        if wanted is None or not vector.labels.size:
            return None
        selection, samples = context.select(wanted), context.estimate_samples(wanted) + subquery_points
        # With fewer rows, some series end up with the same labels. Only one who sees them all can tell
        # whether that is an error.
        if vector.labels.size != len(selection) or selection.has_rows(Table.HISTOGRAMS):
            return None
        if samples < max(self._min_samples, least_samples):
            return None
        return Operand(context, self._dispatcher, expr, wanted, samples)
