"""SQL and PromQL results from a server, as Polars frames."""

import os
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

import polars as pl

from promlake.common.errors import BadInputError, IncompleteAnswerError
from promlake.common.units import now_ms, relative_time_ms
from promlake.query.sql.messages import Format, IncompleteAnswerWarning, Parameters, Summary

from .files import write_file
from .http_api import HttpApi
from .result_table import is_annotation, result_table, summary_of

# `now`, `now-1h`, Unix seconds, RFC 3339 text, or a datetime, which is in UTC if it has no zone.
Time = float | str | datetime
_FILE_FORMATS = (Format.CSV, Format.ARROW, Format.PARQUET)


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

    def sql(self, query: str, parameters: Parameters = None) -> pl.DataFrame:
        """`parameters` is a list for `?`, or a dict for `$name`."""
        with self._api.sql(query, parameters) as (rows, summary):
            self._admit(summary, stacklevel=3)
            return pl.DataFrame(rows.read_all())

    def sql_batches(self, query: str, parameters: Parameters = None) -> Iterator[pl.DataFrame]:
        """A result of any size, some rows at a time."""
        with self._api.sql(query, parameters) as (rows, summary):
            self._admit(summary, stacklevel=3)
            yield from map(pl.DataFrame, rows)

    def sql_to_file(self, query: str, path: str | os.PathLike[str], parameters: Parameters = None) -> None:
        """A result of any size, in the format of the suffix. A failed query writes no file."""
        suffix = Path(path).suffix.lower().removeprefix(".")
        if suffix not in _FILE_FORMATS:
            raise BadInputError(f"no format has the suffix of {path}: use .csv, .arrow or .parquet")
        with self._api.sql_reply(query, parameters, Format(suffix)) as (pieces, summary):
            self._admit(summary, stacklevel=3)
            write_file(Path(path), pieces)

    def query(self, query: str, time: Time | None = None) -> pl.DataFrame:
        """A column for each label, then `ts` and `value`."""
        return self._promql({"query": query} | ({} if time is None else {"time": _time_text(time, now_ms())}))

    def query_range(self, query: str, start: Time, end: Time, step: float | str | timedelta) -> pl.DataFrame:
        """As `query`, with a row for each series and step."""
        step_text = str(step.total_seconds() if isinstance(step, timedelta) else step)
        present_ms = now_ms()
        times = {"start": _time_text(start, present_ms), "end": _time_text(end, present_ms)}
        return self._promql({"query": query, **times, "step": step_text})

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


def _time_text(time: Time, present_ms: int) -> str:
    if isinstance(time, datetime):
        return str((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
    try:
        time_ms = relative_time_ms(str(time), present_ms)
    except ValueError:
        raise BadInputError(f"{time!r:.100} is not a time like now-1h") from None
    return str(time if time_ms is None else time_ms / 1000)
