"""The guard's building blocks, where a whole server cannot reach their edges."""

import gzip
import random
import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest

from promlake.common import work
from promlake.common.units import DAY_MS, now_ms
from promlake.query.guard import pacing
from promlake.query.guard.lanes import FairQueue, Lane, Size, Turns
from promlake.query.guard.ledger import MAX_ENTRIES, Ranking
from promlake.query.guard.pacing import Pacer, Priority
from promlake.query.guard.pieces import PIECE_BYTES, Pieces
from promlake.query.guard.read import Kind
from promlake.query.guard.request import MAX_SHOWN_CHARACTERS, ReadRequest
from promlake.query.guard.settings import GuardSettings
from tests.query.guard.support import ANYONE
from tests.support.waiting import wait_for


@pytest.mark.parametrize("may_gzip", [False, True])
@pytest.mark.parametrize("size_bytes", [0, 100, PIECE_BYTES - 1, PIECE_BYTES, 3 * PIECE_BYTES + 1])
def test_pieces_add_up_to_the_reply(size_bytes, may_gzip):
    plain = random.Random(1).randbytes(size_bytes)
    pieces = Pieces(
        (plain[at : at + 4096] for at in range(0, size_bytes, 4096)), may_gzip, lambda: None, 2**30
    )
    sent = pieces.current
    while not pieces.is_finished:
        pieces.advance()
        sent += pieces.current
    assert pieces.is_gzip == (may_gzip and size_bytes > 100)
    assert (gzip.decompress(sent) if pieces.is_gzip else sent) == plain
    assert pieces.plain_bytes == size_bytes


def test_a_queue_keeps_its_bounds_through_cancellations_and_overflow():
    queue, chance, inside, most = FairQueue(Lane.NORMAL, Size.LARGE, 3, 20), random.Random(1), [], []

    def task():
        inside.append(1)
        most.append(len(inside))
        time.sleep(0.0005)
        inside.pop()

    futures = []
    for _ in range(2000):
        futures.append(queue.submit(chance.randrange(4), task))
        chance.choice(futures[-30:]).cancel()
        assert queue.queued <= 20
    assert not wait([future for future in futures if not future.cancelled()], timeout=60).not_done
    queue.close()
    assert (queue.running, queue.queued) == (0, 0) and max(most) <= 3


@pytest.mark.parametrize(("gaps_seconds", "pause_seconds"), [([5], 3), ([20], 3), ([6, 6], 7)])
def test_rules_pause_longer_if_ingest_stays_behind(monkeypatch, gaps_seconds, pause_seconds):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += max(seconds, 0.001)

    monkeypatch.setattr(pacing, "time", clock)
    pacer = Pacer(0.1, lambda: True)
    for seconds in gaps_seconds:
        assert pacer.must_give_way(Priority.URGENT)
        sleep(seconds)
    pacer.charge(Priority.URGENT, 1)
    pacer.pause(Priority.URGENT, SimpleNamespace(wait=sleep))
    assert pacer.paused_seconds[Priority.URGENT] == pytest.approx(pause_seconds, abs=0.2)


def test_a_pause_ends_when_the_read_is_stopped_or_nothing_is_more_important():
    stopped, answers, priority = threading.Event(), iter([True, True, False]), Priority.BACKGROUND
    pacer = Pacer(0.001, lambda: next(answers, False))
    pacer.charge(priority, 3600)
    pacer.pause(priority, stopped)
    assert pacer.paused_seconds[priority] > 0 and next(answers, None) is None
    stopped.set()
    pacer = Pacer(0.001, lambda: True)
    pacer.charge(priority, 3600)
    pacer.pause(priority, stopped)


@pytest.mark.parametrize(
    ("turn_seconds", "order"), [(3600, ["first", "second"]), (0.001, ["second", "first"])]
)
def test_a_read_waits_for_a_turn_but_not_for_one_that_is_overrun(turn_seconds, order):
    turns, ended = Turns(turn_seconds), []

    def second():
        with turns.taken():
            ended.append("second")

    thread = threading.Thread(target=second)
    with turns.taken():
        thread.start()
        thread.join(0.1 if order[0] == "first" else 60)
        ended.append("first")
    thread.join()
    assert ended == order


def test_a_turn_that_is_overrun_lets_only_the_next_read_start(monkeypatch):
    turns, started, may_end = Turns(0), [], threading.Event()

    def read(number):
        with turns.taken():
            started.append(number)
            may_end.wait(60)

    threads = [threading.Thread(target=read, args=[number]) for number in range(3)]
    with turns.taken():
        monkeypatch.setattr(turns, "_turn_seconds", 3600)
        for thread in threads:
            thread.start()
        wait_for(lambda: started)
    threads[0].join(0.1)
    assert len(started) == 1
    may_end.set()
    for thread in threads:
        thread.join()
    assert sorted(started) == [0, 1, 2]


def test_a_read_that_waits_for_a_file_gives_up_its_turn():
    turns, has_run = Turns(3600), threading.Event()

    def second():
        with turns.taken():
            has_run.set()

    with turns.taken():
        threading.Thread(target=second, daemon=True).start()
        assert not has_run.wait(0.05)
        work.before_waiting()
        assert has_run.wait(60)


def test_a_ranking_is_bounded_keeps_its_heaviest_and_forgets_after_a_day():
    ranking, settings = Ranking(), GuardSettings()
    ranking.add(ReadRequest(ANYONE, Kind.QUERY, "x" * 1_000_000, settings), 100, "served", "")
    for number in range(3 * MAX_ENTRIES):
        ranking.add(ReadRequest(ANYONE, Kind.QUERY, str(number), settings), 1, "served", "")
    entries = ranking.top(10 * MAX_ENTRIES, now_ms())
    assert len(entries) <= MAX_ENTRIES
    assert entries[0].weight == 100 and len(entries[0].text) < MAX_SHOWN_CHARACTERS + 50
    assert ranking.top(1, now_ms() + 2 * DAY_MS) == []
