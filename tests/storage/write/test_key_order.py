import random

import numpy as np
import pytest

from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.storage.index.segment import Segment
from promlake.storage.wal.records import SeriesRecord
from promlake.storage.write.key_order import Marked, united_in_parts


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
def test_every_marked_key_comes_once_and_in_order(step):
    rng, sources, expected = random.Random(step), [], []
    for number, (metrics, share) in enumerate([("abc", 1), ("bcd", 0.5), ("a", 0.05), ("z", 0.9)]):
        labels = LabelRows.from_dicts({"__name__": rng.choice(metrics), "n": str(n)} for n in range(200))
        segment = Segment.build(
            [SeriesRecord(0, 4 * np.arange(200) + number, fingerprints_of(labels), labels)]
        )
        sources.append(Marked(segment, np.array([rng.random() < share for _ in range(200)])))
        expected += sources[-1].keys().listed
    parts = list(united_in_parts(sources, step))
    assert [key for part in parts for key in part.listed] == sorted(expected)
    assert max(map(len, parts)) <= 3 * step * len(sources)
