"""A SQL statement, and the PromQL queries within it."""

from collections.abc import Iterable
from functools import partial

from promlake.query.engine.engine import Engine, QueryResult
from promlake.query.guard.read import Attempt, Kind, Read
from promlake.query.guard.refusals import check_blocked, check_scanned
from promlake.query.guard.run import Observer
from promlake.query.meter import Cost, Meter
from promlake.query.promql.parser import parse
from promlake.query.sql.messages import Format, Summary
from promlake.query.sql.runner import STARTING_MEMORY_BYTES, SqlQuery, SqlRunner
from promlake.query.sql.source.reader_source import ReaderSource

from .expressions import range_grid, ranges_of


class SqlStatement(Read):
    """`observer` is told of its PromQL queries, as the guard's observers are of other reads."""

    # Known once the guard has a reply, since the body begins after it.
    summary: Summary

    def __init__(self, runner: SqlRunner, engine: Engine, observer: Observer, query: SqlQuery) -> None:
        super().__init__(Kind.SQL, query.text)
        self._runner, self._engine, self._observer, self._query = runner, engine, observer, query
        self.may_compress = query.format is not Format.PARQUET

    def estimate(self, attempt: Attempt) -> Cost:
        return Cost(memory_bytes=STARTING_MEMORY_BYTES)

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        if self._runner.max_rows_of(self._query) is None:
            attempt.meter.max_reply_bytes = Meter.max_reply_bytes  # A stream holds no more for being long.
        source = ReaderSource(attempt.reader, attempt.meter, partial(self._evaluate, attempt))
        return self._runner.run(self._query, source, attempt.meter, self._keep_summary)

    def _evaluate(self, attempt: Attempt, text: str, start_ms: int, end_ms: int, step_ms: int) -> QueryResult:
        """With the checks that the guard makes of a range query, except for those of its reply."""
        grid = range_grid(start_ms, end_ms, step_ms)
        expression = parse(text)
        read = _InnerQuery(Kind.QUERY_RANGE, text)
        read.ranges = ranges_of(self._engine, expression, grid)
        check_blocked(read, attempt.settings)
        self._observer(read.kind, text, read.ranges)
        check_scanned(Cost(series=read.count(attempt).series), attempt.settings, is_estimate=True)
        prepared = self._engine.prepare(attempt.reader, expression, grid, attempt.meter)
        check_scanned(prepared.estimate, attempt.settings, is_estimate=True)
        return prepared.run()

    def _keep_summary(self, summary: Summary) -> None:
        self.summary = summary


class _InnerQuery(Read):
    """Only for the guard's checks. Its rows go to the statement."""

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        return ()
