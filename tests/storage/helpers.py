"""Plain-Python ways to write to a store and to see what it holds."""

import functools
import struct
from contextlib import nullcontext
from types import SimpleNamespace

import duckdb
import numpy as np

from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, day_of
from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.tables import STALE_BITS, Table
from promlake.query.engine.engine import Engine, Grid
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse, parse_selector
from promlake.storage.directory_reader import read_directory
from promlake.storage.read.selection import as_samples
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store

MIDNIGHT_MS = day_of("2026-03-02") * DAY_MS
STALE = struct.unpack("<d", struct.pack("<q", STALE_BITS))[0]


def open_store(directory, *, background=False, registry=None, lake=None, **settings):
    settings = StoreSettings(**{"retention": "0", "head_samples": 100_000, **settings})
    return Store(
        directory, settings, registry, parse_selector=parse_selector, lake=lake, background=background
    )


def open_beside(directory):
    """Reads as a process that does not own the directory does. It can stand in for a store below."""
    return nullcontext(SimpleNamespace(reader=lambda: read_directory(directory)))


def series(metric, **labels):
    return frozenset({"__name__": metric, **{name: str(value) for name, value in labels.items()}}.items())


def bits(value):
    return struct.unpack("<q", struct.pack("<d", value))[0]


def batch_of(samples, table=Table.SAMPLES, payload=None):
    """`samples` is a list of (series, ts_ms, value)."""
    rows = LabelRows.from_dicts(dict(labels) for labels, _, _ in samples)
    points = Points(
        np.arange(len(samples), dtype=np.int32),
        np.array([ts_ms for _, ts_ms, _ in samples], np.int64),
        np.array([value for _, _, value in samples], np.float64) if payload is None else payload,
    )
    return WriteBatch(fingerprints_of(rows), rows.take, {table: points})


def write(store, samples):
    (result,) = store.append([batch_of(samples)])
    return result


def keyed(samples):
    """As the readers below return them: the bits of the first value for each series and time."""
    first = {}
    for labels, ts_ms, value in samples:
        first.setdefault((labels, ts_ms), bits(value))
    return first


def selectors(text):
    return [parse_selector(text)] if text else []


def read_from(reader, selector="", start_ms=MIN_TIME_MS, end_ms=MAX_TIME_MS, block_samples=50):
    selection = reader.select(selectors(selector), start_ms, end_ms)
    label_sets = [frozenset(labels.items()) for labels in selection.labels.to_dicts()]
    assert len(set(label_sets)) == len(label_sets)
    found = {}
    for first, end in selection.split(start_ms, end_ms, block_samples):
        offsets, ts_ms, values = as_samples(selection.assembled(Table.SAMPLES, first, end, start_ms, end_ms))
        for i, labels in enumerate(label_sets[first:end]):
            rows = slice(offsets[i], offsets[i + 1])
            assert (np.diff(ts_ms[rows]) > 0).all()
            found.update(
                zip(
                    [(labels, ts) for ts in ts_ms[rows].tolist()],
                    values[rows].view(np.int64).tolist(),
                    strict=True,
                )
            )
    return found


def read(store, *arguments, **options):
    with store.reader() as reader:
        return read_from(reader, *arguments, **options)


def listed(store, selector="", start_ms=MIN_TIME_MS, end_ms=MAX_TIME_MS):
    with store.reader() as reader:
        label_sets = reader.select(selectors(selector), start_ms, end_ms).labels.to_dicts()
    return {frozenset(labels.items()) for labels in label_sets}


@functools.cache
def _stock_duckdb():
    return duckdb.connect(config={"threads": 1, "enable_external_file_cache": False})


def read_glob(directory, may_repeat=False):
    """The public files as stock DuckDB sees them. Checks that each sample is there once, with one series."""
    if not any(directory.glob("samples/*/*/*.parquet")):
        return {}
    query = """
        SELECT metric, labels, epoch_ms(ts), value, date::VARCHAR, hour::INTEGER
        FROM read_parquet(?) samples LEFT JOIN read_parquet(?) series USING (date, metric, series_id)
    """
    globs = [f"{directory}/samples/*/*/*.parquet", f"{directory}/series/*/*.parquet"]
    found = {}
    for metric, labels, ts_ms, value, date, hour in _stock_duckdb().cursor().execute(query, globs).fetchall():
        assert labels is not None and day_of(date) * 24 + hour == ts_ms // HOUR_MS
        key = (series(metric, **labels), ts_ms)
        assert may_repeat or key not in found
        found[key] = STALE_BITS if value is None else bits(value)
    return found


def read_sql(connection):
    rows = connection.execute("SELECT metric, labels, epoch_ms(ts), value FROM samples").fetchall()
    found = {(series(metric, **labels), ts_ms): bits(value) for metric, labels, ts_ms, value in rows}
    assert len(found) == len(rows)
    return found


def read_promql(store, end_ms, window="30d"):
    engine = Engine()
    try:
        with store.reader() as reader:
            expr = parse(f'{{__name__=~".+"}}[{window}]')
            result = engine.prepare(reader, expr, Grid.instant(end_ms), Meter()).run().to_series()
    finally:
        engine.close()
    return {
        (frozenset(labels.items()), ts_ms): bits(value)
        for labels, points, _ in result
        for ts_ms, value in points
    }


def without_stale(samples):
    return {key: value for key, value in samples.items() if value != STALE_BITS}


def metric_value(registry, name, **labels):
    return registry.get_sample_value(f"promlake_{name}", labels) or 0
