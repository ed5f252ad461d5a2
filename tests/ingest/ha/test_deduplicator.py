"""The HA rule, through a receiver over a real store. Times are in seconds."""

import itertools
import random
import shutil
import threading
from contextlib import closing

import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import HOUR_MS, KIB, MAX_TIME_MS, MIB, MIN_TIME_MS
from promlake.ingest.ha import series_table
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import STALE_BITS, Table
from promlake.storage.layout import Layout
from tests.storage.conftest import disk_of_size  # noqa: F401
from tests.storage.helpers import MIDNIGHT_MS, bits, open_store, read, selectors
from tests.support.ha_cases import CASES
from tests.support.remote_write import CONTENT_TYPES, STALE, Histogram, body

ORIGIN_MS = MIDNIGHT_MS - 100_000


class Lake:
    def __init__(self, directory):
        self._directory = directory
        self.open()

    def open(self):
        self.store = open_store(self._directory, max_active_series_per_metric=10_000)
        self.receiver = Receiver(self.store, IngestSettings(ha_replica_label="replica"))

    def close(self):
        self.receiver.close()
        self.store.close()

    def restart(self, damage=None):
        self.close()
        if damage and (claims := Layout(self._directory).ha_claims).exists():
            claims.write_bytes(damage(claims.read_bytes()))
        self.open()

    def submit(self, series, **options):
        return self.receiver.submit(body(series), CONTENT_TYPES[1], "snappy", **options)

    def send(self, replica, times, value=1.0, name="m", **options):
        return self.submit([sent(replica, times, value, __name__=name)], **options).result()

    def senders(self):
        """For each stored time, the replica whose letter's code is its value."""
        names = {bits(float(ord(name))): name for name in "abc"}
        cells = {
            ts_ms: cell for (series, ts_ms), cell in read(self.store).items() if ("__name__", "m") in series
        }
        return {(ts_ms - ORIGIN_MS) / 1000: names[cells[ts_ms]] for ts_ms in sorted(cells)}

    def times(self, stale=False, **labels):
        return sorted(
            (ts_ms - ORIGIN_MS) / 1000
            for (series, ts_ms), cell in read(self.store).items()
            if (cell == STALE_BITS) == stale and dict(series) == {"__name__": "m", **labels}
        )


def sent(replica, times, value=1.0, **labels):
    samples = [(ORIGIN_MS + round(time * 1000), value) for time in times]
    return {"__name__": "m", "replica": replica, **labels}, samples


@pytest.fixture
def lake(tmp_path):
    lake = Lake(tmp_path)
    yield lake
    lake.close()


