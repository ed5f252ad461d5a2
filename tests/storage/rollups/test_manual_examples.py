"""The examples of docs/rollups.md, as they are printed."""

import datetime
import re

import duckdb

from promlake.common.units import MINUTE_MS
from promlake.model.rollups import ROLLUP_SCHEMA
from tests.storage.helpers import MIDNIGHT_MS, STALE, open_store, series, write
from tests.support.requirements import CHECKOUT

PAGE = (CHECKOUT / "docs" / "rollups.md").read_text()
BEFORE, AFTER = datetime.date(2026, 3, 1), datetime.date(2026, 3, 2)


def example(language):
    return re.search(rf"## Reading them.*?```{language}\n(.*?)```", PAGE, re.S)[1]


def test_stock_duckdb_and_polars_give_the_samples_means(tmp_path, monkeypatch):
    teams = ({"namespace": "a", "gpu": 0}, {"namespace": "a", "gpu": 1}, {"gpu": 2})
    samples = [
        (series(metric, **labels), MIDNIGHT_MS + minute * MINUTE_MS, value)
        for metric in ("DCGM_FI_DEV_GPU_UTIL", "other")
        for labels in teams
        for minute, value in ((-1, 4.0), (0, 1.0 + labels["gpu"]), (1, STALE), (2, 6.0), (70, 9.0))
    ]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
    expected = {(BEFORE, "a", 4.0), (BEFORE, None, 4.0), (AFTER, "a", 5.5), (AFTER, None, 6.0)}
    monkeypatch.chdir(tmp_path)
    assert set(duckdb.connect().sql(example("sql")).fetchall()) == expected
    exec(example("python"), names := {})
    assert set(names["means"].rows()) == expected


def test_every_column_is_described():
    assert [name for name in ROLLUP_SCHEMA.names if f"`{name}`" not in PAGE] == []
