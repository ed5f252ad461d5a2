"""Which row groups hold which keys."""

import random

import numpy as np
import pyarrow as pa
import pytest

from promlake.model.keys import Keys
from promlake.model.labels import LabelColumn
from promlake.storage.parquet.parts import Footer


@pytest.mark.parametrize("seed", range(40))
def test_each_group_gets_the_keys_within_its_range(seed):
    rng = random.Random(seed)
    stored = sorted({(rng.choice("bcd"), rng.randrange(3000)) for _ in range(2 * rng.randrange(1, 30))})
    firsts, lasts = stored[:-1:2], stored[1::2]
    metrics = rng.sample("abcde", rng.choice([1, 1, 3]))
    wanted = sorted({(rng.choice(metrics), rng.randrange(3000)) for _ in range(rng.choice([3, 2000]))})
    names, ids = zip(*wanted, strict=True)
    keys = Keys(LabelColumn.from_strings(pa.array(names)), np.array(ids))
    inside = (
        [at for at, key in enumerate(wanted) if first <= key <= last]
        for first, last in zip(firsts, lasts, strict=True)
    )
    expected = [(group, places[0], places[-1] + 1) for group, places in enumerate(inside) if places]
    assert Footer(None, firsts, lasts, [], [], 0, 0).groups_holding(keys) == expected
