"""The HA rule, through a receiver over a real store. Times are in seconds."""

import itertools
import random

import numpy as np
import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.rows import Assembled
from promlake.model.tables import STALE_BITS, Table
from promlake.storage.bucket.query_node.following import filling_gaps
from tests.storage.helpers import MIDNIGHT_MS, open_store, read, selectors
from tests.support.remote_write import CONTENT_TYPES, STALE, Histogram, body

ORIGIN_MS = MIDNIGHT_MS - 100_000

# The followed replica's times, the other's, and those of the other's that are kept.
CASES = {
    "both are up": (range(0, 100, 15), range(7, 100, 15), []),
    "at the same times": (range(0, 100, 15), range(0, 100, 15), []),
    "slow scrapes": (range(0, 600, 120), range(60, 600, 120), []),
    "only the other reaches the target": ([], range(7, 50, 15), [7, 22, 37]),
    "the followed one stops": (range(0, 31, 15), range(7, 90, 15), [52, 67, 82]),
    "the followed one starts late": (range(60, 100, 15), range(7, 100, 15), [7, 22, 37]),
    "it has an outage": ([0, 15, 30, 105, 120], range(7, 125, 15), [52, 67, 82]),
    "it misses one scrape": ([0, 15, 45, 60], range(0, 61, 15), [30]),
    "the outage comes first": ([0, 90, 105], range(7, 110, 15), [22, 37, 52, 67]),
}


class MergedStore:
    def __init__(self, directory):
        self._directory = directory
        self.open()

    def open(self):
        self.store = open_store(self._directory, max_active_series_per_metric=10_000)
        self.receiver = Receiver(self.store, IngestSettings(ha_replica_label="replica"))

    def close(self):
        self.receiver.close()
        self.store.close()

    def submit(self, series, **options):
        return self.receiver.submit(body(series), CONTENT_TYPES[1], "snappy", **options)

    def send(self, replica, times, value=1.0, **options):
        return self.submit([sent(replica, times, value)], **options).result()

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
    lake = MergedStore(tmp_path)
    yield lake
    lake.close()


@pytest.mark.parametrize(("followed", "other", "kept"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("way", ["at once", "one by one", "after a restart", "imported"])
def test_the_other_replica_fills_the_gaps(lake, way, followed, other, kept):
    lake.send("a", followed)
    if way == "after a restart":
        lake.store.flush_head()
        lake.close()
        lake.open()
    if way == "imported":
        assert lake.send("b", other, gaps_ms=(MIN_TIME_MS, MAX_TIME_MS)).stored == len(kept)
    else:
        for times in [[time] for time in other] if way == "one by one" else [other]:
            assert lake.send("b", times).written[Table.SAMPLES] == len(times)
    assert lake.times() == sorted([*followed, *kept])


@pytest.mark.parametrize(("followed", "other", "kept"), CASES.values(), ids=CASES)
def test_readers_of_a_pair_of_writers_keep_the_same(followed, other, kept):
    def rows(times):
        ts_ms = np.array(times, np.int64) * 1000
        return Assembled(np.array([0, len(ts_ms)]), ts_ms, ts_ms, None)

    assert (filling_gaps(rows(followed), rows(other)).ts_ms // 1000).tolist() == kept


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


@pytest.mark.parametrize("seed", range(8))
def test_with_lag_outages_and_restarts_each_sample_or_its_twin_is_kept(lake, seed):
    chance, arrivals = random.Random(seed), []
    for replica in "ab":
        phase, lag, down = chance.uniform(0, 15), chance.choice([0, 3, 100]), chance.randrange(3, 40)
        for scrape in range(60):
            if not down <= scrape < down + 8 and (scrape < 3 or chance.random() < 0.95):
                time = round(phase + 15 * scrape + chance.uniform(0, 0.05), 3)
                arrivals.append((time + lag + chance.uniform(0, 5), replica, time))
    for number, (_, replica, time) in enumerate(sorted(arrivals)):
        waiting = lake.submit([sent(replica, [time])])
        if number == 70:
            lake.close()
            lake.open()
    waiting.result()
    kept = lake.times()
    assert min(later - earlier for earlier, later in itertools.pairwise(kept)) >= 9.9
    assert max(min(abs(time - one) for one in kept) for _, _, time in arrivals) < 15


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
