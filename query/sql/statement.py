"""What the server accepts: one SELECT over the views. DuckDB's own parser decides what a text is."""

import re

import duckdb
import orjson

from promlake.common.errors import BadInputError

from .connection import PLAN_FUNCTION, TABLE_MACROS
from .database import nodes_of

# Other table functions read files, run further SQL or change DuckDB's state.
_TABLE_FUNCTIONS = (*TABLE_MACROS, "range", "generate_series", "unnest", "json_each", "json_tree")
_REFUSED_FUNCTIONS = (PLAN_FUNCTION, "write_log", "json_serialize_plan")
# DuckDB takes such a table name for a file.
_FILE_LIKE = re.compile(r"[./\\]")


def check_statement(connection: duckdb.DuckDBPyConnection, text: str) -> None:
    """Raises BadInputError, or DuckDB's error for bad syntax. Nothing is bound or run."""
    if "\0" in text:
        raise BadInputError("the query holds a NUL character: write it as chr(0)")
    ((serialized,),) = connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()
    try:
        tree = orjson.loads(serialized)
    except orjson.JSONDecodeError:
        raise BadInputError("the query is nested too deeply: name its parts in a WITH clause") from None
    if tree.get("error_type") == "parser":
        connection.extract_statements(text)  # Raises the same error, with the line and a pointer.
    if tree["error"] or len(tree["statements"]) != 1:
        raise BadInputError(
            "the server runs exactly one SELECT statement, and a PIVOT must list its columns with IN. "
            "For anything else, use `promlake sql` on the data directory."
        )
    for node in nodes_of(tree["statements"]):
        _check_node(node)


def _check_node(node: dict) -> None:
    kind = node.get("type")
    if kind == "TABLE_FUNCTION":
        name = node["function"].get("function_name", "").lower()
        if name not in _TABLE_FUNCTIONS:
            raise BadInputError(
                f"{name}() is not available on the server, which has these table functions: "
                f"{', '.join(_TABLE_FUNCTIONS)}. To read your own files, use `promlake sql` on the data "
                "directory."
            )
    elif kind == "BASE_TABLE":
        path = node["qualified_name"]["path"]
        if _FILE_LIKE.search("".join(path)):
            raise BadInputError(f"the server reads no files, only its views: {'.'.join(path)} is not one")
    elif kind in ("INSERT_QUERY_NODE", "UPDATE_QUERY_NODE", "DELETE_QUERY_NODE", "COPY_QUERY_NODE"):
        raise BadInputError("the server's SQL is read-only: a WITH clause may hold only SELECT statements")
    elif (name := str(node.get("function_name", "")).lower()) in _REFUSED_FUNCTIONS:
        raise BadInputError(f"{name}() is not available on the server")
