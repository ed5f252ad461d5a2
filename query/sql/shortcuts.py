"""Rewrites the usual forms of a query so that the scan does their work. The result stays the same.

In a SELECT from a single view or macro:
- `labels['x']` becomes a column, which is looked up once for each series, and whose filters reach the index.
- `increase(value, ts)` and `rate` no longer keep and sort every sample. See `counters`.
- `count`, `sum` and `avg` of `value` add up hourly totals, if nothing else looks at `value` or `ts`.
- `metric LIKE '…'` reaches the index too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import orjson

from .counters import POSITIONED_ARGUMENTS
from .database import nodes_of
from .quoting import FIRST_TIME_US, LAST_TIME_US, literal
from .scan_request import POSITION_COLUMNS, TOTAL_COLUMNS
from .scans import LABEL_COLUMNS

Node = dict[str, Any]

# Each view or macro, with the numbers of arguments that it may have.
_ARGUMENT_COUNTS = {
    **dict.fromkeys(("samples", "series", "histograms", "exemplars", "rollups"), (0,)),
    **dict.fromkeys(("samples_between", "histograms_between", "exemplars_between", "rollups_between"), (2,)),
    **dict.fromkeys(("metric_table", "counter_steps"), (1, 3)),
}
_CLAUSES = ("select_list", "where_clause", "group_expressions", "having", "qualify", "modifiers")
_TABLE_OPTIONS = ("sample", "column_name_alias", "at_clause")
_CALL_OPTIONS = ("filter", "distinct", "export_state", "schema")
_SAMPLE_TABLES = ("samples", "samples_between", "metric_table")
_COUNT = "coalesce(sum(promlake_count), 0)::BIGINT"
_FROM_TOTALS = {
    "count_star": _COUNT,
    "count": _COUNT,
    "sum": "sum(promlake_sum)",
    "avg": "sum(promlake_sum) / sum(promlake_count)",
}
# Any other function may be an aggregate, or a macro of one, which would notice that there are fewer rows.
_SCALAR_FUNCTIONS = ("round", "lower", "upper", "date_trunc", "strftime", "regexp_extract", "regexp_replace")


def with_shortcuts(connection: duckdb.DuckDBPyConnection, text: str) -> str | None:
    """None if it has none of those forms. The views' names must mean what they did on a new connection."""
    if not any(word in text.lower() for word in ("labels", "increase", "rate", "like", *_FROM_TOTALS)):
        return None
    syntax = _Syntax(connection)
    tree = syntax.tree_of(text)
    if tree["error"]:
        return None
    own_names = {
        entry["key"].lower() for node in nodes_of(tree) for entry in node.get("cte_map", {}).get("map", ())
    }
    selects = [_Select(syntax, node) for node in nodes_of(tree) if node.get("type") == "SELECT_NODE"]
    selects = [select for select in selects if select.is_plain() and select.table not in own_names]
    if not selects or _meaning_of(syntax.tree_of(syntax.text_of(tree))) != _meaning_of(tree):
        return None
    _name_subqueries(syntax, tree)
    return syntax.text_of(tree) if sum(select.rewrite() for select in selects) else None


class _Syntax:
    """DuckDB's own parser and printer."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def tree_of(self, text: str) -> Node:
        return orjson.loads(self._connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()[0][0])

    def text_of(self, tree: Node) -> str:
        serialized = orjson.dumps(tree).decode()
        return self._connection.execute("SELECT json_deserialize_sql(?::JSON)", [serialized]).fetchall()[0][0]

    def select_of(self, text: str) -> Node:
        return self.tree_of(text)["statements"][0]["node"]

    def name_of(self, expression: Node) -> str:
        """Of a result's column that has no alias."""
        tree = self.tree_of("SELECT 1")
        tree["statements"][0]["node"]["select_list"] = [expression]
        return self.text_of(tree).removeprefix("SELECT ")


