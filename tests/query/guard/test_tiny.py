"""Tiny reads run on the event loop, which must never wait, and are accounted for like any other."""

import asyncio
import builtins
import io
import threading
from contextlib import closing

import pytest

from promlake.common.errors import OverLimitError, RateLimitedError
from promlake.common.units import now_ms
from promlake.query.api.labels import LabelValuesLookup
from promlake.query.api.queries import Query
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine, Grid
from promlake.query.guard import tiny
from promlake.server.kernels import load_kernels
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.index.segment import Segment
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.query.guard.conftest import _write
from tests.query.guard.support import ANYONE, END, START, HeldRead, body_of, fleet, query, until

NODE = 'gpu_util{instance="node-0007"}'


def panel(reads, text=NODE, step_ms=15_000):
    grid = Grid.range(START * 1000, END * 1000, step_ms)
    return reads.serve(ANYONE, Query(reads.results, reads.provisional, text, grid))


def at_once(registry):
    return registry.get_sample_value("promlake_reads_at_once_total")


@pytest.fixture(scope="module", autouse=True)
def _kernels():
    load_kernels(threading.Event())


@pytest.fixture(autouse=True)
def _no_deadline(monkeypatch):
    """Or a pause of the garbage collector could decide a test."""
    monkeypatch.setattr(tiny, "_MOST_CPU_SECONDS", 60)


@pytest.mark.parametrize(
    "text",
    [NODE, f"sum by (gpu) (rate({NODE}[1m]))", f"{NODE} / on (gpu) {NODE}", f"topk(2, {NODE})", "vector(1)"],
)
def test_it_is_answered_alike_and_is_counted_charged_and_listed(make_reads, registry, text):
    reads = make_reads(query_rate=1e-9, query_burst=1e-9)
    reads.reconfigure(reads.settings.model_copy(update={"rate_limits_observe_only": True}))

    async def scenario():
        on_a_thread = await body_of(await panel(reads, text + " " * 5000))
        assert at_once(registry) == 0
        reads.reconfigure(reads.settings.model_copy(update={"rate_limits_observe_only": False}))
        reads.reconfigure(reads.settings.model_copy(update={"query_burst": 2e-9}))
        assert await body_of(await panel(reads, text)) == on_a_thread
        with pytest.raises(RateLimitedError):
            await panel(reads, text)

    asyncio.run(scenario())
    assert at_once(registry) == 1
    assert text in [entry["query"] for entry in reads.ledger.list_expensive(5, now_ms())]
    assert registry.get_sample_value("promlake_reads_by_lane_total", {"lane": "normal"}) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"max_query_series": 7},
        {"max_query_samples": 300},
        {"max_query_memory": 1000},
        {"max_reply_series": 7},
        {"max_reply_points": 300},
        {"max_reply_size": 1000},
        {"blocked_reads": [{"pattern": "node-0007"}]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_every_cap_holds(make_reads, settings):
    async def scenario():
        await panel(make_reads(**settings))

    with pytest.raises(OverLimitError, match=next(iter(settings))):
        asyncio.run(scenario())


@pytest.mark.parametrize(
    ("pattern", "is_at_once"),
    [
        ("(?i)NODE.0007", True),
        ("node-0{3}7|x", False),
        (r"\\pLode-0007", False),
        ("node-0007|é.", False),
        ("node-0007" + ".?" * 60, False),
    ],
)
def test_only_a_short_and_plain_pattern_is_compiled_on_the_event_loop(
    make_reads, registry, pattern, is_at_once
):
    async def scenario(reads):
        expected = await body_of(await panel(reads))
        before = at_once(registry)
        assert await body_of(await panel(reads, f'gpu_util{{instance=~"{pattern}"}}')) == expected
        assert at_once(registry) - before == is_at_once

    asyncio.run(scenario(make_reads()))


def test_no_file_is_read_and_no_index_is_built_on_the_event_loop(tmp_path, registry, monkeypatch):
    threads = set()

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *given, **named: threads.add(threading.current_thread()) or original(*given, **named),
        )

    async def scenario(reads):
        variable = LabelValuesLookup("gpu", [NODE], START * 1000, END * 1000)
        for ask in (lambda: reads.serve(ANYONE, variable), lambda: panel(reads)):
            before = at_once(registry)
            cold = await body_of(await ask())
            assert at_once(registry) == before
            assert await body_of(await ask()) == cold
            assert at_once(registry) == before + 1

    with Store(tmp_path, StoreSettings(retention="0")) as store:
        _write(store, fleet())
        store.flush()
    with Store(tmp_path, StoreSettings(retention="0")) as store, closing(Engine()) as engine:
        _write(store, [({"__name__": "new"}, [(END * 1000, 1)])])
        store.components.catalog._manifests.clear()  # noqa: SLF001
        with closing(Reads(store, engine, registry=registry)) as reads:
            for place in (CatalogReader, "read_file"), (Segment, "build"), (io, "open"), (builtins, "open"):
                watch(*place)
            asyncio.run(scenario(reads))
        assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize(
    "text", ["sum(gpu_util) + count(latency_bucket)", 'count({gpu!=""})', "sum_over_time(vector(1)[20d:1s])"]
)
def test_a_large_or_wide_read_goes_to_a_thread(make_reads, registry, text):
    reads = make_reads()

    async def scenario():
        for _ in range(2):
            assert b'"value"' in await body_of(await query(reads, text, END * 1000))

    asyncio.run(scenario())
    assert at_once(registry) == 0


