"""A query without a key is always planned afresh, so it gives the answer to compare with."""

import gc
import random
import tracemalloc
import weakref
from contextlib import closing

import numpy as np
import pytest

from promlake.common import work
from promlake.common.errors import BadInputError, ExecutionError, QueryCancelledError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MIB, MINUTE_MS
from promlake.model.matchers import Matcher, MatchOp
from promlake.query.engine import labelsets
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.kept_plans import PlanKey
from promlake.query.engine.planner import local_planner
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.index.segment import Segment
from tests.query.cache.test_refreshes import MIDNIGHT, OTHERS, REUSED, STEP, scrape
from tests.query.engine.support import append_grid, encoded, open_store, send

START_MS = 20_000 * DAY_MS
QUERIES = [
    *REUSED,
    *OTHERS,
    'rate({__name__=~"load|work_total"}[20s])',
    "load + on (zone) group_left work_total",
    "load > bool ignoring (node) group_left topk by (zone) (1, work_total)",
    'sort_by_label(load, "node")',
    "sum(load > 90) or vector(0)",
    "limit_ratio(0.5, load)",
    "histogram_quantile(0.5, load > 95)",
    "sum_over_time((load / 7)[135s:15s])",
    "count_over_time(vector(1)[10s:20s])",
    'histogram_quantile(0.5, label_replace(vector(2), "le", "1", "", "")'
    ' or label_replace(vector(1), "le", "+Inf", "", ""))',
]


class CountingEngine(Engine):
    def __init__(self, **settings):
        super().__init__(EngineSettings(**settings), new_planner=self._planner)
        self.plans_made = 0

    def _planner(self, context, root):
        self.plans_made += 1
        return local_planner(context, root)

    def answer(self, store, query, grid, is_kept=True, meter=None):
        meter, key = meter or Meter(), PlanKey(query) if is_kept else None
        with store.reader() as reader:
            try:
                prepared = self.prepare(reader, parse(query), grid, meter, plan_key=key)
                estimate, result = prepared.estimate, prepared.run()
            except (BadInputError, ExecutionError) as error:
                return str(error)
            return encoded(result), result.warnings, result.infos, estimate, meter.series, meter.samples


@pytest.mark.parametrize("delayed_name_removal", [False, True])
def test_churn_late_samples_and_deletes_change_no_answer_and_no_price(tmp_path, delayed_name_removal):
    chance, now, reused = random.Random(int(delayed_name_removal)), MIDNIGHT - 120, set()
    engine = CountingEngine(delayed_name_removal=delayed_name_removal)
    with open_store(tmp_path) as store, closing(engine):
        send(store, [one for t in range(now - 900, now + 1, STEP) for one in scrape(chance, t)])
        for turn in range(14):
            now += STEP * chance.randrange(1, 3)
            send(store, scrape(chance, now))
            if turn in (1, 6, 8):
                send(store, scrape(chance, now - chance.randrange(300)))
            elif turn == 4:  # As many series as before, but not the same.
                store.delete_series([(Matcher("node", MatchOp.EQUAL, "7"),)], 0, 2 * now * 1000)
                store.flush()
                send(store, [({"__name__": "load", "node": "new", "zone": "a"}, [(now * 1000, 1.0)])])
            elif turn == 9:
                store.delete_series([(Matcher("zone", MatchOp.EQUAL, "a"),)], (now - 60) * 1000, now * 1000)
            steps = chance.choice([3, 4, 12])
            grid = chance.choice([Grid.instant(now * 1000), Grid((now - 45) * 1000, STEP * 1000, steps)])
            for query in QUERIES:
                before, kept = engine.plans_made, engine.answer(store, query, grid)
                reused |= {query} if engine.plans_made == before else set()
                assert kept == engine.answer(store, query, grid, is_kept=False), (turn, query)
    assert reused >= {query for query in REUSED if "step()" not in query}


@pytest.fixture
def fleet(tmp_path):
    labels = [
        {"__name__": name, "gpu": f"GPU-{gpu:08}", "node": f"node{gpu // 8}"}
        for name in ("load", "power")
        for gpu in range(4000)
    ]
    with open_store(tmp_path) as store:
        append_grid(store, labels, START_MS + MINUTE_MS * np.arange(3), np.ones((len(labels), 3)))
        yield store


JOIN = 'sum by (host) (label_join(load * power or load, "host", "", "node"))'
NOW = Grid.instant(START_MS + 2 * MINUTE_MS)


def test_a_plan_takes_no_more_than_it_is_counted_for_and_holds_no_index(fleet):
    with closing(CountingEngine()) as engine:
        with closing(CountingEngine()) as other:  # Which fills the store's own caches.
            whole = other.answer(fleet, JOIN, NOW)
        gc.collect()
        segments = [
            weakref.ref(each) for each in gc.get_objects() if type(each) is Segment and len(each) == 8000
        ]
        tracemalloc.start()
        assert [engine.answer(fleet, JOIN, NOW) == whole for _ in range(3)] == [True] * 3
        gc.collect()
        held_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert engine.plans_made == 1
        assert 0.8 * held_bytes < engine.cache_budget.size_bytes < 2 * held_bytes

        fleet.delete_series([(Matcher("node", MatchOp.EQUAL, "node0"),)], 0, START_MS + HOUR_MS)
        fleet.flush()
        fleet.maintain()
        gc.collect()
        assert segments and not any(segment() for segment in segments)


@pytest.mark.parametrize("size_bytes", [0, MIB // 2])
def test_a_plan_that_does_not_fit_is_not_kept(fleet, size_bytes):
    with closing(CountingEngine(result_cache_size=size_bytes)) as engine:
        answers = [engine.answer(fleet, JOIN, NOW) for _ in range(3)]
        assert answers[0] == answers[2] and engine.plans_made == 3


@pytest.mark.parametrize("failure", [RetryLaterError("the bucket is down"), work.TooSlowHere()])
def test_a_plan_that_cannot_be_kept_now_costs_neither_the_answer_nor_memory(fleet, monkeypatch, failure):
    def detached(labels, room_bytes):
        work.reserve(MIB)
        raise failure

    with closing(CountingEngine()) as engine:
        meters = Meter(), Meter()
        whole = engine.answer(fleet, JOIN, NOW, is_kept=False, meter=meters[0])
        monkeypatch.setattr(labelsets, "detached", detached)
        assert engine.answer(fleet, JOIN, NOW, meter=meters[1]) == whole
        assert meters[1].peak_memory_bytes >= MIB and meters[1].memory_bytes == meters[0].memory_bytes


def test_a_plan_serves_one_run_at_a_time_and_outlasts_one_that_is_stopped(fleet):
    class Stopping(Meter):
        def add_samples(self, count):
            raise QueryCancelledError("stopped")

    class Overtaken(Meter):
        def add_samples(self, count):
            if not self.samples:
                assert engine.answer(fleet, JOIN, NOW) == whole
            super().add_samples(count)

    with closing(CountingEngine(query_threads=1)) as engine:
        whole = engine.answer(fleet, JOIN, NOW)
        with pytest.raises(QueryCancelledError):
            engine.answer(fleet, JOIN, NOW, meter=Stopping())
        assert engine.answer(fleet, JOIN, NOW) == whole and engine.plans_made == 1
        assert engine.answer(fleet, JOIN, NOW, meter=Overtaken()) == whole and engine.plans_made == 2
