"""The reads of promlake's own rules. Their results stay in the process, so they have no reply."""

from collections.abc import Callable, Iterable, Sequence

from promlake.common import work
from promlake.query.engine.engine import Engine, Grid, QueryResult
from promlake.query.engine.kept_plans import PlanKey
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange, SeriesCount
from promlake.query.guard.refusals import check_listing
from promlake.query.meter import Cost, Meter
from promlake.query.promql.nodes import Expr
from promlake.storage.read.reader import Reader

from .expressions import for_guard


class RuleQuery(Read):
    # Set for a query that will run again, to keep its plan.
    plan_key: PlanKey | None = None

    def __init__(
        self, engine: Engine, text: str, expr: Expr, grid: Grid, through: Callable[[Reader], Reader]
    ) -> None:
        super().__init__(Kind.RULE, text)
        self._engine, self._expr, self._grid, self._through = engine, expr, grid, through
        self._result: QueryResult | None = None

    def parse(self) -> Sequence[SelectorRange]:
        self._wanted = self._engine.selector_ranges(self._expr, self._grid)
        return for_guard(self._wanted)

    def count(self, attempt: Attempt) -> SeriesCount:
        # A count serves to choose a queue, and a rule waits in none. The estimate meets the caps.
        return SeriesCount()

    def estimate(self, attempt: Attempt) -> Cost:
        attempt.reader.accept_partial()
        attempt.reader.will_repeat()
        reader = self._through(attempt.reader)
        prepared = attempt.prepared = self._engine.prepare(
            reader, self._expr, self._grid, attempt.meter, plan_key=self.plan_key, wanted=self._wanted
        )
        return prepared.estimate

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        if not attempt.is_tiny:
            attempt.reader.finish_selecting()
        result = attempt.prepared.run()
        if attempt.is_tiny and result.labels.is_sparse:
            raise work.TooSlowHere
        # The rule is about to write these labels out, as a reply would. This also loads all their columns,
        # which a tiny read must have before its reader closes.
        check_listing(result.labels, attempt.settings.max_reply_size)
        self._result = result
        return ()

    def take_result(self) -> QueryResult:
        result, self._result = self._result, None
        assert result is not None
        return result


class RuleInspection(Read):
    def __init__(self, text: str, work: Callable[[Reader, Meter], None]) -> None:
        super().__init__(Kind.RULE, text)
        self._work = work

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        attempt.reader.accept_partial()
        self._work(attempt.reader, attempt.meter)
        return ()
