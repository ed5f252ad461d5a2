"""Holds a case's data in a real store, and answers its queries with the real engine."""

import functools
import shutil

from promlake.query.engine.engine import Engine
from promlake.query.engine.histograms.table import STORED_HINTS
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.rules.unit_tests.notation import batch_of, read_series
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.conformance.classic_histograms import custom_bucket_histograms


class Harness:
    """Consecutive cases share a store for as long as their loads only add to it."""

    def __init__(self, directory, flushes):
        self._directory = directory
        self._flushes = flushes
        self._engines = {
            delays: Engine(EngineSettings(delayed_name_removal=delays)) for delays in (True, False)
        }
        self._store = None
        self._loads = ()

    def hold(self, loads):
        if self._store is None or loads[: len(self._loads)] != self._loads:
            self._discard_store()
            self._store = Store(self._directory, StoreSettings(retention="0"))
        if new := loads[len(self._loads) :]:
            assert not any(result.refusals for result in self._store.append(list(map(_batch_of, new))))
            if self._flushes:
                self._store.flush()
            self._loads = loads

    def query(self, expr, grid, delays_name_removal=True):
        """The result, and its series. Prometheus runs its scripts with delayed name removal."""
        with self._store.reader() as reader:
            result = self._engines[delays_name_removal].prepare(reader, expr, grid, Meter()).run()
        return result, _with_hints(result)

    def close(self):
        self._discard_store()
        for engine in self._engines.values():
            engine.close()

    def _discard_store(self):
        store, self._store, self._loads = self._store, None, ()
        if store is not None:
            store.close()
            shutil.rmtree(self._directory)


def _with_hints(result):
    """Scripts check the hints that the engine works with, of which a result keeps only "gauge"."""
    series = result.to_series()
    rows = [row for each in series for _, row in each.histograms]
    hints = result.histograms.of_cells(result.values).hints.tolist() if rows else []
    for row, hint in zip(rows, hints, strict=True):
        row["reset_hint"] = STORED_HINTS.index(hint)
    return series


@functools.lru_cache(maxsize=16)
def _batch_of(load):
    # Within one load, a later line replaces an earlier one with the same labels.
    lines = {frozenset(labels.items()): values for labels, values in map(read_series, load.lines)}
    series = [
        (dict(labels), [(i * load.interval_ms, value) for i, value in enumerate(values) if value is not None])
        for labels, values in lines.items()
    ]
    return batch_of(series + custom_bucket_histograms(series) if load.with_nhcb else series)
