"""A real store with given series, and ways to query it."""

from contextlib import contextmanager

import numpy as np

from promlake.common.errors import OverLimitError
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.tables import Table
from promlake.query.engine.encoding import result_chunks
from promlake.query.engine.engine import Engine
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.support.remote_write import CONTENT_TYPES, body


class CappedMeter(Meter):
    """It asks the engine to fit a memory limit and, if `strict`, holds it to that."""

    def __init__(self, limit_bytes, strict=True):
        super().__init__()
        self._limit_bytes, self._strict = limit_bytes, strict

    @property
    def memory_limit_bytes(self):
        return self._limit_bytes

    def reserve(self, size_bytes):
        super().reserve(size_bytes)
        if self._strict and self.memory_bytes > self._limit_bytes:
            raise OverLimitError("out of memory")


def open_store(directory):
    return Store(directory, StoreSettings(retention="0"))


def append_grid(store, label_sets, ts_ms, values):
    """Every series has a sample at each time: `values[series, time]`."""
    rows = LabelRows.from_dicts(label_sets)
    series = np.repeat(np.arange(len(rows), dtype=np.int32), len(ts_ms))
    points = Points(series, np.tile(ts_ms, len(rows)), np.ascontiguousarray(values, np.float64).ravel())
    (result,) = store.append([WriteBatch(fingerprints_of(rows), rows.take, {Table.SAMPLES: points})])
    assert not result.refusals


@contextmanager
def answered(store, query, grid, meter=None, threads=2, **settings):
    engine = Engine(EngineSettings(query_threads=threads, **settings))
    try:
        with store.reader() as reader:
            yield engine.prepare(reader, parse(query), grid, meter or Meter()).run()
    finally:
        engine.close()


def encoded(result):
    return b"".join(result_chunks(result))


def send(store, series):
    """`series` are as `tests.support.remote_write` takes them."""
    receiver = Receiver(store, IngestSettings())
    try:
        assert receiver.submit(body(series), CONTENT_TYPES[1], "snappy").result().error is None
    finally:
        receiver.close()
