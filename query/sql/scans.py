"""SQL that reads a snapshot's files: each row once, and without deleted rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.catalog.tombstones import Tombstone

from .files.remote_file import open_parquet
from .files.snapshot import Partition, WriterFiles
from .quoting import identifier, literal, timestamp

if TYPE_CHECKING:
    from promlake.model.matchers import Matcher

# First and last millisecond.
Span = tuple[int, int]

ROW_KEY = "date, hour, metric, series_id, ts"
SERIES_COLUMNS = "date, metric, series_id, fingerprint, labels"
_LABELS_TYPE = "MAP(VARCHAR, VARCHAR)"
_SQL_TYPES = {"double": "DOUBLE", "int32": "INTEGER", "int8": "TINYINT"}
# Past this many, testing each row against every span costs more than it saves.
_MAX_CONTESTED_SPANS = 32


def scan_rows(table: Table, partitions: Iterable[Partition], writer: WriterFiles) -> str:
    """The key and payload columns. Repeats are only looked for where two files overlap in time."""
    payload = payload_columns(table)
    select = f"SELECT {ROW_KEY}, {', '.join(payload)} FROM"
    quiet: list[Partition] = []
    busy: list[str] = []
    contested: list[Span] = []
    for partition in partitions:
        if spans := _contested_spans(partition, writer):
            busy += partition.files
            contested += spans
        else:
            quiet.append(partition)

    plain = [path for partition in sound_first(quiet, writer) for path in partition.files]
    if busy and plain and not writer.ask("opens", plain[0]):
        busy, plain = busy + plain, []
    branches = [f"{select} {_read(plain, hourly=True)}"] if plain else []
    if busy:
        files = _read(busy, hourly=True)
        firsts = first_by("file_index", payload)
        overlap = "true"
        if len(contested) <= _MAX_CONTESTED_SPANS:
            overlap = " OR ".join(f"ts BETWEEN {_ms(first)} AND {_ms(last)}" for first, last in contested)
            branches.append(f"{select} {files} WHERE NOT ({overlap})")
        key = ROW_KEY + rest_of_key(table)
        branches.append(f"SELECT {ROW_KEY}, {firsts} FROM {files} WHERE {overlap} GROUP BY {key}")
    return f"({' UNION ALL '.join(branches)})" if branches else no_rows(table)


def sound_first(partitions: list[Partition], writer: WriterFiles) -> list[Partition]:
    """DuckDB opens the first file of a list for its columns, even if the query's filters leave it out."""
    for first, partition in enumerate(partitions if len(partitions) > 1 else ()):
        if partition.files and writer.ask("opens", partition.files[0]):
            return partitions[first:] + partitions[:first]
    return partitions


def payload_columns(table: Table) -> list[str]:
    return [identifier(name) for name in PAYLOADS[table].names]


def rest_of_key(table: Table) -> str:
    """To add to a GROUP BY: exemplars of one series and time are repeats only if their labels are equal."""
    return ", list_sort(map_entries(labels))" if table is Table.EXEMPLARS else ""


def first_by(rank: str, columns: Iterable[str]) -> str:
    """Aggregates that pick these columns from a group's row of the lowest rank."""
    # With a key of its own type, DuckDB would lose the sign of a zero and the bits of a NaN.
    return ", ".join(f"arg_min_null({name}, {rank}::INTEGER) AS {name}" for name in columns)


def scan_series(partitions: Sequence[Partition]) -> str:
    """May hold a row twice: once from the log, and once from `series/`."""
    files = [path for partition in partitions for path in partition.files]
    if files:
        return _read(files, hourly=False)
    return (
        "(SELECT NULL::DATE AS date, NULL::VARCHAR AS metric, NULL::BIGINT AS series_id,"
        f" NULL::BLOB AS fingerprint, NULL::{_LABELS_TYPE} AS labels WHERE false)"
    )


def scan_distinct_series(partitions: Sequence[Partition]) -> str:
    sealed = scan_series([partition for partition in partitions if not partition.unsealed])
    logged = scan_series([partition for partition in partitions if partition.unsealed])
    return (
        f"(SELECT {SERIES_COLUMNS} FROM {sealed} UNION ALL SELECT date, metric, series_id,"
        f" any_value(fingerprint), any_value(labels) FROM {logged} GROUP BY date, metric, series_id)"
    )