class _Select:
    def __init__(self, syntax: _Syntax, node: Node) -> None:
        self._syntax, self._node, self._from = syntax, node, node["from_table"]
        named = self._from.get("function", self._from)
        self.table = ".".join(named.get("qualified_name", {}).get("path", ())).lower()
        self._arguments = named.get("arguments", [])
        self._alias = self._from.get("alias") or self.table

    def is_plain(self) -> bool:
        """Whether it reads one view or macro, and would not notice more columns in it."""
        if len(self._arguments) not in _ARGUMENT_COUNTS.get(self.table, ()):
            return False
        clauses = list(nodes_of([self._node[clause] for clause in _CLAUSES]))
        whole_rows = sum(_read_by(node) == [self._alias.lower()] for node in clauses)
        orders = (order for modifier in self._node["modifiers"] for order in modifier.get("orders", ()))
        stars = sum(node.get("class") in ("STAR", "POSITIONAL_REFERENCE") for node in clauses)
        return not (
            any(self._from.get(option) for option in _TABLE_OPTIONS)
            or self._from.get("with_ordinality") == "WITH_ORDINALITY"
            or any(argument["name"] for argument in self._arguments)
            or stars > sum(_is_all(order["expression"]) for order in orders)
            or whole_rows > sum(len(call["arguments"]) == 3 for call in self._counter_calls())
        )

    def rewrite(self) -> bool:
        """False if there is nothing to gain."""
        lookups, calls, like = self._label_lookups(), self._counter_calls(), self._metric_pattern()
        totals = self._total_calls()
        if not (lookups or calls or like or totals):
            return False
        changed = {id(node) for node in (*(node for node, _ in lookups), *calls, *totals)}
        for item in self._node["select_list"]:
            if not item["alias"] and any(id(node) in changed for node in nodes_of(item)):
                item["alias"] = self._syntax.name_of(item)
        labels = list(dict.fromkeys(label for _, label in lookups))
        for node, label in lookups:
            self._replace(node, LABEL_COLUMNS[labels.index(label)])
        for node in calls:
            self._replace(
                node, f"promlake_{node['function_name'].lower()}({', '.join(POSITIONED_ARGUMENTS)})"
            )
        for node in totals:
            self._replace(node, _FROM_TOTALS[node["function_name"].lower()])
        hidden = POSITION_COLUMNS if calls else TOTAL_COLUMNS if totals else ()
        self._node["from_table"] = self._scan(labels, like, hidden)
        return True

    def _scan(self, labels: list[str], like: str | None, hidden: Sequence[str]) -> Node:
        scan = self._syntax.select_of(
            f"FROM promlake_scan({literal(self.table.removesuffix('_between'))}, NULL,"
            f" make_timestamptz({FIRST_TIME_US}), make_timestamptz({LAST_TIME_US}),"
            f" [{', '.join(map(literal, labels))}], {literal(like) if like else 'NULL'}, {list(hidden)})"
        )["from_table"]
        first = 2 if self.table.endswith("_between") else 1
        scan["function"]["arguments"][first : first + len(self._arguments)] = self._arguments
        return scan | {"alias": self._alias}

    def _replace(self, node: Node, expression: str) -> None:
        replacement = self._syntax.select_of(f"SELECT {expression}")["select_list"][0] | {
            "alias": node["alias"]
        }
        node.clear()
        node.update(replacement)

    def _label_lookups(self) -> list[tuple[Node, str]]:
        is_grouped = any(self._is_column(node, "labels") for node in self._node["group_expressions"])
        is_alias = any(item["alias"].lower() == "labels" for item in self._node["select_list"])
        if is_grouped or is_alias or self.table == "metric_table":
            return []
        lookups = [
            (node, label)
            for node in self._expressions()
            if node.get("type") == "ARRAY_EXTRACT" and self._is_column(node["children"][0], "labels")
            if (label := _text_of(node["children"][1])) and label != "__name__"
        ]
        return lookups if len({label for _, label in lookups}) <= len(LABEL_COLUMNS) else []

    def _counter_calls(self) -> list[Node]:
        def is_usual(call: Node) -> bool:
            match [argument["expression"] for argument in call["arguments"] if not argument["name"]]:
                case [value, ts, *table] if [_names_of(node) for node in table] in (
                    [],
                    [[self._alias.lower()]],
                ):
                    return _is_bare(call) and self._is_column(value, "value") and self._is_column(ts, "ts")
            return False

        if self.table not in _SAMPLE_TABLES:
            return []
        calls = (node for node in self._expressions() if node.get("class") == "FUNCTION")
        return [
            call for call in calls if call["function_name"].lower() in ("increase", "rate") and is_usual(call)
        ]

    def _total_calls(self) -> list[Node]:
        nodes = list(self._expressions())
        functions = [node for node in nodes if node.get("class") == "FUNCTION" and not node["is_operator"]]
        calls = [node for node in functions if node["function_name"].lower() not in _SCALAR_FUNCTIONS]
        arguments = [argument["expression"] for call in calls for argument in call["arguments"]]
        is_possible = (
            self.table in _SAMPLE_TABLES
            and not self._node["sample"]
            and not any(node.get("class") in ("SUBQUERY", "LAMBDA", "WINDOW") for node in nodes)
            and all(call["function_name"].lower() in _FROM_TOTALS and _is_bare(call) for call in calls)
            and all(len(call["arguments"]) == (call["function_name"] != "count_star") for call in calls)
            and all(self._is_column(argument, "value") for argument in arguments)
            and sum(not {"value", "ts"}.isdisjoint(_read_by(node)) for node in nodes) == len(arguments)
        )
        return calls if is_possible else []

    def _metric_pattern(self) -> str | None:
        where = self._node["where_clause"] or {}
        for test in where["children"] if where.get("type") == "CONJUNCTION_AND" else [where]:
            if test.get("function_name") == "~~" and self.table != "metric_table":
                column, pattern = (argument["expression"] for argument in test["arguments"])
                if self._is_column(column, "metric"):
                    return _text_of(pattern)
        return None

    def _expressions(self) -> Iterator[Node]:
        """Not those within subqueries and lambdas, where a name may mean something else."""
        clauses = [self._node[clause] for clause in _CLAUSES]
        return nodes_of(clauses, lambda node: node.get("class") not in ("SUBQUERY", "LAMBDA"))

    def _is_column(self, node: Node, name: str) -> bool:
        return _names_of(node) in ([name], [self._alias.lower(), name])


