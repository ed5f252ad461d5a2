"""DuckDB's side of a scan: it passes on a query's columns and filters, and spreads blocks out into rows.

Each relation is one Arrow source, made with the connection. A view names its `Scan` by a filter on the column
`scan`, which reaches the source with the query's own filters.

This is the only use of `duckdb._sources`, for which DuckDB's minor version is pinned. Its public way, a
dataset, has two faults. DuckDB takes one for a single row, and so loads all the samples into a join's hash
table. And a dataset must apply every filter to every row itself, which was measured at 150 ns a row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Node

from promlake.common.arrays import arrow_of, numpy_of
from promlake.model.tables import LABEL_MAP, PAYLOADS, TIMESTAMP, Table

from .filters import Filters
from .scan_request import (
    BLOCK_SIZES,
    COMPUTED,
    POSITION_COLUMNS,
    TOTAL_COLUMNS,
    Ask,
    Relation,
    ScanRequest,
    Test,
)

SOURCES_SCHEMA = "promlake"
# These hold whichever labels a scan names, and cost far less than looking in `labels` for each row.
LABEL_COLUMNS = tuple(f"promlake_label_{number}" for number in range(32))
ROLLUP_INTEGERS = (
    "count",
    "zero_count",
    "span_ms",
    "last_gap_ms",
    "shortest_gap_ms",
    "longest_gap_ms",
    "interval_ms",
)
ROLLUP_FLOATS = ("sum", "sum_error", "reset_sum", "min", "max", "first_value", "previous_value", "last_value")

_TEXT = pa.dictionary(pa.int32(), pa.string())
_NAMES = {"metric": _TEXT, "labels": pa.dictionary(pa.int32(), LABEL_MAP)}
_PLACE = {"date": pa.date32(), "hour": pa.int32(), "series_id": pa.int64()}
_STEPS = {"increase": pa.float64(), "seconds": pa.float64()}
_FOR_SHORTCUTS = {
    **dict(zip(POSITION_COLUMNS, (pa.int64(), pa.int64(), pa.float64()), strict=True)),
    **dict(zip(TOTAL_COLUMNS, (pa.int64(), pa.float64()), strict=True)),
}
_GPU = ("cluster", "node", "gpu", "uuid")


def _floats(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, pa.float64())


def _stored(payload: dict[str, pa.DataType]) -> dict[str, pa.DataType]:
    return {**_NAMES, "ts": TIMESTAMP, **payload, **_PLACE}


# Those of the views, in order.
COLUMNS: dict[Relation, dict[str, pa.DataType]] = {
    Relation.SAMPLES: _stored({"value": pa.float64()}),
    Relation.HISTOGRAMS: _stored({each.name: each.type for each in PAYLOADS[Table.HISTOGRAMS]}),
    Relation.EXEMPLARS: _stored({"value": pa.float64(), "exemplar_labels": LABEL_MAP}),
    Relation.SERIES: {**_NAMES, "date": pa.date32(), "series_id": pa.int64(), "fingerprint": pa.binary(16)},
    Relation.COUNTER_STEPS: _stored({"value": pa.float64(), **_STEPS}),
    Relation.ROLLUPS: _stored(
        dict.fromkeys(ROLLUP_INTEGERS, pa.int64()) | dict.fromkeys(ROLLUP_FLOATS, pa.float64()) | _STEPS
    ),
    Relation.PROMQL: {**_NAMES, "ts": TIMESTAMP, "value": pa.float64()},
    Relation.GPU_USAGE: {
        **dict.fromkeys((*_GPU, "model", "team", "job", "pod"), _TEXT),
        **{"is_placeholder": pa.bool_(), "ts": TIMESTAMP, "date": pa.date32()},
        **_floats("held_seconds", "used_seconds", "idle_seconds", "free_seconds", "utilisation", "kwh"),
    },
    Relation.JOB_REPORT: {
        "rank": pa.int64(),
        **dict.fromkeys((*_GPU, "pod"), pa.string()),
        **{"is_straggler": pa.bool_(), "cause": pa.string(), "onset": TIMESTAMP, "until": TIMESTAMP},
        **_floats("lag_seconds", "lost_seconds", "utilisation", "peer_utilisation"),
        **_floats("clock_mhz", "peer_clock_mhz", "celsius", "peer_celsius"),
        "xids": pa.list_(pa.int32()),
        **_floats("nvlink_errors", "infiniband_errors"),
    },
}
# Only for DuckDB to choose which side of a join it holds in memory.
_USUAL_ROWS = {
    Relation.SERIES: 10**6,
    Relation.PROMQL: 10**5,
    Relation.ROLLUPS: 10**7,
    Relation.GPU_USAGE: 10**7,
    Relation.JOB_REPORT: 10**3,
}
_USUAL_SAMPLES = 10**9


@dataclass(frozen=True, slots=True)
class Scan:
    """What a view or a macro stands for in one statement. `labels` are those of LABEL_COLUMNS."""

    ask: Ask
    span_ms: tuple[int, int]
    tests: Sequence[tuple[str, Test, Sequence[str]]] = ()
    labels: Sequence[str] = ()
    result: int = 0
    job: Sequence[str] = ()


def add_sources(connection: duckdb.DuckDBPyConnection, scan_numbered: Callable[[int], Scan]) -> None:
    connection.execute(f"CREATE SCHEMA {SOURCES_SCHEMA}; SET schema = '{SOURCES_SCHEMA}'")
    for relation in Relation:
        connection.from_arrow(_Source(relation, scan_numbered)).create_view(relation)
    connection.execute("SET schema = 'main'")


class _Source(ArrowScanSource, pyarrow.dataset.Dataset):
    """A dataset in name only: `from_arrow` takes nothing else, and cursors see only its views."""

    schema_is_stable = True

    def __init__(self, relation: Relation, scan_numbered: Callable[[int], Scan]) -> None:
        self.obj = None
        self._relation, self._scan_numbered = relation, scan_numbered
        hidden = {"scan": pa.int64()} | dict.fromkeys(LABEL_COLUMNS, _TEXT)
        self._schema = pa.schema(
            hidden | COLUMNS[relation] | (_FOR_SHORTCUTS if relation is Relation.SAMPLES else {})
        )

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def rows(self) -> int:
        return _USUAL_ROWS.get(self._relation, _USUAL_SAMPLES)

    def accepts(self, predicate: Node) -> bool:
        filters = Filters()
        return filters.add(predicate) and (self._relation not in COMPUTED or filters.scan is not None)

    def stream(self, columns: Sequence[int] | None, predicates: Sequence[Node]) -> tuple[object, bool]:
        schema = self._schema if columns is None else pa.schema(map(self._schema.field, columns))
        filters = Filters()
        for predicate in predicates:
            filters.add(predicate)
        return pa.RecordBatchReader.from_batches(
            schema, self._batches(schema, filters)
        ).__arrow_c_stream__(), True

    def _batches(self, schema: pa.Schema, filters: Filters) -> Iterator[pa.RecordBatch]:
        if filters.scan is None:
            raise LookupError("these rows can be read only through the views, and with DuckDB's optimizer on")
        scan = self._scan_numbered(filters.scan)
        labels = {"metric": "__name__"} | dict(zip(LABEL_COLUMNS, scan.labels, strict=False))
        tests = [*scan.tests, *((labels[column], test, values) for column, test, values in filters.tests)]
        request = ScanRequest(
            self._relation,
            scan.span_ms,
            filters.span_ms,
            filters.hours,
            tests,
            schema.names,
            labels,
            scan.result,
            scan.job,
        )
        number = scan.ask("open", asdict(request))
        while (block := scan.ask("next", number)) is not None:
            sizes = numpy_of(block[BLOCK_SIZES], np.int64)
            yield pa.record_batch([_spread(block, sizes, each) for each in schema], schema=schema)


def _spread(block: pa.RecordBatch, sizes: np.ndarray, wanted: pa.Field) -> pa.Array:
    if wanted.name not in block.schema.names:  # What DuckDB reads when it only counts.
        return pa.nulls(int(sizes.sum()), wanted.type)
    column = block[wanted.name]
    if pa.types.is_large_list(column.type):
        return column.values
    if not pa.types.is_dictionary(wanted.type):
        values = numpy_of(column, f"V{column.type.byte_width}").repeat(sizes)
        return pa.Array.from_buffers(wanted.type, len(values), [None, pa.py_buffer(values)])
    if pa.types.is_dictionary(column.type):
        codes, column = numpy_of(column.indices, np.int32), column.dictionary
    else:
        codes = np.arange(len(column), dtype=np.int32)
    return pa.DictionaryArray.from_arrays(arrow_of(codes.repeat(sizes)), column, safe=False)
