"""What `promlake info` says of metrics and of the days that fit."""

import random

import pytest

from promlake.common.units import HOUR_MS, now_ms
from promlake.storage.maintenance.info import describe
from tests.storage.helpers import open_store, series, write
from tests.support.forking import run_promlake

RNG = random.Random(0)
START_MS = (now_ms() // HOUR_MS - 3) * HOUR_MS
VALUES = {
    "noisy": lambda step: RNG.random(),
    "[red]percent": lambda step: RNG.randrange(100),
    "steady": lambda step: 1,
}


def stored(directory, metrics):
    with open_store(directory) as store:
        for metric in metrics:
            steps = [(series(metric, node=node), step) for node in range(20) for step in range(240)]
            write(store, [(labels, START_MS + 15_000 * step, VALUES[metric](step)) for labels, step in steps])
        store.flush()
    return describe(directory, with_metrics=True)


def test_metrics_that_share_a_row_group_get_about_the_bytes_that_they_take_alone(tmp_path):
    info = stored(tmp_path / "all", VALUES)
    assert [(each.metric, each.rows) for each in info.metrics] == [(metric, 4800) for metric in VALUES]
    (partition,) = info.days[0].partitions
    assert sum(each.size_bytes for each in info.metrics) == pytest.approx(partition.size_bytes, abs=3)
    for number, each in enumerate(info.metrics):
        (alone,) = stored(tmp_path / str(number), [each.metric]).metrics
        assert each.size_bytes == pytest.approx(alone.size_bytes, abs=0.06 * partition.size_bytes)
    assert info.daily_bytes == pytest.approx(24 * partition.size_bytes, rel=0.05)
    assert info.days_that_fit == pytest.approx(info.room_bytes / info.daily_bytes, rel=0.01)
    text = run_promlake("info", "--data-dir", tmp_path / "all", "--metrics", 2).stdout
    assert "[red]percent" in text and "steady" not in text and "so the disk can hold" in text
