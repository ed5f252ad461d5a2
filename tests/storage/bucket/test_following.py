"""Which of an HA pair's samples a query sees."""

import random

import numpy as np
import pytest

from promlake.common.arrays import offsets_of
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.rows import Assembled
from promlake.storage.bucket.query_node.following import filling_gaps
from tests.support.ha_cases import CASES


def rows_of(series):
    ts_ms = np.array([time for times in series for time in times], np.int64)
    return Assembled(offsets_of(np.array([len(times) for times in series])), ts_ms, ts_ms * 2, None)


def filled(first, second):
    rows = filling_gaps(rows_of(first), rows_of(second))
    assert (rows.cells == rows.ts_ms * 2).all()
    return [times.tolist() for times in np.split(rows.ts_ms, rows.offsets[1:-1])]


@pytest.mark.parametrize(("followed", "other", "kept"), CASES.values(), ids=CASES)
def test_the_cases_of_the_ha_rule(followed, other, kept):
    followed_ms, other_ms, kept_ms = ([time * 1000 for time in times] for times in (followed, other, kept))
    assert filled([followed_ms], [other_ms]) == [kept_ms]


def test_at_any_offset_the_second_only_fills_gaps():
    for offset in range(15):
        second = list(range(offset, 300, 15))
        assert filled([range(0, 300, 15)], [second]) == [[]]
        [kept] = filled([[*range(0, 100, 15), *range(210, 300, 15)]], [second])
        assert kept == [time for time in second if 105 <= time <= 195] != []


def test_it_agrees_with_the_rule_spelled_out():
    rng = random.Random(1)
    for _ in range(300):
        first, second = (
            [sorted(rng.sample(range(0, 2_000_000, 20_000), rng.randrange(8))) for _ in range(4)]
            for _ in range(2)
        )

        def is_kept(time, followed, own):
            spacing = min([LONGEST_SPACING_MS, *(abs(time - other) for other in own if other != time)])
            return all(abs(time - other) >= spacing for other in followed)

        expected = [
            [t for t in own if is_kept(t, followed, own)] for followed, own in zip(first, second, strict=True)
        ]
        assert filled(first, second) == expected
