"""DuckDB as promlake sets it up."""

import re

import duckdb

from promlake.common.errors import IncompleteAnswerError

# Errors in a query's text, as against those met while it runs.
MISTAKES = (duckdb.ParserException, duckdb.SyntaxException, duckdb.BinderException, duckdb.CatalogException)
# A confined query is also denied a folder that was made after it began.
_MISSING_FILE = re.compile(
    r"(IO Error|FileNotFoundError).*(No files found that match|No such file or directory)|PermissionError: "
)

# How DuckDB passes on an error from a callback.
_TRACEBACK = re.compile(
    r"(?:Traceback \(most recent call last\):\n(?: .*\n)*|while executing the UDF: )[\w.]+(?:Error|Warning): "
)
_INCOMPLETE = re.compile(r"IncompleteAnswer(Error|Warning): ")
_NEEDS_SERIES_ID = (
    "\nincrease(value, ts) and rate(value, ts) tell series apart by series_id: select it in the subquery, "
    "or name what identifies a series, as in increase(value, ts, labels)."
)


def open_database(**settings: str | int | bool) -> duckdb.DuckDBPyConnection:
    """An empty database in UTC that downloads nothing."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **settings})
    # A NaN is an ordinary value, which Parquet's statistics leave out.
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL parquet_can_have_nan = true")
    return connection


def is_about_a_missing_file(error: Exception) -> bool:
    """Whether a query probably lost a race with a rewrite, and is worth running again."""
    return _MISSING_FILE.search(str(error)) is not None


def is_incomplete(error: Exception) -> bool:
    return isinstance(error, IncompleteAnswerError) or _INCOMPLETE.search(str(error)) is not None


def message_of(error: Exception) -> str:
    message = _TRACEBACK.split(str(error))[-1]
    return message + _NEEDS_SERIES_ID if 'column "series_id" not found' in message else message
