"""The SQL behind each view and table macro, written anew for every query."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import orjson
import pyarrow.compute as pc
import pyarrow.parquet as pq

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.query.flat_labels import column_names

from .files.remote_file import open_parquet
from .files.snapshot import Partition, Snapshot, WriterFiles, days_of
from .merging import Share, margin_ms, merged_rows, merged_series
from .quoting import FIRST_TIME_US, LAST_TIME_US, identifier, literal, timestamp
from .scans import (
    deletions,
    no_rows,
    scan_distinct_series,
    scan_rows,
    scan_series,
    sound_first,
    without_deleted,
)

_PARTITION_COLUMNS = "date, hour, series_id"
_SERIES_AT_A_TIME = 16_384
_FLAT_COLUMNS = ("ts", "value", "date", "hour", "series_id")


@dataclass(frozen=True, slots=True)
class Scope:
    """What a macro asked for. The start is included and the end is not."""

    metric: str = ""
    start_us: int = FIRST_TIME_US
    end_us: int = LAST_TIME_US

    @property
    def hours(self) -> range:
        if self.start_us >= self.end_us:
            return range(0)
        return range(self.start_us // (HOUR_MS * 1000), (self.end_us - 1) // (HOUR_MS * 1000) + 1)

    def widened(self, by_ms: int) -> "Scope":
        by_us = by_ms * 1000 if self.hours else 0
        return Scope(self.metric, self.start_us - by_us, self.end_us + by_us)

    def condition(self, hours: Collection[int]) -> str:
        """What `ts` must meet, among the rows of these hours."""
        conditions = []
        if hours and self.start_us > min(hours) * HOUR_MS * 1000:
            conditions.append(f"ts >= {timestamp(self.start_us)}")
        if hours and self.end_us < (max(hours) + 1) * HOUR_MS * 1000:
            conditions.append(f"ts < {timestamp(self.end_us)}")
        return " AND ".join(conditions) or "true"


def relation_sql(snapshot: Snapshot | None, name: str, scope: Scope) -> str:
    """Without a snapshot, the same columns and no rows."""
    if name == "metadata":
        return _metadata(snapshot)
    writers = snapshot.writers() if snapshot else []
    match name:
        case "series":
            return _series(writers, scope)
        case "metric_table":
            return _metric_table(_LiveRows(writers, Table.SAMPLES, scope), scope.metric)
        case "counter_steps":
            return _counter_steps(_LiveRows(writers, Table.SAMPLES, scope), scope.metric)
        case _:
            return _labelled(_LiveRows(writers, Table(name), scope))


class _LiveRows:
    """One table's live rows in a time range, and the series of their dates."""

    def __init__(self, writers: Sequence[WriterFiles], table: Table, scope: Scope) -> None:
        self.table = table
        reach = scope.widened(margin_ms([writer.group for writer in writers]))
        found = [(writer, writer.hours(table, reach.hours)) for writer in writers]
        hours = {hour for _, partitions in found for hour in partitions}
        self.series: list[Partition] = []
        self.series_files: list[tuple[WriterFiles, str]] = []
        shares = []
        for writer, partitions in found:
            # Also of a writer with no rows here: it has a say in which id a shared series takes.
            series = sound_first(writer.series(hour // 24 for hour in hours), writer)
            files = [(writer, path) for partition in series for path in partition.files]
            if files or partitions:
                self.series += series
                self.series_files += files
                rows = _live_rows(writer, table, partitions, series)
                shares.append(Share(writer.group, rows, scan_series(series)))

        if len(shares) > 1:
            self.sql = merged_rows(table, shares, reach.condition(hours))
        else:
            self.sql = shares[0].content if shares else no_rows(table)
        self.where = ("value IS NOT NULL AND " if table is Table.SAMPLES else "") + scope.condition(hours)

    def joined(self, series_columns: Mapping[str, str]) -> str:
        """A FROM clause, with the rows as `r` and these expressions over their series as `s`.

        DuckDB drops the join from a query that uses nothing of `s`, provided that `s` is grouped by the
        key, and that it sees no filter there. The one-row cross join hides a pushed-down metric filter.
        """
        values = "".join(f", any_value({sql}) AS {name}" for name, sql in series_columns.items())
        return (
            f"{self.sql} r LEFT JOIN (SELECT date, metric, series_id{values}"
            f" FROM {scan_series(self.series)}, range(1) GROUP BY date, metric, series_id) s"
            f" USING (date, metric, series_id) WHERE {self.where}"
        )


def _live_rows(
    writer: WriterFiles, table: Table, hours: Mapping[int, Partition], series: Sequence[Partition]
) -> str:
    rows = scan_rows(table, hours.values(), writer)
    tombstones = [
        stone
        for stone in writer.tombstones
        if any(stone.start_ms // HOUR_MS <= hour <= stone.end_ms // HOUR_MS for hour in hours)
    ]
    return without_deleted(rows, scan_series(series), tombstones) if tombstones else rows


def _labelled(rows: _LiveRows) -> str:
    payload = ", ".join(
        "r.labels AS exemplar_labels" if name == "labels" else identifier(name)
        for name in PAYLOADS[rows.table].names
    )
    joined = rows.joined({"labels": "labels"})
    return f"SELECT metric, s.labels, ts, {payload}, {_PARTITION_COLUMNS} FROM {joined}"


def _metric_table(rows: _LiveRows, metric: str) -> str:
    columns = column_names(_label_names(rows.series_files, metric), _FLAT_COLUMNS)
    joined = rows.joined({f"label_{i}": f"labels[{literal(name)}]" for i, name in enumerate(columns)})
    labels = "".join(f"s.label_{i} AS {identifier(column)}, " for i, column in enumerate(columns.values()))
    own = ", ".join(f"r.{name}" for name in _FLAT_COLUMNS)
    return f"SELECT {labels}{own} FROM {joined} AND r.metric = {literal(metric)}"


def _counter_steps(rows: _LiveRows, metric: str) -> str:
    # By fingerprint, since a series may have another id on the next date.
    joined = rows.joined({"fingerprint": "fingerprint"})
    steps = f"""
        SELECT metric, ts, value, {_PARTITION_COLUMNS},
            CASE WHEN value < lag(value) OVER earlier THEN value
                ELSE value - lag(value) OVER earlier END AS increase,
            (epoch_ms(ts) - lag(epoch_ms(ts)) OVER earlier) / 1000 AS seconds
        FROM {joined} AND metric = {literal(metric)}
        WINDOW earlier AS (PARTITION BY fingerprint ORDER BY ts)"""
    # Labels are joined last, to keep them out of the sort.
    rows.sql, rows.where = f"({steps})", f"seconds IS NOT NULL AND metric = {literal(metric)}"
    joined = rows.joined({"labels": "labels"})
    return f"SELECT metric, labels, ts, value, increase, seconds, {_PARTITION_COLUMNS} FROM {joined}"


def _series(writers: Sequence[WriterFiles], scope: Scope) -> str:
    shares = []
    for writer in writers:
        if days := writer.series_days(days_of(scope.hours)):
            series = sound_first(writer.series(days), writer)
            shares.append(Share(writer.group, _live_series(writer, days, series), scan_series(series)))
    found = merged_series(shares) if len(shares) > 1 else shares[0].content if shares else scan_series([])
    return f"SELECT metric, labels, date, series_id, fingerprint FROM {found}"


def _live_series(writer: WriterFiles, days: set[int], series: Sequence[Partition]) -> str:
    """A series leaves a date when a delete has left it no rows there."""
    tombstones = writer.tombstones
    touched = [
        day for day in days if any(t.start_ms // DAY_MS <= day <= t.end_ms // DAY_MS for t in tombstones)
    ]
    if not touched:
        return scan_distinct_series(series)
    touched_days = Scope("", min(touched) * DAY_MS * 1000, (max(touched) + 1) * DAY_MS * 1000)
    left = " UNION ALL ".join(
        f"SELECT date, series_id FROM {_LiveRows([writer], table, touched_days).sql}" for table in Table
    )
    deleted = deletions(scan_series(writer.series(touched)), tombstones)
    emptied = f"(FROM {deleted} ANTI JOIN ({left}) USING (date, series_id))"
    return f"(FROM {scan_distinct_series(series)} ANTI JOIN {emptied} USING (date, series_id))"


def _metadata(snapshot: Snapshot | None) -> str:
    rows = literal(orjson.dumps(snapshot.metadata() if snapshot else []).decode())
    return (
        "SELECT entry[1] AS metric, entry[2] AS type, entry[3] AS help, entry[4] AS unit"
        f" FROM unnest(from_json({rows}, '[[\"VARCHAR\"]]')) entries(entry)"
    )


def _label_names(series_files: Sequence[tuple[WriterFiles, str]], metric: str) -> set[str]:
    names: set[str] = set()
    for writer, path in series_files:
        with open_parquet(writer.ask, path) as file:
            groups = [group for group in range(file.num_row_groups) if _might_hold(file, group, metric)]
            for rows in file.iter_batches(_SERIES_AT_A_TIME, groups, ["metric", "labels"], use_threads=False):
                labels = rows["labels"].filter(pc.equal(rows["metric"], metric))
                names.update(labels.keys.unique().to_pylist())
    return names


def _might_hold(file: pq.ParquetFile, group: int, metric: str) -> bool:
    known = file.metadata.row_group(group).column(file.schema.names.index("metric")).statistics
    return known is None or not known.has_min_max or known.min <= metric <= known.max
