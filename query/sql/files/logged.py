"""Rows that are only in the log, as Parquet files for DuckDB."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.units import HOUR_MS
from promlake.model.tables import TIMESTAMP, Table, schema_of
from promlake.storage.parquet.columns import value_column
from promlake.storage.wal.records import PointsRecord

_ROWS_A_GROUP = 2**17


class MetricsById:
    """Names stay codes in a dictionary: copying one for each row would cost more than all the rest."""

    def __init__(self, files: Iterable[pq.ParquetFile]) -> None:
        ids, codes, names = ([pa.nulls(0, kind)] for kind in (pa.int64(), pa.int32(), pa.string()))
        for file in files:
            with file:
                for rows in file.iter_batches(
                    _ROWS_A_GROUP, columns=["series_id", "metric"], use_threads=False
                ):
                    metrics = rows["metric"].dictionary_encode()
                    ids.append(rows["series_id"])
                    codes.append(arrow_of(numpy_of(metrics.indices, np.int32) + sum(map(len, names))))
                    names.append(metrics.dictionary)
        distinct = pa.concat_arrays(names).dictionary_encode()
        self._ids, self._names = pa.concat_arrays(ids), distinct.dictionary
        self._codes = distinct.indices.take(pa.concat_arrays(codes))

    def of(self, ids: pa.ChunkedArray) -> pa.DictionaryArray:
        """Null for an id that has no series."""
        codes = self._codes.take(pc.index_in(ids, value_set=self._ids)).combine_chunks()
        return pa.DictionaryArray.from_arrays(codes, self._names, safe=False)


def logged_hours(table: Table, records: Sequence[PointsRecord]) -> Iterator[tuple[int, pa.Table]]:
    """Each hour's rows, without `metric` and without repeats."""
    by_hour: dict[int, list[tuple[PointsRecord, slice | np.ndarray]]] = {}
    for record in records:
        if record.min_ts_ms // HOUR_MS == record.max_ts_ms // HOUR_MS:
            by_hour.setdefault(record.min_ts_ms // HOUR_MS, []).append((record, slice(None)))
        else:
            for hour, rows in positions_by_key(record.ts_ms // HOUR_MS):
                by_hour.setdefault(hour, []).append((record, rows))
    for hour, pieces in sorted(by_hour.items()):
        ids = np.concatenate([record.ids[rows] for record, rows in pieces])
        ts_ms = np.concatenate([record.ts_ms[rows] for record, rows in pieces])
        payloads = [
            record.payload[rows] if isinstance(rows, slice) else record.payload.take(rows)
            for record, rows in pieces
        ]
        if table is Table.SAMPLES:
            payload = [value_column(np.concatenate(payloads).view(np.int64))]
        else:
            payload = pa.concat_batches(payloads).columns
        found = pa.table(
            [arrow_of(ids), arrow_of(ts_ms).view(TIMESTAMP), *payload], schema_of(table).names[1:]
        )
        firsts = _firsts(ids, ts_ms)
        if firsts is not None and table is Table.EXEMPLARS:
            from promlake.model.digests import label_digests

            firsts = _firsts(ids, ts_ms, label_digests(pa.concat_batches(payloads)))
        yield hour, found if firsts is None else found.take(firsts)


def with_metrics(rows: pa.Table, metrics: MetricsById) -> pa.Table:
    column = metrics.of(rows["series_id"])
    rows = rows.add_column(0, "metric", column)
    # A damaged log can hold rows whose series it lost.
    return rows.filter(column.is_valid()) if column.null_count else rows


def write_copy(rows: pa.Table, path: str) -> None:
    pq.write_table(
        rows,
        path,
        row_group_size=_ROWS_A_GROUP,
        compression="none",
        use_dictionary=["metric"],
        write_statistics=["ts"],
        store_schema=False,
    )


def positions_by_key(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[group[0]]), group


def _firsts(ids: np.ndarray, ts_ms: np.ndarray, *rest_of_key: np.ndarray) -> np.ndarray | None:
    """The first row of each key within one hour; None if that is all of them."""
    # Repeats are rare, and one plain sort rules them out. An overflow can only raise a false alarm.
    keys = ids * HOUR_MS
    keys += ts_ms
    keys.sort()
    if not (keys[1:] == keys[:-1]).any():
        return None
    order = np.lexsort((*rest_of_key, ts_ms, ids))  # Stable, so the first arrival leads its repeats.
    is_new = np.any([np.diff(column[order]) != 0 for column in (ids, ts_ms, *rest_of_key)], axis=0)
    return order[np.concatenate([[True], is_new])]
