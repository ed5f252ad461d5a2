"""A SQL statement."""

from collections.abc import Iterable

from promlake.query.guard.read import Attempt, Kind, Read
from promlake.query.meter import Cost
from promlake.query.sql.messages import Format, Summary
from promlake.query.sql.runner import STARTING_MEMORY_BYTES, SqlRunner


class SqlStatement(Read):
    # Known once the guard has a reply, since the body begins after it.
    summary: Summary

    def __init__(self, runner: SqlRunner, text: str, wanted: Format, limit: int, allow_partial: bool) -> None:
        super().__init__(Kind.SQL, text)
        self._runner, self._format, self._limit, self._allow_partial = runner, wanted, limit, allow_partial
        self.may_compress = wanted is not Format.PARQUET

    def estimate(self, attempt: Attempt) -> Cost:
        return Cost(memory_bytes=STARTING_MEMORY_BYTES)

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        return self._runner.run(
            self.text, self._format, self._limit, self._allow_partial, attempt.meter, self._keep_summary
        )

    def _keep_summary(self, summary: Summary) -> None:
        self.summary = summary
