import random

import pytest

from promlake.common.units import HOUR_MS, MAX_TIME_MS, now_ms
from promlake.storage.catalog.state import Clocks
from promlake.storage.head.changes import Changes
from tests.storage.helpers import open_store, read, series, write


def test_it_is_never_later_than_a_change_and_is_exact_for_recent_ones():
    chance, changes, noted = random.Random(1), Changes(), []
    for second in range(20_000):
        late_seconds = chance.randrange(300) if chance.random() < 0.001 else 0
        noted.append((second - late_seconds) * 1000 + chance.randrange(1000))
        changes.note(noted[-1])

    assert changes.earliest_ms_since(changes.count) == MAX_TIME_MS
    earliest_ms = MAX_TIME_MS
    for count in reversed(range(len(noted))):
        earliest_ms = min(earliest_ms, noted[count])
        assert changes.earliest_ms_since(count) <= earliest_ms
    # What it remembers is bounded.
    assert len(set(map(changes.earliest_ms_since, range(len(noted))))) < 4096

    count = changes.count
    for time_ms in (30_000_500, 29_000_700, 31_000_000):
        changes.note(time_ms)
    assert changes.earliest_ms_since(count) == 29_000_000
    assert changes.earliest_ms_since(count + 2) == 31_000_000


@pytest.mark.parametrize(
    "settings",
    [{"retention": "4h"}, {"retention": "0", "retention_overrides": [{"selector": "up", "retention": "4h"}]}],
)
def test_expiry_is_a_change_and_housekeeping_is_not(tmp_path, monkeypatch, settings):
    written_ms = now_ms() - 3 * HOUR_MS
    with open_store(tmp_path, **settings) as store:
        write(store, [(series("up"), written_ms + hours * HOUR_MS, 1.0) for hours in (0, 3)])
        with store.reader() as reader:
            changes, count = reader.changes, reader.change_count
        store.flush()
        store.maintain()
        assert changes.earliest_ms_since(count) == MAX_TIME_MS

        monkeypatch.setattr(Clocks, "retention_now_ms", lambda _: written_ms + 6 * HOUR_MS)
        store.maintain()
        assert len(read(store)) == 1
        assert changes.earliest_ms_since(count) <= written_ms