@pytest.mark.parametrize(("followed", "other", "kept"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("way", ["at once", "one by one", "after a restart", "imported"])
def test_the_other_replica_fills_the_gaps(lake, way, followed, other, kept):
    lake.send("a", followed)
    if way == "after a restart":
        lake.store.flush_head()
        lake.restart()
    if way == "imported":
        assert lake.send("b", other, gaps_ms=(MIN_TIME_MS, MAX_TIME_MS)).stored == len(kept)
    else:
        for times in [[time] for time in other] if way == "one by one" else [other]:
            assert lake.send("b", times).written[Table.SAMPLES] == len(times)
    assert lake.times() == sorted([*followed, *kept])


def test_a_pair_is_stored_once_and_shards_and_strangers_whole(lake):
    senders = [
        ("k8s-0", 0, {"prometheus": "k8s", "node": "1"}),
        ("k8s-1", 4, {"prometheus": "k8s", "node": "1"}),
        ("k8s-shard-1-0", 2, {"prometheus": "k8s", "node": "2"}),
        ("other-0", 3, {"prometheus": "other", "node": "1"}),
        ("", 1, {"node": "3"}),
    ]
    for scrape in range(0, 150, 15):
        for replica, offset, labels in senders:
            lake.submit([sent(replica, [scrape + offset], **labels)]).result()
    for _, offset, labels in senders[:1] + senders[2:]:
        assert lake.times(**labels) == list(range(offset, 150, 15))


def arrivals_of(chance, replica, interval):
    """When each of a replica's samples arrives, with missed scrapes, an outage, and a backlog."""
    phase, lag = chance.uniform(0, interval), chance.choice([0, 0.2, 7]) * interval
    down, cut_off = chance.randrange(10, 40), chance.randrange(4, 40)
    for scrape in range(50):
        if not down <= scrape < down + 8 and scrape not in (down - 5, down + 12):
            sent_at = cut_off + 20 if cut_off <= scrape < cut_off + 20 else scrape
            time = round(phase + interval * scrape + chance.uniform(0, 0.003 * interval), 3)
            yield phase + interval * sent_at + lag + scrape / 1000, replica, time


def assert_each_is_kept_or_has_anothers_twin(lake, arrivals, spacing):
    kept = lake.senders()
    for _, replica, time in arrivals:
        twins = [one for one, sender in kept.items() if sender != replica and abs(one - time) < spacing]
        assert kept.get(time) == replica or twins, (replica, time)


def damaged(content):
    return content[:-1] + b"?"


def cut_off(content):
    return content + content[:20]


@pytest.mark.parametrize("seed", range(12))
def test_with_lag_outages_and_restarts_a_pair_is_stored_once(lake, seed):
    chance, interval = random.Random(seed), [5, 15, 60][seed % 3]
    lake.send("elsewhere", [chance.choice([-1000, 5000])], name="other")
    arrivals = sorted([*arrivals_of(chance, "a", interval), *arrivals_of(chance, "b", interval)])
    for number, (_, replica, time) in enumerate(arrivals):
        lake.send(replica, [time], ord(replica))
        if number > 8 and chance.random() < 0.04:
            lake.restart()
    # The first samples come before the series has shown its interval.
    assert_each_is_kept_or_has_anothers_twin(lake, arrivals[4:], interval)
    settled = [time for time in lake.times() if time > 2 * interval]
    assert min(later - earlier for earlier, later in itertools.pairwise(settled)) > 0.85 * interval


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_forgotten_a_sample_is_dropped_only_for_another_replicas(lake, seed, monkeypatch):
    monkeypatch.setattr(series_table, "FORGET_AFTER_MS", -HOUR_MS)
    chance = random.Random(seed)
    arrivals = sorted(one for replica in "abc"[: 1 + seed % 3] for one in arrivals_of(chance, replica, 15))
    if is_shuffled := seed % 2:
        chance.shuffle(arrivals)
    for _, replica, time in arrivals:
        waiting = lake.submit([sent(replica, [time], ord(replica))])
        if (event := chance.randrange(60)) < 2:
            lake.restart(damaged if event else None)
        elif event == 2:  # The table of series has to grow, and so forgets.
            lake.submit([sent("z", [5000], __name__="crowd")] * 7000)
        elif event < 30:
            waiting.result()
    lake.restart()
    # Out of order, a replica's spacing is that of the samples which it has sent so far.
    assert_each_is_kept_or_has_anothers_twin(lake, arrivals, 300 if is_shuffled else 45)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0, 15, 30], [45, *range(75, 346, 15)]),
        ([], range(0, 120, 10)),
        ([], range(-3000, -2960, 5)),
        ([1400], range(1401, 1406)),
        ([1200, 1260, 1320], [1335, 1350]),
    ],
)
@pytest.mark.parametrize("damage", [None, damaged])
def test_a_lone_replica_loses_nothing_after_a_restart(lake, before, after, damage):
    lake.send("z", [1485, 1500], name="other"), lake.send("a", before)
    lake.restart(damage)
    for time in after:
        lake.send("a", [time])
    assert lake.times() == [*before, *after]


def test_a_late_replica_fills_all_of_a_hole(lake):
    lake.send("a", [0, 15, 30]), lake.send("b", [7, 22, 37]), lake.send("a", [300])
    for time in range(52, 308, 15):
        lake.send("b", [time])
    assert lake.times() == [0, 15, 30, *range(52, 278, 15), 300]


@pytest.mark.parametrize("interval", [30, 60])
def test_a_lagging_pair_does_not_alternate_after_a_restart(lake, interval):
    lake.send("z", [1500], name="other")
    lake.restart()
    for scrape in range(16):
        lake.send("ab"[scrape % 2], [scrape * interval / 2], ord("ab"[scrape % 2]))
    assert "".join(lake.senders().values()) == "abbbbbbbb"


def test_a_pair_is_stored_once_across_a_crash_that_cut_off_the_claims(lake):
    lake.send("a", range(0, 300, 60), ord("a"))
    lake.restart(cut_off)
    lake.send("b", range(30, 280, 60), ord("b"))
    assert "".join(lake.senders().values()) == "aaaaa"


def test_two_late_replicas_in_one_request_are_stored_once(lake):
    lake.send("a", [1000, 1015, 1030]), lake.send("b", [1007])
    lake.submit([sent("b", [7, 22, 37, 52]), sent("a", [0, 15, 30])]).result()
    assert lake.times() == [0, 15, 30, 52, 1000, 1015, 1030]


def test_corrections_after_a_delete_are_all_stored(lake):
    for time in range(0, 450, 15):
        lake.send("a", [time]), lake.send("b", [time + 7])
    lake.store.delete_series(selectors("m"), ORIGIN_MS + 110_000, ORIGIN_MS + 500_000)
    lake.store.clean_tombstones()
    for time in range(120, 450, 15):
        lake.send("a", [time], 9.0)
    assert lake.times() == list(range(0, 450, 15))


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_replicas_second_value_for_one_time_is_a_collision(lake, caplog, is_restarted):
    lake.send("b", [-15]), lake.send("a", [0, 15]), lake.send("b", [7])
    if is_restarted:
        lake.restart()
    lake.send("a", [15], 2.0)
    lake.store.flush()
    assert "Not stored (collision)" in caplog.text


