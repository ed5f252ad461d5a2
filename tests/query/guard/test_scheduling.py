"""Lanes, queues, shared runs and the memory budget, with reads that the test holds still."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from promlake.common.errors import OverLimitError, QueryCancelledError, QueryTimeoutError, RetryLaterError
from promlake.common.units import MIB
from promlake.common.work import ViewLost
from promlake.query.api.labels import LabelValuesLookup
from promlake.query.api.series import SeriesLookup
from promlake.query.guard import pacing
from promlake.query.guard.read import Kind, SelectorRange
from promlake.query.guard.requester import Requester
from promlake.query.guard.settings import GuardSettings
from promlake.query.promql.parser import parse, parse_selector
from tests.query.guard.support import (
    ANYONE,
    BUCKETS,
    END,
    ENDLESS,
    GPUS,
    START,
    HeldRead,
    ScriptedRead,
    body_of,
    data_of,
    query,
    until,
)

RANGE_MS = (START * 1000, END * 1000)
SMALL, MEDIUM, LARGE = 0, 0.1, 5


def queued(registry, size, lane="normal"):
    return registry.get_sample_value("promlake_reads_queued", {"lane": lane, "size": size})


def memory(registry):
    return registry.get_sample_value("promlake_read_memory_bytes")


async def fill_small_threads(reads):
    return [await HeldRead(reads, SMALL).started() for _ in range(4)]


async def finish(*held):
    await asyncio.gather(*(read.finish() for read in held))


def test_cheap_reads_alerts_and_rules_pass_while_expensive_reads_queue(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1)

    def rule():
        with reads.evaluate(parse("count(gpu_util)"), END * 1000, text="count", rule="r") as result:
            return result.values.tolist()

    async def scenario():
        running = [await HeldRead(reads, seconds).started() for seconds in (MEDIUM, LARGE)]
        waiting = [HeldRead(reads, MEDIUM), HeldRead(reads, LARGE)]
        await until(lambda: queued(registry, "medium") == queued(registry, "large") == 1)

        assert (await data_of(await query(reads, "count(gpu_util)", END * 1000)))["result"]
        assert (
            len(await data_of(await reads.serve(ANYONE, LabelValuesLookup("gpu", ["gpu_util"], *RANGE_MS))))
            == 8
        )
        await (await HeldRead(reads, LARGE, replace(ANYONE, is_alert=True)).started()).finish()
        assert await asyncio.to_thread(rule) == [GPUS]

        assert [read.starts for read in waiting] == [0, 0]
        await finish(*running, *waiting)

    asyncio.run(scenario())


def test_clients_take_turns_and_a_full_queue_refuses_the_one_that_filled_it(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1, max_queued_reads=3)

    async def scenario():
        first, flood = await HeldRead(reads, LARGE).started(), []
        for length in (1, 2, 3):
            flood.append(HeldRead(reads, LARGE))
            await until(lambda length=length: queued(registry, "large") == length)
        other = HeldRead(reads, LARGE, Requester(address="10.0.0.2"))
        with pytest.raises(RetryLaterError, match="max_queued_reads"):
            await flood[2].task

        await finish(first, flood[0])
        await other.started()
        assert flood[1].starts == 0
        await finish(other, flood[1])

    asyncio.run(scenario())


def test_waiting_for_a_turn_has_its_own_timeout_and_a_requests_timeout_covers_it(make_reads):
    reads = make_reads(max_concurrent_reads=1)

    def ask(**options):
        return asyncio.create_task(reads.serve(ANYONE, ScriptedRead(lambda _: [b"done"], 10**9), **options))

    async def scenario():
        first = await HeldRead(reads, LARGE).started()
        reads.reconfigure(GuardSettings(max_concurrent_reads=1, query_timeout="1s"))
        patient = ask()
        with pytest.raises(QueryTimeoutError, match="1s200ms"):
            await ask(timeout_ms=1200)
        reads.reconfigure(GuardSettings(max_concurrent_reads=1, queue_timeout="50ms"))
        with pytest.raises(RetryLaterError, match=r"waited 50ms .*queue_timeout"):
            await ask()
        await first.finish()
        assert (await patient).body == b"done"

    asyncio.run(scenario())


def test_an_underestimated_read_leaves_the_small_ones_when_others_wait(make_reads, registry):
    reads = make_reads(max_concurrent_reads=4)

    async def scenario():
        hogs = [await HeldRead(reads, SMALL, real_samples=30_000_000).started() for _ in range(4)]
        await finish(await HeldRead(reads, SMALL).started())
        await finish(*hogs)
        assert max(hog.starts for hog in hogs) == 2

    asyncio.run(scenario())


def test_identical_requests_run_once_and_each_gets_the_whole_reply(make_reads, registry):
    reads = make_reads()

    async def scenario():
        held = await fill_small_threads(reads)
        requests = [
            asyncio.create_task(
                reads.serve(Requester(address=f"10.0.0.{n}"), SeriesLookup(["latency_bucket"], *RANGE_MS))
            )
            for n in range(6)
        ]
        await until(lambda: len(reads.ledger.running) == 4 + 6)
        # The one that started the run leaves; the others must not notice.
        requests.pop(0).cancel()
        await finish(*held)
        answers = await asyncio.gather(*map(data_of, await asyncio.gather(*requests)))
        assert len(answers[0]) == BUCKETS and answers == [answers[0]] * 5

    asyncio.run(scenario())
    assert registry.get_sample_value("promlake_read_series_total") == BUCKETS
    assert registry.get_sample_value("promlake_reads_shared_total") == 5


def test_a_request_never_shares_a_run_that_began_before_an_acknowledged_write(make_reads, registry, write):
    reads = make_reads()

    async def scenario():
        def ask():
            return asyncio.create_task(query(reads, ENDLESS, END * 1000))

        def shared():
            return registry.get_sample_value("promlake_reads_shared_total")

        requests = [ask()]
        await until(lambda: any(read["samplesScanned"] for read in reads.ledger.list_running()))
        requests.append(ask())
        await until(lambda: len(reads.ledger.running) == 2)
        assert shared() == 1
        await asyncio.to_thread(write, [({"__name__": "news"}, [(END * 1000, 1)])])
        requests.append(ask())
        await until(lambda: len(reads.ledger.running) == 3)
        assert shared() == 1
        for request in requests:
            request.cancel()
        await asyncio.wait(requests)

    asyncio.run(scenario())


def test_cancelling_stops_the_work_and_frees_memory_and_queue_places(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1)

    async def scenario():
        running = await HeldRead(reads, LARGE, memory_bytes=MIB).started()
        waiting = HeldRead(reads, LARGE)
        await until(lambda: queued(registry, "large") == 1)
        waiting.task.cancel()
        await until(lambda: queued(registry, "large") == 0)
        assert memory(registry) == MIB
        running.task.cancel()
        await until(lambda: not running.is_working and memory(registry) == 0)
        assert waiting.starts == 0

    asyncio.run(scenario())


def test_a_read_waits_for_memory_that_others_hold_and_cheap_reads_still_pass(make_reads, registry):
    reads = make_reads(read_memory="80MiB", max_query_memory="70MiB")

    async def scenario():
        first = await HeldRead(reads, LARGE, memory_bytes=70 * MIB).started()
        second = HeldRead(reads, LARGE, memory_bytes=5 * MIB)
        await until(lambda: registry.get_sample_value("promlake_read_restarts_total", {"reason": "memory"}))
        await (await HeldRead(reads, SMALL, memory_bytes=5 * MIB).started()).finish()
        assert not second.is_working
        await first.finish()
        await (await second.started()).finish()

        with pytest.raises(OverLimitError, match="71MiB of memory, but max_query_memory is 70MiB"):
            await HeldRead(reads, LARGE, memory_bytes=71 * MIB).task

    asyncio.run(scenario())


def test_a_reply_stays_charged_until_it_is_sent_or_closed(make_reads, registry):
    reads = make_reads()

    async def scenario():
        for end in (body_of, lambda reply: asyncio.sleep(0, reply.close())):
            reply = await reads.serve(ANYONE, SeriesLookup(["latency_bucket"], *RANGE_MS))
            assert reply.body is None and memory(registry) > 2 * MIB
            await end(reply)
            await until(lambda: memory(registry) == 0)

    asyncio.run(scenario())


def test_a_generator_is_pulled_only_as_the_client_reads_and_is_closed(make_reads):
    reads, made, closed = make_reads(), [], threading.Event()

    def work(meter):
        try:
            while True:
                made.append(1)
                yield bytes(MIB)
        finally:
            closed.set()

    async def hang_up(piece):
        raise ConnectionError

    async def scenario():
        with pytest.raises(ConnectionError):
            await (await reads.serve(ANYONE, ScriptedRead(work))).send(hang_up)
        await until(closed.is_set)

    asyncio.run(scenario())
    assert len(made) == 1


@pytest.mark.parametrize("is_behind", [False, True])
def test_reads_give_way_only_while_writes_are_queueing(make_reads, registry, is_behind):
    reads = make_reads(ingest_is_behind=lambda: is_behind)

    def work(meter):
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            meter.checkpoint()
        return [b"%d" % meter.max_threads]

    start = time.monotonic()
    reply = asyncio.run(reads.serve(ANYONE, ScriptedRead(work, 10**8)))
    assert (reply.body == b"1") == is_behind
    if is_behind:
        # It had a quarter of a core at most. On a busy machine that takes no pause.
        assert time.monotonic() - start > 0.6
    else:
        assert not registry.get_sample_value("promlake_read_paused_seconds_total", {"priority": "ordinary"})


def test_beside_ingest_reads_take_turns_but_none_waits_for_ever(monkeypatch):
    pacer, never, resumed = pacing.Pacer(0.1, lambda: True), threading.Event(), threading.Event()

    def resume():
        pacer.pause(pacing.Priority.URGENT, never)
        resumed.set()
        pacer.charge(pacing.Priority.URGENT, 0)

    pacer.pause(pacing.Priority.ORDINARY, never)
    threading.Thread(target=resume).start()
    assert resumed.wait(30)

    resumed.clear()
    monkeypatch.setattr(pacing, "_MOST_WAIT_FOR_TURN_SECONDS", 60)
    threading.Thread(target=resume).start()
    assert not resumed.wait(0.1)
    pacer.charge(pacing.Priority.ORDINARY, 0)
    assert resumed.wait(30)


def test_a_rule_stops_at_its_timeout_at_shutdown_and_at_a_cap(make_reads):
    reads, stopping = make_reads(max_query_series=GPUS - 1), threading.Event()

    def evaluate(text, **options):
        with reads.evaluate(parse(text), END * 1000, text=text, rule="r", **options):
            pass

    with pytest.raises(QueryTimeoutError):
        evaluate(ENDLESS, timeout_ms=50)
    with pytest.raises(OverLimitError, match="max_query_series"):
        evaluate("sum(gpu_util)")
    stopping.set()
    with pytest.raises(QueryCancelledError):
        evaluate(ENDLESS, stopping=stopping)


def test_a_rules_result_is_limited_in_bytes_as_a_reply_is(make_reads):
    reads = make_reads(max_reply_size="10KiB")
    with reads.evaluate(parse("sum(gpu_util)"), END * 1000, text="few", rule="r") as result:
        assert len(result) == 1
    with (
        pytest.raises(OverLimitError, match="max_reply_size is 10KiB"),
        reads.evaluate(parse("gpu_util"), END * 1000, text="many", rule="r"),
    ):
        pass


def test_a_read_that_has_lost_its_view_starts_again_on_a_new_one(make_reads):
    readers = []

    def look(reader, meter):
        readers.append(reader)
        if len(readers) == 1:
            raise ViewLost

    make_reads().inspect(look, text="", rule="r", stopping=threading.Event())
    assert len(set(readers)) == 2


def test_a_rule_waits_for_memory_and_keeps_its_own_while_it_uses_its_result(make_reads, registry):
    reads = make_reads(read_memory="80MiB", max_query_memory="70MiB")
    starts = []

    def work(reader, meter):
        starts.append(1)
        meter.reserve(20 * MIB)

    async def scenario():
        held = await HeldRead(reads, LARGE, memory_bytes=70 * MIB).started()
        rule = asyncio.create_task(
            asyncio.to_thread(reads.inspect, work, text="", rule="r", stopping=threading.Event())
        )
        await until(lambda: registry.get_sample_value("promlake_read_restarts_total", {"reason": "memory"}))
        await held.finish()
        await rule

    asyncio.run(scenario())
    assert len(starts) == 2
    with reads.evaluate(parse("gpu_util"), END * 1000, text="gpu_util", rule="r"):
        assert memory(registry) > 0
    assert memory(registry) == 0


def test_sql_and_wide_reads_hold_up_nothing_else(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1)
    everything, let_go = [SelectorRange(parse_selector('{le!=""}'), *RANGE_MS)], threading.Event()

    async def scenario():
        wide = ScriptedRead(lambda _: [b"%d" % let_go.wait(60)], 10**9, ranges=everything)
        wide_task = asyncio.create_task(reads.serve(ANYONE, wide))
        where = {"lane": "background", "size": "large"}
        await until(lambda: registry.get_sample_value("promlake_reads_running", where))
        sql = [await HeldRead(reads, 0, kind=Kind.SQL).started(), HeldRead(reads, 0, kind=Kind.SQL)]
        await until(lambda: queued(registry, "large", "sql") == 1)

        for client in (ANYONE, replace(ANYONE, is_alert=True)):
            await (await HeldRead(reads, LARGE, client).started()).finish()
        assert len(await data_of(await reads.serve(ANYONE, SeriesLookup(['{gpu!=""}'], *RANGE_MS)))) == GPUS
        let_go.set()
        assert (await wide_task).body == b"1"
        await finish(*sql)

    asyncio.run(scenario())


def test_observers_see_every_selector_with_its_range_and_only_tiny_reads_on_the_event_loop(make_reads):
    reads, seen = make_reads(), []

    def observer(kind, text, scans):
        assert threading.current_thread() is not threading.main_thread() or kind is Kind.QUERY
        seen.append((kind, [(scan.selector[0].value, scan.end_ms) for scan in scans]))

    def rule():
        with reads.evaluate(parse("d"), 9000, text="d", rule="r"):
            pass

    async def scenario():
        await query(reads, "a + b offset 1s", 5000)
        await reads.serve(ANYONE, SeriesLookup(["c"], 0, 7000))
        await asyncio.to_thread(rule)

    reads.observe(observer)
    asyncio.run(scenario())
    assert seen == [
        (Kind.QUERY, [("a", 5000), ("b", 4000)]),
        (Kind.SERIES, [("c", 7000)]),
        (Kind.RULE, [("d", 9000)]),
    ]


def test_the_background_lane_starts_nothing_while_its_unsent_replies_are_large(make_reads, registry):
    reads, started = make_reads(), []
    everything = [SelectorRange(parse_selector('{le!=""}'), *RANGE_MS)]

    def work(meter):
        started.append(1)
        meter.reserve(40 * MIB)
        return [bytes(MIB)] * 2

    def ask():
        return asyncio.create_task(
            reads.serve(ANYONE, ScriptedRead(work, 0, Kind.FEDERATE, ranges=everything))
        )

    async def scenario():
        first, second = await ask(), ask()
        where = {"lane": "background", "size": "medium"}
        await until(lambda: registry.get_sample_value("promlake_reads_running", where))
        await asyncio.wait([second], timeout=0.2)
        assert len(started) == 1
        await body_of(first)
        await body_of(await second)

    asyncio.run(scenario())


def test_one_clients_kinds_of_read_take_turns(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1)

    async def scenario():
        first, waiting = await HeldRead(reads, LARGE).started(), []
        for length, kind in enumerate((Kind.REMOTE_READ, Kind.REMOTE_READ, Kind.QUERY), 1):
            waiting.append(HeldRead(reads, LARGE, kind=kind))
            await until(lambda length=length: queued(registry, "large") == length)
        await finish(first, waiting[0])
        await waiting[2].started()
        assert waiting[1].starts == 0
        await finish(waiting[2], waiting[1])

    asyncio.run(scenario())