def test_one_that_overruns_its_time_starts_again_on_a_thread(make_reads, registry, monkeypatch):
    monkeypatch.setattr(tiny, "_MOST_CPU_SECONDS", 1e-5)
    reads = make_reads()

    async def scenario():
        assert await body_of(await panel(reads)) == await body_of(await panel(reads))

    asyncio.run(scenario())
    assert at_once(registry) == 0


@pytest.mark.parametrize(("spared_seconds", "served"), [(300, 1), (0, 2)])
def test_one_that_overran_is_not_tried_again_for_a_while(
    make_reads, registry, monkeypatch, spared_seconds, served
):
    monkeypatch.setattr(tiny, "_SPARED_SECONDS", spared_seconds)
    reads = make_reads()

    async def scenario():
        await panel(reads, f"sum({NODE})")
        before = at_once(registry)
        with monkeypatch.context() as patch:
            patch.setattr(tiny, "_MOST_CPU_SECONDS", 0)
            await panel(reads)
        await panel(reads)
        await panel(reads, f"max({NODE})")
        assert at_once(registry) - before == served

    asyncio.run(scenario())


@pytest.mark.parametrize("text", ["sum(latency_bucket)", "sum_over_time(vector(1)[5d:1s])"])
def test_a_large_panel_is_tried_at_once_only_once_for_each_step(make_reads, monkeypatch, text):
    reads, tries, run = make_reads(), [], tiny.TinyRun.run
    monkeypatch.setattr(tiny.TinyRun, "run", lambda self: tries.append(run(self)))

    async def scenario():
        await panel(reads, text + " ")  # Brings its files into memory.
        for step_ms, expected in [(15_000, 2), (15_000, 2), (30_000, 3)]:
            await panel(reads, text, step_ms)
            assert len(tries) == expected

    asyncio.run(scenario())


def test_it_gives_way_to_writes_and_overtakes_nobody(make_reads, registry):
    behind = [True]
    reads = make_reads(ingest_is_behind=lambda: behind[0])

    async def scenario():
        await panel(reads)
        behind[0] = False
        held = [HeldRead(reads, 0) for _ in range(5)]
        await until(lambda: sum(each.is_working for each in held) == 4)
        last = asyncio.create_task(panel(reads))
        await until(lambda: len(reads.ledger.running) == 6)
        await asyncio.gather(last, *(each.finish() for each in held))

    asyncio.run(scenario())
    assert at_once(registry) == 0


def test_a_crowd_takes_only_a_moment_of_the_event_loop(make_reads, registry):
    reads = make_reads()

    async def scenario():
        await panel(reads)
        await asyncio.gather(*(panel(reads) for _ in range(300)))

    asyncio.run(scenario())
    assert 0 < at_once(registry) < 150