@pytest.mark.parametrize("stored", [1.0, Histogram(1, 1.0, positive={0: 1})])
@pytest.mark.parametrize("imported", [2.0, Histogram(2, 1.0, positive={0: 2})])
def test_an_import_reports_a_value_that_differs(lake, stored, imported):
    lake.send("", [0, 15], stored)
    assert lake.send("", [0, 15], stored, gaps_ms=(MIN_TIME_MS, MAX_TIME_MS))[1:] == (None, 0, 2)
    outcome = lake.send("", [0, 16, 30], imported, gaps_ms=(MIN_TIME_MS, MAX_TIME_MS))
    assert (outcome.error.startswith("refused 1: another value"), *outcome[2:]) == (True, 1, 1)


def test_a_look_up_holds_up_no_other_sender(lake, monkeypatch):
    lake.send("a", [0, 15, 30])
    lake.restart()
    lake.send("z", [40], name="other")
    is_reading, may_read, reader = threading.Event(), threading.Event(), lake.store.reader

    def slow_reader():
        is_reading.set()
        may_read.wait(60)
        return reader()

    monkeypatch.setattr(lake.store, "reader", slow_reader)
    late = lake.submit([sent("b", [37, 52])])
    assert is_reading.wait(60)
    assert (lake.send("a", [45]).stored, late.done()) == (1, False)
    may_read.set()
    assert late.result().stored == 0


def test_a_lone_replica_loses_nothing_in_any_order(lake):
    times = [100, 115, 116, 130, 20, 21, 99, 400, 129]
    for time in times:
        lake.send("a", [time])
    assert lake.times() == sorted(times)


def test_a_stale_marker_counts_only_when_both_have_lost_the_series(lake):
    for scrape in (0, 15, 30):
        lake.send("a", [scrape]), lake.send("b", [scrape + 7])
    lake.send("a", [45], STALE), lake.send("b", [52, 67]), lake.send("a", [75])
    assert (lake.times(), lake.times(stale=True)) == ([0, 15, 30, 52, 67], [])
    lake.send("b", [82], STALE), lake.send("a", [90], STALE)
    assert lake.times(stale=True) == [90]


def test_histograms_follow_the_same_rule(lake):
    histogram = Histogram(1, 1.0, positive={0: 1})
    lake.send("a", [0, 15, 30, 105, 120], histogram), lake.send("b", range(7, 150, 15), histogram)
    with lake.store.reader() as reader:
        everything = (MIN_TIME_MS, MAX_TIME_MS)
        ts_ms = reader.select([], *everything).read_rows(Table.HISTOGRAMS, 0, 1, *everything).ts_ms
    assert ((ts_ms - ORIGIN_MS) // 1000).tolist() == [0, 15, 30, 52, 67, 82, 105, 120, 142]


def test_a_sample_that_was_not_stored_is_no_twin(lake, monkeypatch):
    def fail(batches):
        raise RetryLaterError("the disk is full")

    lake.send("a", [0, 15])
    with monkeypatch.context() as patch, pytest.raises(RetryLaterError):
        patch.setattr(lake.store, "append", fail)
        lake.send("a", [30, 45])
    assert lake.send("a", [10**10]).error
    lake.send("b", [37, 52])
    assert lake.times() == [0, 15, 37, 52]


@pytest.mark.parametrize("free_bytes", [0, 32 * KIB])
def test_a_full_disk_takes_no_claims_loses_nothing_and_recovers(disk_of_size, free_bytes):  # noqa: F811
    disk = disk_of_size(8 * MIB)
    claims, newcomers = Layout(disk / "data").ha_claims, [sent("b", [60], pod=str(n)) for n in range(200)]
    with closing(Lake(disk / "data")) as lake:
        lake.send("a", [0, 15])
        saved = claims.read_bytes()
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
        for series in (newcomers, [sent("b", [7, 22, 37, 52])]):
            with pytest.raises(RetryLaterError, match="No space left"):
                lake.submit(series).result()
        assert claims.read_bytes() == saved
        (disk / "filler").unlink()
        assert lake.submit(newcomers).result().stored == 200
        lake.send("b", [7, 22, 37, 52])
        lake.restart()
        lake.send("a", [45])
        assert lake.times() == [0, 15, 37, 52]


def test_a_deleted_sample_is_no_twin(lake):
    lake.send("a", range(0, 100, 15))
    lake.store.delete_series(selectors("m"), ORIGIN_MS + 20_000, ORIGIN_MS + 70_000)
    lake.store.clean_tombstones()
    lake.send("b", [15, 30, 45, 60, 75])
    assert lake.times() == list(range(0, 100, 15))


def test_many_series_and_both_replicas_are_told_of_a_limit(lake):
    for replica, time in [("a", 0), ("b", 7), ("a", 15), ("b", 22)]:
        outcome = lake.submit([sent(replica, [time], i=str(i)) for i in range(10_001)]).result()
        assert (outcome.stored, "refused 1:" in outcome.error) == (10_000 * (replica == "a"), True)


def test_live_samples_do_not_interleave_with_an_import(lake):
    lake.send("a", [-500])
    lake.send("", [0, 15, 30, 45], gaps_ms=(ORIGIN_MS, ORIGIN_MS + 30_000))
    lake.send("b", [16, 31, 46])
    assert lake.times() == [-500, 0, 15, 30, 46]
