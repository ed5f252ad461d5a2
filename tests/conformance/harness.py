"""Holds a case's data in a real store, and answers its queries with the real engine."""

import shutil

import numpy as np
import pyarrow as pa

from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.tables import PAYLOADS, Table
from promlake.query.engine.engine import Engine
from promlake.query.meter import Meter
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.conformance.series import custom_bucket_histograms, read_series
from tests.support.remote_write import Histogram


class Harness:
    """Consecutive cases share a store for as long as their loads only add to it."""

    def __init__(self, directory, flushes, settings):
        self._directory = directory
        self._flushes = flushes
        self._engine = Engine(settings)
        self._store = None
        self._loads = ()

    def hold(self, loads):
        if self._store is None or loads[: len(self._loads)] != self._loads:
            self._discard_store()
            self._store = Store(self._directory, StoreSettings(retention="0"))
        for load in loads[len(self._loads) :]:
            (result,) = self._store.append([_batch(_series_of(load))])
            assert not result.refusals
            if self._flushes:
                self._store.flush()
            self._loads += (load,)

    def query(self, expr, grid):
        """The result, and its series."""
        with self._store.reader() as reader:
            result = self._engine.prepare(reader, expr, grid, Meter()).run()
            return result, result.to_series()

    def close(self):
        self._discard_store()
        self._engine.close()

    def _discard_store(self):
        store, self._store, self._loads = self._store, None, ()
        if store is not None:
            store.close()
            shutil.rmtree(self._directory)


def _series_of(load):
    # Within one load, a later line replaces an earlier one with the same labels.
    lines = {frozenset(labels.items()): values for labels, values in map(read_series, load.lines)}
    series = [
        (dict(labels), [(i * load.interval_ms, value) for i, value in enumerate(values) if value is not None])
        for labels, values in lines.items()
    ]
    return series + custom_bucket_histograms(series) if load.with_nhcb else series


def _batch(series):
    rows = LabelRows.from_dicts(labels for labels, _ in series)
    by_table = {}
    for position, (_, samples) in enumerate(series):
        for time_ms, value in samples:
            table = Table.HISTOGRAMS if isinstance(value, Histogram) else Table.SAMPLES
            by_table.setdefault(table, []).append((position, time_ms, value))
    points = {table: _points(table, *zip(*entries, strict=True)) for table, entries in by_table.items()}
    return WriteBatch(fingerprints_of(rows), rows.take, points)


def _points(table, positions, times_ms, values):
    if table is Table.SAMPLES:
        payload = np.array(values, np.float64)
    else:
        payload = pa.RecordBatch.from_pylist(list(map(histogram_row, values)), PAYLOADS[table])
    return Points(np.array(positions, np.int32), np.array(times_ms, np.int64), payload)


def histogram_row(histogram):
    """As the histograms table holds it."""
    row = dict(vars(histogram))
    for side in ("positive", "negative"):
        buckets = sorted(row.pop(side).items())
        row[f"{side}_indexes"] = [index for index, _ in buckets]
        row[f"{side}_counts"] = [count for _, count in buckets]
    return row
