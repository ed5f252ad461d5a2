"""Series with many label names, or long values: right answers, at a cost that follows what is present."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from promlake.common.errors import OverLimitError
from promlake.common.units import MIB
from promlake.model.labels import table as label_tables
from promlake.query.engine.grid import Grid
from promlake.query.meter import Meter
from tests.query.engine.support import CappedMeter, answered, append_grid, encoded, open_store

NOW_MS = 1_700_000_000_000
INSTANT, RANGE = Grid.instant(NOW_MS), Grid.range(NOW_MS, NOW_MS + 60_000, 60_000)
OWN = [{"__name__": "own", f"name_{i}": "x"} for i in range(4000)]
WIDE = [{"__name__": "wide", "id": str(i), **{f"l{k}": str(i % 3) for k in range(1000)}} for i in range(100)]


def mixed():
    rng = np.random.default_rng(0)
    texts = ["1", "10", "2", 'é"\n', "long" * 100]
    for i in range(60):
        labels = {f"k{rng.integers(60)}": texts[rng.integers(5)] for _ in range(rng.integers(6))}
        for metric in ("a", "b")[: 1 + i % 2]:
            yield {"__name__": metric, "job": "j", "instance": str(i), **labels}
        yield {"__name__": "target_info", "job": "j", "instance": str(i), f"k{i % 40}": "info", f"i{i}": "y"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("labels")) as store:
        gpus = [{"__name__": "gpu", "uuid": f"{i:036}"} for i in range(2000)]
        # Two writes, for two segments.
        for sets in (OWN[::2] + list(mixed())[::2], OWN[1::2] + list(mixed())[1::2] + WIDE + gpus):
            append_grid(store, sets, np.array([NOW_MS]), np.arange(len(sets))[:, None])
        yield store


def answer(store, query, grid=INSTANT, meter=None):
    with answered(store, query, grid, meter) as result:
        series = json.loads(encoded(result))
        assert [each["metric"] for each in series] == result.labels.to_dicts()
        return series


class Peak:
    """Of the memory that Python, NumPy and Arrow allocate."""

    def __enter__(self):
        self._default = pa.default_memory_pool()
        self._pool = pa.proxy_memory_pool(self._default)
        _POOLS.append(self._pool)
        pa.set_memory_pool(self._pool)
        tracemalloc.start()
        return self

    def __exit__(self, *error):
        self.size_bytes = tracemalloc.get_traced_memory()[1] + self._pool.max_memory()
        tracemalloc.stop()
        pa.set_memory_pool(self._default)


# A pool must outlive its buffers.
_POOLS = []


@pytest.mark.parametrize(
    "query",
    [
        '{job="j"}',
        "a and b",
        "a or b",
        "a * b",
        "a unless ignoring (k1, k2) b",
        'sum without (instance) ({job="j"})',
        "a * on (instance) group_left (k1, k2, i3, nobody) target_info",
        'label_replace(a, "k3", "<$1>", "instance", "(1.*)")',
        'label_join(a, "k0", "-", "k1", "nobody", "k2")',
        'count_values without (instance) ("k5", a)',
        'sort_by_label(a, "k7")',
        'limit_ratio(0.5, {job="j"})',
        "info(a)",
    ],
)
@pytest.mark.parametrize("grid", [INSTANT, RANGE])
def test_rows_give_the_answer_that_columns_give(store, monkeypatch, query, grid):
    monkeypatch.setattr(label_tables, "SETS_PER_PASS", 7)
    answers = []
    for few_names in (10**6, 1):
        for module in (
            "model.labels.table",
            "storage.index.segment",
            "query.engine.labelsets",
        ):
            monkeypatch.setattr(f"promlake.{module}.FEW_NAMES", few_names)
        monkeypatch.setattr(
            label_tables.LabelTable, "is_sparse", property(lambda t, n=few_names: len(t.names) > n)
        )
        answers.append(json.dumps(answer(store, query, grid)))
    assert answers[0] == answers[1] != "[]"


@pytest.mark.parametrize(
    ("query", "count"),
    [("own and own", 4000), ("own + own", 4000), ("own or own", 4000), ("sum without (x) (own)", 4000)],
)
def test_a_name_for_each_series_costs_what_is_present(store, query, count):
    answer(store, query, RANGE)
    with Peak() as peak:
        assert len(answer(store, query, RANGE, CappedMeter(16 * MIB))) == count
    # A column for each name takes 64 MB.
    assert peak.size_bytes < 16 * MIB


@pytest.mark.parametrize(("metric", "sets"), [("own", OWN), ("wide", WIDE)])
def test_a_range_lists_them_whole_and_in_order(store, metric, sets):
    found = [list(each["metric"].items()) for each in answer(store, metric, RANGE)]
    assert found == sorted(sorted(labels.items()) for labels in sets)


LONG = f'label_replace(gpu, "a", "{"x" * 20_000}", "", "")'


@pytest.mark.parametrize(
    "query",
    [
        f'label_join({LONG}, "b", "", "a", "a", "a", "uuid")',
        f'label_join(gpu, "b", "{"é" * 20_000}", "uuid", "uuid")',
        f'label_replace(gpu, "b", "{"$1" * 2000}", "uuid", "(.*)")',
        f'label_replace(gpu, "b", "{"x" * 50_000}$1", "uuid", "(.*)")',
        f'sort_by_label(label_replace(gpu, "b", "{"1a" * 1000}$1", "uuid", "(.*)"), "b")',
        " or ".join(f'label_replace(gpu, "b", "{"x" * 500}{i}$1", "uuid", "(.*)")' for i in range(12)),
    ],
    ids=["join", "separator", "copies", "template", "sort", "union"],
)
def test_long_values_are_refused_before_they_are_made(store, query):
    answer(store, 'count(label_join(gpu, "b", "", "uuid"))')
    with Peak() as peak, pytest.raises(OverLimitError):
        answer(store, query, meter=CappedMeter(32 * MIB))
    assert peak.size_bytes < 32 * MIB


def test_a_long_value_that_series_share_is_held_once(store):
    meter = Meter()
    with Peak() as peak, answered(store, f"gpu * on (uuid) group_left (a) {LONG}", INSTANT, meter) as result:
        assert {labels["a"] for labels in result.labels.to_dicts()} == {"x" * 20_000}
    assert max(peak.size_bytes, meter.peak_memory_bytes) < 8 * MIB
