"""What a team is told of costs and faults depends on no other team's series."""

import asyncio
import random
from contextlib import closing

import numpy as np
import orjson
import pytest

from promlake.common.errors import OverLimitError, RetryLaterError
from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.tables import Table
from promlake.query.api.queries import Query
from promlake.query.api.query_cost import QueryCost
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine, Grid
from promlake.query.guard.read import Kind, Read
from promlake.query.guard.requester import Requester
from promlake.query.guard.settings import GuardSettings
from promlake.query.guard.view import View
from promlake.storage.bucket.calls.writer_client import WriterError
from promlake.storage.read.counted_estimate import counted_estimate
from promlake.storage.read.lives import Lives
from tests.query.guard.support import body_of
from tests.server.test_incomplete import damage
from tests.storage.helpers import MIDNIGHT_MS, open_store

HOURS, PODS = 8, 600
GRID = Grid.range(MIDNIGHT_MS + HOUR_MS, MIDNIGHT_MS + HOURS * HOUR_MS, 10 * MINUTE_MS)
QUERY = "sum(changes(busy[1h]))"
TEAM = Requester(view=View(('{team="a"}',), is_imposed=True))
NARROWED = Requester(view=View(('{team="a"}',)))


def fill(store, spacings_ms):
    for team, spacing_ms in spacings_ms.items():
        rows = LabelRows.from_dicts(
            {"__name__": "busy", "team": team, "pod": str(pod)} for pod in range(PODS)
        )
        ts_ms = MIDNIGHT_MS + np.arange(1, HOURS * HOUR_MS, spacing_ms).repeat(PODS)
        points = Points(np.arange(len(ts_ms), dtype=np.int32) % PODS, ts_ms, np.ones(len(ts_ms)))
        store.append([WriteBatch(fingerprints_of(rows), rows.take, {Table.SAMPLES: points})])
    store.flush()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The team beside neighbours that send seldom, and often."""
    with open_store(tmp_path_factory.mktemp("a")) as quiet, open_store(tmp_path_factory.mktemp("b")) as busy:
        fill(quiet, {"a": 20 * MINUTE_MS, "b": HOUR_MS})
        fill(busy, {"b": 4 * MINUTE_MS, "a": 20 * MINUTE_MS})
        yield quiet, busy


def ask(store, client, read_of, **settings):
    async def answer(reads):
        return orjson.loads(await body_of(await reads.serve(client, read_of(reads))))

    with closing(Engine()) as engine, closing(Reads(store, engine, GuardSettings(**settings))) as reads:
        return asyncio.run(answer(reads))


def cost(reads):
    return QueryCost(reads.engine, QUERY, GRID, None)


def query(reads, stats=""):
    return Query(reads.results, reads.provisional, QUERY, GRID, stats=stats)


def test_its_estimate_and_stats_are_the_same_beside_any_neighbours(stores):
    assert len({ask(store, NARROWED, cost)["data"]["samplesScanned"] for store in stores}) == 2
    first, second = (ask(store, TEAM, cost)["data"] for store in stores)
    assert first == second and first["samplesScanned"] == PODS * HOURS * 3
    first, second = (ask(store, TEAM, lambda reads: query(reads, "all"))["data"]["stats"] for store in stores)
    assert first | {"timings": None} == second | {"timings": None}


def test_so_is_a_refusal(stores):
    for store in stores:
        with pytest.raises(OverLimitError, match=f"would scan about {PODS * HOURS * 3:,} samples"):
            ask(store, TEAM, query, max_query_samples=1000)
        assert ask(store, TEAM, query, max_query_samples=PODS * HOURS * 3)["data"]["result"]


@pytest.mark.parametrize("seed", range(20))
def test_counting_some_series_estimates_them_all_however_short_their_lives(seed):
    chance = random.Random(seed)
    hours, longest = chance.choice([3, 30, 700]), chance.choice([1, 10, 1000])
    firsts = np.array([chance.randrange(hours) for _ in range(chance.choice([1, 50, 2000]))])
    lives = Lives(firsts, np.minimum(firsts + [chance.randrange(longest) for _ in firsts], hours - 1))
    estimate = counted_estimate(lives, -5000 * HOUR_MS, 5000 * HOUR_MS, lambda rows, *span_ms: 60 * len(rows))
    assert round(estimate) == 60 * (lives.last_hours - lives.first_hours + 1).sum()


def test_it_hears_of_faults_but_not_where_they_are(tmp_path):
    class Failing(Read):
        def answer(self, attempt):
            raise WriterError("speech-writer is not answering")

    with open_store(tmp_path) as store:
        fill(store, {"a": 4 * HOUR_MS})
        damage(tmp_path)
        for client in (NARROWED, TEAM):
            warnings = " ".join(ask(store, client, query)["warnings"])
            assert "may be incomplete" in warnings and (".parquet" in warnings) == (client is NARROWED)
            with pytest.raises(RetryLaterError) as raised:
                ask(store, client, lambda reads: Failing(Kind.QUERY, ""))
            assert ("speech" in str(raised.value)) == (client is NARROWED)
