"""Random statements give one answer with the shortcuts, without them, and in stock DuckDB on the files."""

import math
import random

import duckdb
import pytest

from promlake.common.units import DAY_MS, MINUTE_MS
from promlake.query import connect
from promlake.query.sql.running import start_select
from promlake.query.sql.shortcuts import with_shortcuts
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import STALE, batch_of, series

# 2024-03-10 00:00 UTC.
MIDNIGHT = 19792 * DAY_MS
STATEMENTS = 40
ODD_VALUES = {"nan": [math.nan], "infinite": [math.inf, -math.inf], "stale": [STALE], "x": [], "": []}

# Each with the same rows for stock DuckDB.
SOURCES = [
    ("samples", "true"),
    ("samples_between('2024-03-09 22:20Z', '2024-03-10 01:00Z')",
     "ts >= '2024-03-09 22:20Z' AND ts < '2024-03-10 01:00Z'"),
    ("samples_between('2024-03-10 04:30+05:30', now())", "ts >= '2024-03-09 23:00Z'"),
]  # fmt: skip
KEYS = ["metric", "labels['k']", "upper(s.labels['k'])", "date", "hour", "hour // 2", "series_id"]
FINE_KEYS = ["ts::DATE", "date_trunc('hour', ts)::VARCHAR", "ts.strftime('%M')", "s.value.round()", "labels"]
TOTALS = ["count(*)", "count(value)", "sum(value)", "avg(s.value)", "sum(value) / count(*)"]
OTHER_AGGREGATES = [
    "count(DISTINCT value)",
    "sum(DISTINCT value)",
    "count(*) FILTER (hour = 0)",
    "sum(value) FILTER (value > 9)",
    "sum(hour)",
    "count(labels['k'])",
    "max(value)",
    "sum(count(*)) OVER ()",
    "(SELECT count(*) FROM samples WHERE hour = 23)",
]
FILTERS = [
    "metric = 'a'",
    "metric LIKE 'b%'",
    "labels['k'] IN ('x', 'stale') OR labels['k'] IS NULL",
    "labels['k'] != 'nan'",
    "date = '2024-03-10' AND hour != 1",
    "ts > '2024-03-09 23:20Z'",
    "ts.strftime('%M') < '30'",
    "value > 9",
    "series_id IN (SELECT series_id FROM samples WHERE value = 7)",
]
GROUPINGS = ["{}", "{}", "ROLLUP ({})", "CUBE ({})"]
ENDINGS = ["", "", "HAVING count(*) > 9", "HAVING avg(value) > 9 ORDER BY count(*)"]
FRAMES = [
    "{}",
    "{}",
    "WITH once AS ({}) FROM once UNION ALL FROM once",
    "FROM ({0}) a JOIN ({0}) b ON a.key = b.key",
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """With stored rollups. Samples fall on the hours too."""
    directory, generator, points = tmp_path_factory.mktemp("shortcuts"), random.Random(7), []
    for metric in "ab":
        for k, odd in ODD_VALUES.items():
            labels, value = series(metric, **({"k": k} if k else {})), 0.0
            for minute in range(-150, 150, 10):
                value = generator.randrange(9) + value * (generator.random() > 0.2)
                stored = generator.choice(odd) if odd and generator.random() < 0.15 else value
                points.append((labels, MIDNIGHT + minute * MINUTE_MS, stored))
    glitch = [5, 2.0**63, 6, 500, 3, 4]
    points += [(series("glitch"), MIDNIGHT + i * 20 * MINUTE_MS, value) for i, value in enumerate(glitch)]
    with Store(directory, StoreSettings(retention="0"), background=False) as store:
        store.append([batch_of(points)])
        store.flush()
        store.maintain()
    assert any((directory / "rollups").rglob("*.parquet"))
    return directory


@pytest.fixture(scope="module")
def db(directory):
    with connect(directory) as connection:
        yield connection


@pytest.fixture(scope="module")
def stock(directory):
    with duckdb.connect() as connection:
        connection.execute(f"""CREATE TABLE samples AS
            SELECT metric, labels, ts, value, date, hour::INTEGER AS hour, series_id
            FROM '{directory}/samples/*/*/*.parquet'
                JOIN '{directory}/series/*/*.parquet' USING (date, metric, series_id)
            WHERE value IS NOT NULL""")
        yield connection


def answer(db, query, may_rewrite=False):
    table = start_select(lambda: db, query, None, 10**6, 10**9, may_rewrite).first
    columns = (
        [f"{cell:.10g}" if isinstance(cell, float) else str(cell) for cell in column.to_pylist()]
        for column in table.columns
    )
    return table.schema.names, table.schema.types, sorted(zip(*columns, strict=True))


def random_totals(generator):
    def some(usual, unusual):
        return generator.sample(usual, 2) + generator.sample(unusual, generator.random() < 0.25)

    keys, where = some(KEYS, FINE_KEYS), generator.sample(FILTERS, generator.randrange(3))
    select = (
        f"SELECT {keys[0]} AS key, {', '.join(keys[1:] + some(TOTALS, OTHER_AGGREGATES))} FROM SOURCE s"
        f" WHERE ({') AND ('.join(where or ['true'])})"
        f" GROUP BY {generator.choice(GROUPINGS).format(', '.join(keys))} {generator.choice(ENDINGS)}"
    )
    return generator.choice(FRAMES).format(select)


def test_totals(db, stock):
    generator, from_rollups = random.Random(1), 0
    for _ in range(STATEMENTS):
        zone = generator.choice(["UTC", "Asia/Kolkata"])
        for connection in (db, stock):
            connection.execute(f"SET TimeZone = '{zone}'")
        template, (source, rows) = random_totals(generator), generator.choice(SOURCES)
        query = template.replace("SOURCE", source)
        expected = answer(stock, template.replace("SOURCE", f"(FROM samples WHERE {rows})"))
        assert answer(db, query, may_rewrite=True) == answer(db, query) == expected, query
        from_rollups += "promlake_sum" in (with_shortcuts(db, query) or "")
    assert from_rollups > STATEMENTS / 5


def test_increases(db):
    generator = random.Random(2)
    for _ in range(STATEMENTS // 4):
        keys = ", ".join(["metric, labels['k']", generator.choice(["date", "hour", "labels", "value > 9"])])
        query = (
            f"SELECT {keys}, increase(value, ts), rate(value, ts) FROM {generator.choice(SOURCES)[0]}"
            f" WHERE ({generator.choice(FILTERS)}) GROUP BY ALL"
        )
        assert answer(db, query, may_rewrite=True) == answer(db, query), query


@pytest.mark.parametrize(
    "query",
    [
        "SELECT ts.strftime('%M'), count(*) FROM samples GROUP BY ALL",
        "SELECT count(*) FROM samples s WHERE s.ts.strftime('%M') = '10'",
        "SELECT value.round(), count(*) FROM samples GROUP BY ALL",
        "SELECT s.to_json(), labels['k'] FROM series s",
        "SELECT 1 + (SELECT count(*) FROM samples), (SELECT max(labels['k']) FROM series)",
        "SELECT date, hour, increase(value, ts) FROM metric_table('glitch') GROUP BY ALL",
    ],
)
def test_rare_forms(db, query):
    assert answer(db, query, may_rewrite=True) == answer(db, query)


def test_a_null_metric_is_not_all_metrics(db):
    with pytest.raises(duckdb.Error, match="must be a metric's name"):
        answer(db, "SELECT labels['k'] FROM counter_steps(NULL)", may_rewrite=True)
