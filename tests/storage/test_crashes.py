"""Stops every commit sequence at every step, as `kill -9` would and as a power cut would.

The power cut is simulated, by keeping only what was fsynced.
"""

import shutil
import sys

import pytest

from promlake.common import durable
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.maintenance.check import check
from tests.storage.disk_recorder import DiskRecorder, lay_out
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    listed,
    open_store,
    read,
    read_glob,
    selectors,
    series,
    write,
)
from tests.storage.stored_rollups import public_rollups, summary

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the recorder reads /proc")


def scrape(number, value=1.0, nodes=range(3), start_ms=MIDNIGHT_MS):
    return [(series(f"m{node % 2}", node=node), start_ms + number * 15_000, value + node) for node in nodes]


class Crashes:
    """Runs steps, and checks that from any point within them the store recovers the state before or after."""

    def __init__(self, tmp_path, monkeypatch):
        self.root, self._copy, self._monkeypatch = tmp_path / "data", tmp_path / "crashed", monkeypatch

    def throughout(self, store, step, *, exchange_is_atomic=True, settings=None, expired=()):
        """`expired` are samples that must be left in the rollups."""
        before, published_before = read(store), read_glob(self.root)
        images = {}

        def keep(image):
            # Until it is moved into place, what an unfinished file holds makes no difference.
            # Nothing lists the spares, so there it does not even matter that one exists.
            told_apart = (
                (path, None if path.suffix == ".tmp" else content)
                for path, content in image.items()
                if not path.match("spare/*.tmp")
            )
            images[frozenset(told_apart)] = image

        with DiskRecorder(self.root, self._monkeypatch, keep) as recorder:
            step()
            final = recorder.images()
        after, published_after = read(store), read_glob(self.root)
        assert len(images) > 1
        for image in [*images.values(), *final]:
            lay_out(image, self._copy)
            if exchange_is_atomic:
                published = read_glob(self._copy)
                assert by_hour(published).items() <= (
                    by_hour(published_before).items() | by_hour(published_after).items()
                )
                assert published_before.keys() & published_after.keys() <= published.keys()
            allowed = [after] if any(image is last for last in final) else [before, after]
            self._recover(allowed, settings or {}, keyed(expired))
            shutil.rmtree(self._copy)

    def _recover(self, allowed, settings, expired):
        with open_store(self._copy, **settings) as store:
            if settings:
                store.maintain()
            recovered = read(store)
            assert recovered in allowed
            # A sender's retry, with other values: no series may get a second id, and no value change.
            retry = [(labels, ts_ms, -1.0) for labels, ts_ms in recovered]
            assert not retry or not write(store, retry).refusals
            store.flush()
            assert read(store) == read_glob(self._copy) == recovered
            assert listed(store) == {labels for labels, _ in recovered | expired}
            assert public_rollups(self._copy) == summary(recovered | expired)
        report = check(self._copy)
        assert report.problems == report.quarantined == []
        assert not any((self._copy / "staging").iterdir())


def by_hour(samples):
    hours = {key[1] // HOUR_MS for key in samples}
    return {
        hour: frozenset(item for item in samples.items() if item[0][1] // HOUR_MS == hour) for hour in hours
    }


@pytest.fixture
def crashes(tmp_path, monkeypatch):
    return Crashes(tmp_path, monkeypatch)


def test_first_write(crashes):
    with open_store(crashes.root) as store:
        crashes.throughout(store, lambda: write(store, scrape(0)))
        assert read(store) == keyed(scrape(0))


def test_flush_of_known_and_new_series(crashes):
    with open_store(crashes.root) as store:
        write(store, scrape(0))
        store.flush_head()
        write(store, scrape(0, value=9) + scrape(240, nodes=range(5)))
        crashes.throughout(store, store.flush_head)


def test_merge_of_recent_files(crashes):
    with open_store(crashes.root) as store:
        for number in range(6):
            write(store, scrape(number) + scrape(0, value=number))
            store.flush_head()
        crashes.throughout(store, store.maintain)
        assert len(list(crashes.root.glob("recent/*/*"))) == 1


def test_merge_of_series_files(crashes):
    with open_store(crashes.root) as store:
        for node in range(6):
            write(store, scrape(0, nodes=[node]))
            store.flush()
        write(store, scrape(0, nodes=[6]))
        crashes.throughout(store, store.flush_head)
        assert len(list(crashes.root.glob("series/*/*"))) == 1


@pytest.mark.parametrize("exchange_is_atomic", [True, False])
def test_seal_and_reseal(crashes, monkeypatch, exchange_is_atomic):
    if not exchange_is_atomic:
        monkeypatch.setattr(durable, "exchange_atomically", lambda *folders: False)
    with open_store(crashes.root) as store:
        for samples in (scrape(1), scrape(0) + scrape(1, value=9)):
            write(store, samples)
            store.flush_head()
            crashes.throughout(store, store.flush, exchange_is_atomic=exchange_is_atomic)


def test_delete(crashes):
    with open_store(crashes.root) as store:
        write(store, scrape(0))
        store.flush()
        write(store, scrape(1))
        crashes.throughout(store, lambda: store.delete_series(selectors("m0"), MIN_TIME_MS, MAX_TIME_MS))
        crashes.throughout(store, store.clean_tombstones)
        assert {dict(labels)["__name__"] for labels, _ in read_glob(crashes.root)} == {"m1"}


def test_retention(crashes, clock):
    clock.set(MIDNIGHT_MS + DAY_MS + HOUR_MS + 60_000)
    with open_store(crashes.root) as store:
        write(store, scrape(0, start_ms=MIDNIGHT_MS - HOUR_MS) + scrape(0) + scrape(480, nodes=[0]))
        store.flush()
    with open_store(crashes.root, retention="1d") as store:
        crashes.throughout(store, store.maintain, settings={"retention": "1d"})
        assert read(store) == keyed(scrape(480, nodes=[0]))


def test_samples_expire_into_rollups_and_a_delete_reaches_those(crashes, clock):
    clock.set(MIDNIGHT_MS + 2 * DAY_MS)
    settings = {"retention": "1d", "rollup_retention": "10d"}
    with open_store(crashes.root) as store:
        write(store, scrape(1))
        store.flush()
    with open_store(crashes.root, **settings) as store:
        crashes.throughout(store, store.maintain, settings=settings, expired=scrape(1))
        assert not read(store)
        store.delete_series(selectors("m0"), MIN_TIME_MS, MAX_TIME_MS)
        crashes.throughout(store, store.clean_tombstones, settings=settings, expired=scrape(1, nodes=[1]))


def test_snapshot(crashes):
    with open_store(crashes.root) as store:
        write(store, scrape(0))
        store.flush()
        crashes.throughout(store, store.snapshot)


def test_late_rows_beside_the_main_files(crashes, monkeypatch):
    monkeypatch.setattr("promlake.storage.maintenance.compaction.MOST_ROWS_REWRITTEN_FOR_FEW", 0)
    with open_store(crashes.root) as store:
        for samples in (scrape(0, nodes=range(40)), scrape(1, nodes=[1])):
            write(store, samples)
            store.flush()
        write(store, scrape(2, nodes=[1]))
        store.flush_head()
        crashes.throughout(store, store.flush)
        assert len(list(crashes.root.glob("samples/*/*/late-*"))) == 1
