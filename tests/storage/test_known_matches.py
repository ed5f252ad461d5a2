import random

from promlake.common.units import HOUR_MS
from promlake.storage.index.segment import Segment
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, selectors, series, write

PATTERN = 'up{node=~"1.*"}'


def test_a_repeated_selector_follows_new_series_late_samples_and_deletes(tmp_path):
    chance, samples = random.Random(3), []
    with open_store(tmp_path) as store:
        for turn in range(60):
            # Series come and go, in no order, in the hours around midnight.
            at_ms = MIDNIGHT_MS + chance.randrange(-2, 2) * HOUR_MS + turn
            samples += [(series("up", node=chance.randrange(25)), at_ms, 1.0) for _ in range(3)]
            assert not write(store, samples[-3:]).refusals
            if turn % 9 == 4:
                store.flush_head()
            elif turn % 20 == 19:
                gone = chance.randrange(10, 20)
                store.delete_series(selectors(f'up{{node="{gone}"}}'), 0, 2 * MIDNIGHT_MS)
                store.flush()
                samples = [each for each in samples if each[0] != series("up", node=gone)]
            for first, end in [(-2, 2), (0, 1), (0, 1), (1, 2), (-1, 0)]:
                span_ms = MIDNIGHT_MS + first * HOUR_MS, MIDNIGHT_MS + end * HOUR_MS - 1
                expected = keyed(
                    (labels, ts_ms, value)
                    for labels, ts_ms, value in samples
                    if dict(labels)["node"].startswith("1") and span_ms[0] <= ts_ms <= span_ms[1]
                )
                assert read(store, PATTERN, *span_ms) == expected


def test_it_is_matched_once_in_each_segment(tmp_path, monkeypatch):
    matched, match = [], Segment.match
    monkeypatch.setattr(Segment, "match", lambda *given: matched.append(given[0]) or match(*given))
    with open_store(tmp_path) as store:
        for count, node in enumerate(("10", "11"), 1):
            write(store, [(series("up", node=node), MIDNIGHT_MS, 1.0)])
            for _ in range(3):
                assert len(read(store, PATTERN, MIDNIGHT_MS, MIDNIGHT_MS)) == count
        assert len(matched) == len(set(matched)) == 2
