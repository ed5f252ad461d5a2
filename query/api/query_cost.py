"""What a query would cost, without running it."""

from typing import Any

from promlake.query.engine.engine import Engine, Grid
from promlake.query.guard.prices import estimated_seconds
from promlake.query.guard.read import Attempt, Kind
from promlake.query.guard.refusals import expected_refusal

from .envelope import Envelope
from .expressions import ExpressionRead


class QueryCost(ExpressionRead):
    def __init__(self, engine: Engine, text: str, grid: Grid, lookback_ms: int | None) -> None:
        super().__init__(Kind.QUERY_COST, engine, text, grid, lookback_ms, None)

    def answer(self, attempt: Attempt) -> Envelope:
        reader, meter = attempt.reader, attempt.meter
        reader.will_show_costs()
        estimate = self._engine.prepare(reader, self._expr, self._grid, meter, self._lookback_ms).estimate
        counts = {"seriesTouched": estimate.series, "samplesScanned": estimate.samples}
        data: dict[str, Any] = {
            **counts,
            # Where the proposal for these routes in Prometheus puts them.
            "estimate": counts,
            "samplesByResolution": estimate.rows_by_resolution,
            "maxPoints": estimate.points,
            "memoryBytes": estimate.memory_bytes,
            "costSeconds": round(estimated_seconds(Kind.QUERY, estimate), 6),
        }
        if refusal := expected_refusal(estimate, self._is_bare_selector, attempt.settings):
            data["refusal"] = refusal
        return Envelope.around(data, reader.warnings)