def deletions(series: str, tombstones: Sequence[Tombstone]) -> str:
    """A row for each series and tombstone that selects it: date, series_id, first_ts, last_ts."""
    tests = [
        " OR ".join(f"({' AND '.join(map(_matches, selector)) or 'true'})" for selector in stone.selectors)
        for stone in tombstones
    ]
    spans = ", ".join(
        f"CASE WHEN {test} THEN {{'first_ts': {_ms(stone.start_ms)}, 'last_ts': {_ms(stone.end_ms)}}} END"
        for test, stone in zip(tests, tombstones, strict=True)
    )
    return (
        f"(SELECT date, series_id, unnest(list_filter([{spans}], lambda span: span IS NOT NULL),"
        f" recursive := true) FROM {series} WHERE {' OR '.join(tests)})"
    )


def without_deleted(rows: str, series: str, tombstones: Sequence[Tombstone]) -> str:
    """A delete that finished after the rows were listed may have taken their series with it."""
    return (
        f"(SELECT r.* FROM {rows} r SEMI JOIN {series} s USING (date, series_id)"
        f" ANTI JOIN {deletions(series, tombstones)} d"
        " ON r.date = d.date AND r.series_id = d.series_id AND r.ts BETWEEN d.first_ts AND d.last_ts)"
    )


def _matches(matcher: Matcher) -> str:
    value = "metric" if matcher.name == "__name__" else f"coalesce(labels[{literal(matcher.name)}], '')"
    if matcher.op in ("=", "!="):
        return f"{value} {matcher.op} {literal(matcher.value)}"
    negation = "NOT " if matcher.op == "!~" else ""
    return f"{negation}regexp_full_match({value}, {literal(matcher.value)}, 's')"


def _read(files: Sequence[str], hourly: bool) -> str:
    types = "{'date': 'DATE', 'hour': 'INTEGER'}" if hourly else "{'date': 'DATE'}"
    paths = ", ".join(map(literal, files))
    return f"read_parquet([{paths}], hive_partitioning = true, hive_types = {types})"


def _ms(time_ms: int) -> str:
    return timestamp(time_ms * 1000)


def no_rows(table: Table) -> str:
    columns = {"date": "DATE", "hour": "INTEGER", "metric": "VARCHAR", "series_id": "BIGINT"}
    columns["ts"] = "TIMESTAMPTZ"
    for field in PAYLOADS[table]:
        if field.name == "labels":
            columns[field.name] = _LABELS_TYPE
        elif field.type.num_fields:
            columns[field.name] = _SQL_TYPES[str(field.type.value_type)] + "[]"
        else:
            columns[field.name] = _SQL_TYPES[str(field.type)]
    nulls = ", ".join(f"NULL::{sql_type} AS {identifier(name)}" for name, sql_type in columns.items())
    return f"(SELECT {nulls} WHERE false)"


def _contested_spans(partition: Partition, writer: WriterFiles) -> list[Span]:
    """The times that more than one layer of files covers, in order. An hour that cannot be read has none."""
    layers = [[path] for path in partition.unsealed] + ([partition.sealed] if partition.sealed else [])
    if len(layers) < 2 or not all(writer.ask("opens", path) for path in partition.files):
        return []
    spans = sorted(span for files in layers if (span := _span_of(files, writer)))
    contested: list[Span] = []
    reached = spans[0][1] if spans else 0
    for first, last in spans[1:]:
        if first <= reached:
            if contested and first <= contested[-1][1]:
                contested[-1] = (contested[-1][0], max(contested[-1][1], min(last, reached)))
            else:
                contested.append((first, min(last, reached)))
        reached = max(reached, last)
    return contested


def _span_of(files: Sequence[str], writer: WriterFiles) -> Span | None:
    ends: list[int] = []
    for path in files:
        with open_parquet(writer.ask, path) as file:
            footer = file.metadata
        column = footer.schema.names.index("ts")
        for group in map(footer.row_group, range(footer.num_row_groups)):
            statistics = group.column(column).statistics
            if statistics is not None and statistics.has_min_max:
                ends += (statistics.min_raw, statistics.max_raw)
            elif group.num_rows:
                return (MIN_TIME_MS, MAX_TIME_MS)
    return (min(ends), max(ends)) if ends else None
