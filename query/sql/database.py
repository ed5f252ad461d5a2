"""DuckDB as promlake sets it up."""

import re
from collections.abc import Callable, Iterator

import duckdb

from promlake.common.errors import BadInputError, ExecutionError, IncompleteAnswerError, PromlakeError

# Errors in a query's text, as against those met while it runs.
_MISTAKES = (duckdb.ParserException, duckdb.SyntaxException, duckdb.BinderException, duckdb.CatalogException)

# How DuckDB passes on an error from a callback.
_TRACEBACK = re.compile(
    r"(?:Traceback \(most recent call last\):\n(?: .*\n)*|while executing the UDF: )[\w.]+(?:Error|Warning): "
)
_INCOMPLETE = re.compile(r"IncompleteAnswer(Error|Warning): ")
_BAD_INPUT = re.compile(r"(BadInput|Parse)Error: ")
_LACKS_SERIES_ID = re.compile(r'"series_id" (not found|in struct)|column name "series_id"|struct_extract\(')
_SERIES_ID_HINT = (
    "\nincrease() and rate() tell series apart by series_id. In a subquery, select that column too. "
    "In a join, add the samples' table, as in increase(s.value, s.ts, s)."
)


def open_database(**settings: str | int | bool) -> duckdb.DuckDBPyConnection:
    """An empty database in UTC that downloads nothing."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **settings})
    # A NaN is an ordinary value, which Parquet's statistics leave out.
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL parquet_can_have_nan = true")
    return connection


def nodes_of(tree: object, may_enter: Callable[[dict], bool] = lambda node: True) -> Iterator[dict]:
    """Every object in a statement that `json_serialize_sql` has parsed."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values() if may_enter(node) else ()
        elif isinstance(node, list):
            pending += node


def error_type_of(error: Exception) -> type[PromlakeError]:
    if isinstance(error, IncompleteAnswerError) or _INCOMPLETE.search(str(error)):
        return IncompleteAnswerError
    is_mistake = isinstance(error, (*_MISTAKES, BadInputError)) or _BAD_INPUT.search(str(error))
    return BadInputError if is_mistake else ExecutionError


def message_of(error: Exception) -> str:
    message = _TRACEBACK.split(str(error))[-1]
    return message + _SERIES_ID_HINT if _LACKS_SERIES_ID.search(message) else message
