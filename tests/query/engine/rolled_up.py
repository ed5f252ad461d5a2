"""Untidy series over two midnights, and queries of them with and without rollups."""

import math

import numpy as np

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.tables import Table
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.provisional import amended
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.read.selection import Selection
from tests.storage.helpers import MIDNIGHT_MS, STALE

FIRST_MS, LAST_MS = MIDNIGHT_MS - 5 * HOUR_MS, MIDNIGHT_MS + 27 * HOUR_MS
METRICS = ["energy_total", "util", "odd"]
LIKE_A_HISTOGRAM = np.int64(0x7FF1 << 48 | 5).view(np.float64)
ODD_VALUES = np.array([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e25, LIKE_A_HISTOGRAM])
ENGINE = Engine(EngineSettings(query_threads=2))


class SamplesOnly(Selection):
    """It knows nothing of rollups, or of when series are alive."""

    def __init__(self, whole):
        super().__init__()
        self.labels, self.whole = whole.labels, whole

    @property
    def fingerprints(self):
        return self.whole.fingerprints

    def has_rows(self, table):
        return self.whole.has_rows(table)

    def assembled(self, *arguments):
        return self.whole.assembled(*arguments)

    def _estimate_rows(self, table, start_ms, end_ms):
        return self.whole.estimate_samples(start_ms, end_ms) * (table is Table.SAMPLES)


def ask(store, query, grid, *, samples_only=False, meter=None, lookback_ms=None, engine=ENGINE):
    """The answer, the rows read at each resolution, and those expected."""
    meter = meter or Meter()
    with store.reader() as reader:
        source = (
            amended(reader, lambda *wanted: SamplesOnly(reader.select(*wanted))) if samples_only else reader
        )
        prepared = engine.prepare(source, parse(query), grid, meter, lookback_ms)
        estimate, result = prepared.estimate, prepared.run()
        answer = {str(labels): np.array(points) for labels, points, _ in result.to_series()}
    return (answer, result.warnings, result.infos), meter.cost.rows_by_resolution, estimate.rows_by_resolution


def assert_same(answer, expected, note=""):
    assert answer[0].keys() == expected[0].keys() and answer[1:] == expected[1:], note
    for labels, points in expected[0].items():
        np.testing.assert_array_equal(answer[0][labels][:, 0], points[:, 0], f"{note} {labels}")
        np.testing.assert_allclose(
            answer[0][labels][:, 1], points[:, 1], 1e-9, 1e-9, err_msg=f"{note} {labels}"
        )


def rows_read(store, query, grid, **options):
    """Checks the answer too."""
    answer, rows, _ = ask(store, query, grid, **options)
    assert_same(answer, ask(store, query, grid, samples_only=True, **options)[0], f"{query} {grid}")
    return rows


def build_rollups(store, metrics):
    store.flush()
    for metric in metrics:
        ask(store, f"count({metric})", Grid.range(FIRST_MS, LAST_MS, 20 * MINUTE_MS))
    store.build_rollups()


def untidy_times(rng, node):
    """On the dot, or with jitter around the edges of buckets, or anywhere. Some are away for hours."""
    interval_ms = rng.choice([15_000, 15_000, 30_000, 60_000]) if node else 7_000
    phase_ms, jitter_ms = [(0, 1), (-300, 600), (rng.integers(interval_ms), 100)][node % 3]
    ts_ms = np.arange(FIRST_MS, LAST_MS, interval_ms) + phase_ms
    ts_ms += rng.integers(0, jitter_ms, len(ts_ms))
    for start_ms in [*rng.integers(FIRST_MS, LAST_MS, 8), *[MIDNIGHT_MS - 3 * HOUR_MS] * (node % 2)]:
        length_ms = rng.choice([1, 4, 6, 70, 200]) * MINUTE_MS
        ts_ms = ts_ms[(ts_ms < start_ms) | (ts_ms > start_ms + length_ms)]
    return ts_ms


def untidy_values(rng, count):
    """A row for each of METRICS."""
    rises = np.cumsum(rng.exponential(1000, count) * (rng.random(count) < 0.9))
    counter = rises - np.maximum.accumulate(rises * (rng.random(count) < 0.01)) * 0.999
    gauge = rng.normal(50, 40, count).round(1)
    odd = np.where(rng.random(count) < 0.003, rng.choice(ODD_VALUES, count), gauge)
    return np.where(rng.random(count) < 0.003, STALE, [counter, gauge, odd])