def _name_subqueries(syntax: _Syntax, tree: Node) -> None:
    """A column without an alias is named by its text, which is about to change."""
    items = [item for node in nodes_of(tree) for item in node.get("select_list", ()) if not item["alias"]]
    for item in items:
        kinds = {node.get("class") for node in nodes_of(item, lambda node: node.get("class") != "SUBQUERY")}
        if "SUBQUERY" in kinds and "STAR" not in kinds:
            item["alias"] = syntax.name_of(item)


def _is_all(order: Node) -> bool:
    """ORDER BY ALL is parsed as a star, though it means the columns of the result."""
    return order.get("class") == "STAR" and not order["expr"]


def _is_bare(call: Node) -> bool:
    return not any(call[option] for option in _CALL_OPTIONS) and not call["order_bys"]["orders"]


def _names_of(node: Node) -> list[str]:
    return [name.lower() for name in node.get("column_names", ())]


def _read_by(node: Node) -> list[str]:
    """The names of a column, also in a call like `ts.strftime('%M')`, where they are parsed as a schema."""
    return _names_of(node) or [node[part].lower() for part in ("catalog", "schema") if node.get(part)]


def _text_of(node: Node) -> str | None:
    return node["literal"]["text"] if node.get("literal", {}).get("kind") == "STRING" else None


def _meaning_of(tree: Any) -> Any:
    """The tree without its places in the text."""
    if isinstance(tree, dict):
        return {
            key: _meaning_of(value) for key, value in tree.items() if not key.startswith("query_location")
        }
    return list(map(_meaning_of, tree)) if isinstance(tree, list) else tree
