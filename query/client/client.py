"""SQL and PromQL results from a server, as Polars frames."""

import warnings
from datetime import UTC, datetime, timedelta
from typing import Self

import polars as pl

from promlake.common.errors import IncompleteAnswerError
from promlake.query.sql.messages import IncompleteAnswerWarning, Summary

from .http_api import HttpApi
from .result_table import is_annotation, result_table, summary_of

# Unix seconds, RFC 3339 text, or a datetime, which is in UTC if it has no zone.
Time = float | str | datetime


class Client:
    """Raises the errors of `promlake.common.errors`, and passes PromQL's annotations to `warnings`.

    An answer that was cut or may lack samples raises IncompleteAnswerError; with `allow_partial`, it warns.
    For basic authentication, put the name and password in the URL.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:9201",
        *,
        token: str | None = None,
        timeout_seconds: float = 300,
        ca_file: str | None = None,
        allow_partial: bool = False,
    ) -> None:
        self._api = HttpApi(url, token, timeout_seconds, ca_file)
        self._allow_partial = allow_partial

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._api.close()

    def sql(self, query: str) -> pl.DataFrame:
        rows, summary = self._api.sql(query)
        self._admit(summary, stacklevel=3)
        return pl.DataFrame(rows)

    def query(self, query: str, time: Time | None = None) -> pl.DataFrame:
        """A column for each label, then `ts` and `value`."""
        return self._promql({"query": query} | ({} if time is None else {"time": _time_text(time)}))

    def query_range(self, query: str, start: Time, end: Time, step: float | str | timedelta) -> pl.DataFrame:
        """As `query`, with a row for each series and step."""
        step_text = str(step.total_seconds() if isinstance(step, timedelta) else step)
        return self._promql(
            {"query": query, "start": _time_text(start), "end": _time_text(end), "step": step_text}
        )

    def _promql(self, parameters: dict[str, str]) -> pl.DataFrame:
        reply = self._api.promql(parameters)
        self._admit(summary_of(reply), stacklevel=4)
        for warning in filter(is_annotation, reply.get("warnings", ())):
            warnings.warn(warning, stacklevel=3)
        return pl.DataFrame(result_table(reply["data"]))

    def _admit(self, summary: Summary, stacklevel: int) -> None:
        if summary.warnings and not self._allow_partial:
            raise IncompleteAnswerError(summary.refusal)
        for warning in summary.warnings:
            warnings.warn(warning, IncompleteAnswerWarning, stacklevel)


def _time_text(time: Time) -> str:
    if isinstance(time, datetime):
        return str((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
    return str(time)
