"""Holds a case's data in a real store, and answers its queries with the real engine."""

import shutil

from promlake.query.engine.engine import Engine
from promlake.query.meter import Meter
from promlake.rules.unit_tests.notation import batch_of, read_series
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.conformance.classic_histograms import custom_bucket_histograms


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
            (result,) = self._store.append([batch_of(_series_of(load))])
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
