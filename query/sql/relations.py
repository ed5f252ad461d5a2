"""The SQL behind each view and table macro, written anew for every query."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from promlake.query.flat_labels import column_names

from .quoting import identifier, literal
from .scan_request import Ask, Relation, Test
from .scans import COLUMNS, LABEL_COLUMNS, SOURCES_SCHEMA, Scan

# These have a column for each label.
FLAT_RELATIONS = {"metric_table": Relation.SAMPLES, "metric_rollups": Relation.ROLLUPS}

_scan_numbers = itertools.count()


class Call(NamedTuple):
    """What a view or a macro asks for. The end is not included, except by PromQL.

    `subject` is a metric's name, a PromQL query, or a team and a job. The last three are for `shortcuts`:
    labels to add as LABEL_COLUMNS, a LIKE pattern for the metric, and more hidden columns.
    """

    name: str
    subject: Any
    start_us: int
    end_us: int
    step_ms: int = 0
    labels: Sequence[str] = ()
    like: str | None = None
    hidden: Sequence[str] = ()


class Scans:
    """Those of one statement, by their numbers."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.by_number: dict[int, Scan] = {}

    def sql_of(self, call: Call) -> str:
        if call.name == "metadata":
            return _metadata(self.ask("metadata"))
        if call.name == Relation.PROMQL:
            return self._promql(call)
        span_ms = (-(-call.start_us // 1000), (call.end_us - 1) // 1000)
        if call.name in (Relation.GPU_USAGE, Relation.JOB_REPORT):
            relation, scan = Relation(call.name), Scan(self.ask, span_ms, job=call.subject or ())
            return self._select(relation, list(map(identifier, COLUMNS[relation])), scan)
        tests = [] if call.subject is None else [("__name__", Test.ONE_OF, [call.subject])]
        tests += [] if call.like is None else [("__name__", Test.LIKE, [call.like])]
        if call.name in FLAT_RELATIONS:
            relation, labels = FLAT_RELATIONS[call.name], self.ask("label_names", call.subject, *span_ms)
            columns, labels = _flat_columns(relation, labels)
        else:
            relation, labels = Relation(call.name), call.labels
            columns = [*map(identifier, COLUMNS[relation]), *LABEL_COLUMNS[: len(labels)]]
        columns += map(identifier, call.hidden)
        return self._select(relation, columns, Scan(self.ask, span_ms, tests, labels))

    def _promql(self, call: Call) -> str:
        span_ms = (call.start_us // 1000, call.end_us // 1000)
        result, names = self.ask("promql", call.subject, *span_ms, call.step_ms)
        columns, labels = _flat_columns(Relation.PROMQL, names)
        return self._select(Relation.PROMQL, columns, Scan(self.ask, span_ms, (), labels, result))

    def _select(self, relation: Relation, columns: Sequence[str], scan: Scan) -> str:
        self.by_number[number := next(_scan_numbers)] = scan
        return f"SELECT {', '.join(columns)} FROM {SOURCES_SCHEMA}.{relation} WHERE scan = {number}"


def _flat_columns(relation: Relation, labels: Sequence[str]) -> tuple[list[str], list[str]]:
    """What to select, and the labels for LABEL_COLUMNS. Any more come from the map."""
    own = [name for name in COLUMNS[relation] if name not in ("metric", "labels")]
    names = column_names(labels, own)
    direct = dict(zip(names, LABEL_COLUMNS, strict=False))
    sources = (
        {name: f"labels[{literal(name)}]" for name in names} | {"__name__": "nullif(metric, '')"} | direct
    )
    columns = [f"{sources[label]} AS {identifier(name)}" for label, name in names.items()]
    return [*columns, *map(identifier, own)], list(direct)


def _metadata(rows: Sequence[Sequence[str]]) -> str:
    return (
        "SELECT entry[1] AS metric, entry[2] AS type, entry[3] AS help, entry[4] AS unit"
        f" FROM unnest(from_json({literal(orjson.dumps(rows).decode())}, '[[\"VARCHAR\"]]')) entries(entry)"
    )
