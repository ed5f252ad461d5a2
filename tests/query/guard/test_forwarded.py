"""A query node's calls at a writer, and reads that wait for the network at a query node."""

import asyncio
import time

import pytest

from promlake.common.errors import OverLimitError, QueryTimeoutError, RateLimitedError
from promlake.common.units import MIB
from promlake.query.guard.read import Kind, SelectorRange
from promlake.query.promql.parser import parse_selector
from tests.query.guard.support import ANYONE, BUCKETS, END, START, HeldRead, ScriptedRead, until

EVERYTHING = [SelectorRange(parse_selector('{le!=""}'), START * 1000, END * 1000)]


def call(reads, kind, samples=0, **options):
    def work(meter):
        meter.add_samples(samples)
        return [b"rows"]

    return reads.serve(ANYONE, ScriptedRead(work, samples, kind, **options))


def test_a_forwarded_read_is_not_charged_refused_blocked_or_wide(make_reads, registry):
    reads = make_reads(query_rate=0.001, query_burst=1, blocked_reads=[{"pattern": "le!="}])

    async def scenario():
        for _ in range(3):
            await call(reads, Kind.FORWARDED, 10**9, ranges=EVERYTHING)
        await call(reads, Kind.REMOTE_READ, 10**9)
        with pytest.raises(RateLimitedError):
            await call(reads, Kind.REMOTE_READ)
        assert (await call(reads, Kind.FORWARDED, ranges=EVERYTHING)).body == b"rows"

    asyncio.run(scenario())
    assert registry.get_sample_value("promlake_reads_by_lane_total", {"lane": "alert"}) == 1
    assert registry.get_sample_value("promlake_reads_by_lane_total", {"lane": "normal"}) == 4


def test_a_forwarded_read_obeys_the_caps_and_the_timeout(make_reads):
    reads = make_reads(max_query_series=BUCKETS - 1, max_query_memory="1MiB")

    def endless(meter):
        while True:
            meter.checkpoint()

    async def scenario():
        with pytest.raises(OverLimitError, match="max_query_series"):
            await call(reads, Kind.FORWARDED, ranges=EVERYTHING)
        with pytest.raises(OverLimitError, match="max_query_memory"):
            await HeldRead(reads, 0, memory_bytes=2 * MIB, kind=Kind.FORWARDED).task
        with pytest.raises(QueryTimeoutError):
            await reads.serve(ANYONE, ScriptedRead(endless, kind=Kind.FORWARDED), timeout_ms=20)

    asyncio.run(scenario())


def test_small_forwarded_reads_pass_full_lanes_and_start_once(make_reads, registry):
    reads = make_reads(max_concurrent_reads=1)

    async def scenario():
        others = [await HeldRead(reads, seconds).started() for seconds in (0.1, 5, 0, 0, 0, 0)]
        others.append(await HeldRead(reads, 0, kind=Kind.FORWARDED).started())
        assert (await call(reads, Kind.FORWARDED, text="x" * 300_000)).body == b"rows"
        blocks = [HeldRead(reads, 0.0025, real_samples=250_000, kind=Kind.FORWARDED) for _ in range(16)]
        where = {"lane": "alert", "size": "small"}
        await until(lambda: registry.get_sample_value("promlake_reads_queued", where) == 13)
        await asyncio.gather(*(block.finish() for block in blocks))
        assert [block.starts for block in blocks] == [1] * 16
        await asyncio.gather(*(read.finish() for read in others))

    asyncio.run(scenario())


def test_waiting_for_the_network_is_not_charged_and_restarts_nothing(make_reads, registry):
    reads, starts = make_reads(is_remote=True), []

    def work(meter):
        starts.append(1)
        for _ in range(20):
            time.sleep(0.02)
            meter.checkpoint()
        return [b"rows"]

    async def scenario():
        await asyncio.gather(*(reads.serve(ANYONE, ScriptedRead(work)) for _ in range(20)))

    asyncio.run(scenario())
    assert len(starts) == 20
    # They waited for 8 seconds in all.
    assert registry.get_sample_value("promlake_read_cost_seconds_total", {"kind": "remote_read"}) < 0.4
