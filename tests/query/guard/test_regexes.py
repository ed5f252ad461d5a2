"""Regular expressions stop with their request, and leave room for others."""

import asyncio
import random
import re
import uuid

import pyarrow as pa
import pytest

from promlake.common import regex
from promlake.common.errors import BadInputError, OverLimitError, QueryCancelledError, QueryTimeoutError
from promlake.common.regex import Regex
from promlake.query.api.series import SeriesLookup
from tests.query.guard.support import ANYONE, END, START, data_of, query, until

# Its automaton has too many states to remember, so RE2 takes every step that it can.
COSTLY = "(.*[0-7].{20}|.*[a-f].{15}|.?){25}x"
COSTLIER = "|".join(f"{COSTLY}{i}" for i in range(20))
TIME_MS = (START - 86_400) * 1000
_random = random.Random(0)
UUIDS = [str(uuid.UUID(int=_random.getrandbits(128))) for _ in range(400)]
# Each of these takes minutes to finish.
LONG = f'label_replace(vector(1), "a", "{"".join(UUIDS) * 30}", "", "")'
QUERIES = {
    "many values": " or ".join(f'costly{{uuid=~"{COSTLY}{i}"}}' for i in range(250)),
    "one long value": f'costly{{text=~"{COSTLIER}"}}',
    "label_replace": f'label_replace({LONG}, "b", "$1", "a", "{COSTLIER}")',
}


@pytest.fixture(autouse=True)
def _series(write):
    labels = [{"uuid": each} for each in UUIDS] + [
        {"text": "".join(UUIDS[i:] + UUIDS[:i])} for i in range(40)
    ]
    write([({"__name__": "costly", **each}, [(TIME_MS, 1)]) for each in labels])


def has_worked(reads, count=1):
    return sum(read["costSeconds"] > 0.02 for read in reads.ledger.list_running()) == count


async def stopped(reads, registry):
    """Listed for as long as a thread works."""
    async with asyncio.timeout(15):
        await until(lambda: not reads.ledger.list_running())
        lanes = next(family for family in registry.collect() if family.name == "promlake_reads_running")
        assert sum(lane.value for lane in lanes.samples) <= 1
        await asyncio.to_thread(reads.close)


@pytest.mark.parametrize("text", QUERIES.values(), ids=QUERIES)
@pytest.mark.parametrize("ending", ["timeout", "hang-up", "cancel", "shutdown"])
def test_a_costly_pattern_stops_with_its_request(make_reads, registry, text, ending):
    async def scenario():
        reads = make_reads()
        timeout_ms = 500 if ending == "timeout" else None
        task = asyncio.create_task(query(reads, text, TIME_MS, timeout_ms=timeout_ms))
        await until(lambda: task.done() or has_worked(reads))
        if ending == "hang-up":
            task.cancel()
        elif ending == "cancel":
            assert reads.ledger.cancel(reads.ledger.list_running()[0]["id"])
        elif ending == "shutdown":
            await asyncio.wait_for(asyncio.to_thread(reads.close), 15)
        errors = {"timeout": QueryTimeoutError, "hang-up": asyncio.CancelledError}
        with pytest.raises(errors.get(ending, QueryCancelledError)):
            await task
        await stopped(reads, registry)

    asyncio.run(scenario())


def test_thousands_of_selectors_stop_at_a_hang_up(make_reads, registry):
    async def scenario():
        reads = make_reads()
        matches = [f'{{uuid=~"{COSTLY}{i}"}}' for i in range(9000)]
        task = asyncio.create_task(reads.serve(ANYONE, SeriesLookup(matches, TIME_MS, TIME_MS)))
        await until(lambda: has_worked(reads))
        task.cancel()
        await stopped(reads, registry)

    asyncio.run(scenario())


def test_a_patterns_process_counts_as_the_reads_memory(make_reads):
    async def scenario():
        with pytest.raises(OverLimitError, match="max_query_memory"):
            await query(make_reads(max_query_memory="8MiB"), QUERIES["one long value"], TIME_MS)

    asyncio.run(scenario())


def test_a_blocked_pattern_stops_too(make_reads, registry):
    async def scenario():
        reads = make_reads(blocked_reads=[{"pattern": COSTLIER}])
        with pytest.raises(QueryTimeoutError):
            await query(reads, "up # " + "".join(UUIDS) * 100, TIME_MS, timeout_ms=500)
        await stopped(reads, registry)

    asyncio.run(scenario())


def test_costly_patterns_leave_the_small_threads_to_a_panel(make_reads):
    async def scenario():
        reads = make_reads()
        queries = [f'costly{{text=~"{COSTLIER}{i}"}}' for i in range(4)]
        tasks = [asyncio.create_task(query(reads, text, TIME_MS)) for text in queries]
        await until(lambda: has_worked(reads, 4))
        reply = await query(reads, 'count(gpu_util{instance="node-0001"})', END * 1000)
        assert (await data_of(reply))["result"][0]["value"][1] == "8"
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(scenario())


@pytest.mark.parametrize("steps_per_call", [10**9, 20_000, 1], ids=["one call", "batches", "process"])
def test_every_way_of_matching_agrees(monkeypatch, steps_per_call):
    monkeypatch.setattr(regex, "STEPS_PER_CALL", steps_per_call)
    values, pattern = ["skipped", "", "é\n-a", *UUIDS], r"([^-]*)-(?P<rest>[a-c].*)|(q)?"
    expected = [re.fullmatch(pattern, value, re.DOTALL) for value in values[1:]]
    compiled, strings = Regex.whole(pattern), pa.array(values)[1:]
    found = compiled.matches(strings)
    assert found.tolist() == [match is not None for match in expected]
    expanded = compiled.expand(strings, [compiled.group_numbers["rest"], "\\é", 1, 3], 10**5).filter(found)
    assert expanded.to_pylist() == [match.expand(r"\2\\é\1\3") for match in expected if match]


def test_a_long_pattern_works_and_one_that_would_take_gigabytes_is_refused():
    listed = Regex.whole("|".join(f"{each}.{i}" for each in UUIDS for i in range(2)))
    assert listed.matches(pa.array([UUIDS[7] + ":1", UUIDS[7] + ":2"])).tolist() == [True, False]
    with pytest.raises(BadInputError, match="too large"):
        Regex.whole(r"\pL." * 500_000)
