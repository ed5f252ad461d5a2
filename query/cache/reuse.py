"""Which expressions give the same value at a step, whatever range the step is part of."""

from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import MatchOp
from promlake.query.engine.operators.windows import adds_long_windows
from promlake.query.engine.plan import Overwritten
from promlake.query.promql.nodes import (
    Aggregate,
    Call,
    Expr,
    MatrixSelector,
    NumberLiteral,
    Subquery,
    VectorSelector,
    children,
    unwrap,
    walk,
)

_REORDERING = ("histogram_", "label_", "sort")


def is_stepwise(expr: Expr, step_ms: int, default_subquery_step_ms: int) -> bool:
    """If so, a range may be evaluated in parts, as long as its parts are also `agreeing`."""
    match expr:
        case VectorSelector() | Subquery() if expr.at is not None:
            return False
        case Subquery():
            step_ms = expr.step_ms or default_subquery_step_ms
        case Call(name="info") | Aggregate(op="count_values" | "limitk"):
            return False
        case Call() if expr.args and isinstance(window := unwrap(expr.args[0]), MatrixSelector | Subquery):
            if adds_long_windows(expr.name, window.range_ms // step_ms):
                return False
        case Aggregate(op="quantile" | "limit_ratio") if expr.param is not None:
            # Their warnings quote the parameter's extremes over the range.
            if not isinstance(unwrap(expr.param), NumberLiteral):
                return False
        case Aggregate(op="topk" | "bottomk") if not _keeps_storage_order(expr.expr):
            return False
    return all(is_stepwise(child, step_ms, default_subquery_step_ms) for child in children(expr))


def _keeps_storage_order(expr: Expr) -> bool:
    """Order breaks ties, and that of groups depends on which series the whole range selects."""
    nodes = list(walk(expr))
    selectors = [node for node in nodes if isinstance(node, VectorSelector)]
    return (
        len(selectors) == 1
        and any(m.name == METRIC_NAME and m.op is MatchOp.EQUAL for m in selectors[0].matchers)
        and not any(
            isinstance(node, Aggregate) or (isinstance(node, Call) and node.name.startswith(_REORDERING))
            for node in nodes
        )
    )


def lead_ms(expr: Expr, lookback_ms: int) -> int | None:
    """How far past a step its newest sample can lie; an offset makes it negative. None if it reads none."""
    if isinstance(expr, VectorSelector):
        return lookback_ms * (expr.edges == "smoothed") - expr.offset_ms
    leads = (lead_ms(child, lookback_ms) for child in children(expr))
    lead = max((lead for lead in leads if lead is not None), default=None)
    return lead - expr.offset_ms if lead is not None and isinstance(expr, Subquery) else lead


def agreeing(overwritten: Overwritten | None, earlier: Overwritten) -> Overwritten | None:
    """Both together. None if two series might end up with the same labels.

    That is an error even if they never have values at the same step, so no part of a range can show it.
    """
    if overwritten is None or any(earlier.get(at, values) != values for at, values in overwritten.items()):
        return None
    return earlier | overwritten
