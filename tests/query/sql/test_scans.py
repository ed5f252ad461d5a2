"""Filters, steps, rollups and shortcuts, against DuckDB alone on a copy of the rows."""

import itertools
import math
import random
from functools import partial

import duckdb
import pyarrow as pa
import pytest

from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS, now_ms
from promlake.model.matchers import Matcher, MatchOp
from promlake.model.rollups import FLOAT_COLUMNS, INTEGER_COLUMNS
from promlake.query import connect
from promlake.query.meter import Meter
from promlake.query.sql.connection import OneStatement, add_model
from promlake.query.sql.database import open_database
from promlake.query.sql.relations import Scans
from promlake.query.sql.running import start_select
from promlake.query.sql.shortcuts import with_shortcuts
from promlake.query.sql.source import stored_scan
from promlake.query.sql.source.reader_source import ReaderSource
from promlake.storage.directory_reader import read_directory
from promlake.storage.read import selection
from promlake.storage.read.restricted_reader import RestrictedReader
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import STALE, batch_of, series

# 2024-03-10 00:00 UTC.
MIDNIGHT = 19792 * DAY_MS
MANY_LABELS = {f"l{number:02d}": str(number) for number in range(40)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Counters with resets, gaps and stale markers: sealed, late, recent and in the log."""
    directory, generator = tmp_path_factory.mktemp("scans"), random.Random(4)
    points = [(series("wide", **MANY_LABELS), MIDNIGHT, 1.0)]
    for metric in ("a_total", "a.total", "b_total"):
        for labels in ({}, {"k": "x"}, {"k": "y|z", "K": "upper"}, {"k": "nan"}):
            value = 0.0
            for minute in range(-150, 150, 5):
                value = generator.randrange(9) + value * (generator.random() > 0.1)
                if generator.random() > 0.1:
                    odd = math.nan if labels.get("k") == "nan" and minute == 20 else value
                    ts_ms = MIDNIGHT + minute * MINUTE_MS + generator.choice([0, 1])
                    points.append(
                        (series(metric, **labels), ts_ms, STALE if generator.random() < 0.05 else odd)
                    )
    generator.shuffle(points)
    late, sealed, recent, logged = points[:20], *([], [], [])
    for point in points[20:]:
        (sealed if point[1] < MIDNIGHT + HOUR_MS else generator.choice([recent, logged])).append(point)
    with Store(directory / "open", StoreSettings(retention="0"), background=False) as store:
        for some, then in [(sealed, store.flush), (recent + late[:10], store.flush_head)]:
            store.append([batch_of(some)])
            then()
        store.append([batch_of(logged + late[10:])])
        yield directory / "open"


@pytest.fixture(scope="module")
def db(directory):
    with pytest.MonkeyPatch.context() as patch, connect(directory) as connection:
        patch.setattr(stored_scan, "_MOST_ROWS", 100)
        patch.setattr(stored_scan, "_MOST_SELECTED_SERIES", 9)
        connection.execute("""
            CREATE TABLE copied AS FROM samples;
            CREATE TABLE steps AS SELECT *,
                CASE WHEN isnan(lag(value) OVER earlier) THEN 'nan' WHEN value < lag(value) OVER earlier
                    THEN value ELSE value - lag(value) OVER earlier END AS increase,
                (epoch_ms(ts) - epoch_ms(lag(ts) OVER earlier)) / 1000 AS seconds
            FROM copied WINDOW earlier AS (PARTITION BY metric, labels ORDER BY ts)""")
        yield connection


def texts(rows):
    return sorted(map(str, rows.to_pylist()))


def plain(db, query):
    return db.sql(query).to_arrow_table()


def as_the_server(db, query):
    return start_select(lambda: db, query, None, 10**6, 10**9).first


FILTERS = [
    "metric = 'a_total'",
    "metric IN ('a.total', 'b_total')",
    "metric = 'a.total' OR metric = 'wide'",
    "metric != 'a_total' AND metric != ''",
    "metric LIKE 'a_t%'",
    "metric LIKE 'a.%' OR value = 3",
    "labels['k'] = 'y|z'",
    "labels['k'] = '' OR labels['K'] = 'upper'",
    "labels['k'] != 'x'",
    "labels['k'] IN ('x', '')",
    "labels['k'] IS NULL",
    "labels['K'] IS NOT NULL",
    "labels['__name__'] IS NULL",
    "date = '2024-03-10'",
    "date < '2024-03-10' AND hour > 21",
    "date < 'infinity' AND date != '2024-03-09'",
    "hour != 0",
    "ts = '2024-03-10' OR ts > '2024-03-10 02:00'",
    "ts > '2024-03-09 23:30' AND ts <= '2024-03-10 00:30'",
    "ts >= '2024-03-09 23:30:00.0005' AND ts < '2024-03-10 00:30:00.0005'",
    "ts < 'infinity' AND ts != '2024-03-10'",
    "value > 20",
]


@pytest.mark.parametrize("where", FILTERS)
def test_a_filter_changes_only_which_rows_are_given(db, where):
    def check(columns, source, copy):
        query = f"SELECT metric, labels['k'], epoch_ms(ts), {columns} FROM {{}} WHERE {where}"
        assert texts(as_the_server(db, query.format(source))) == texts(plain(db, query.format(copy)))

    assert plain(db, f"FROM copied WHERE {where}")
    check("value, date, hour, series_id", "samples", "copied")
    steps = "(FROM steps WHERE metric = 'a_total' AND seconds > 0)"
    check("increase, seconds", "counter_steps('a_total')", steps)
    if "value" not in where:
        db.execute("CREATE TABLE IF NOT EXISTS copied_rollups AS FROM rollups")
        check("count, sum", "rollups", "copied_rollups")
        check("increase, seconds", "rollups", "copied_rollups")


@pytest.mark.parametrize("between", ["'2024-03-09', now()", "'2024-03-09 22:20', '2024-03-10 00:40'"])
def test_rollups_sum_up_the_samples_and_their_steps(db, between):
    number = partial("nullif({}, 'nan')".format)
    rolled_up = f"""SELECT k_2 AS k, date, hour,
        sum(count)::BIGINT AS count, sum(zero_count)::BIGINT AS zeros,
        sum(sum) AS sum, min({number("min")}) AS least, arg_max(last_value, ts) AS last,
        sum(increase) AS increase, round(sum(seconds), 3) AS seconds
        FROM metric_rollups('a_total', {between}) GROUP BY ALL"""
    from_samples = f"""SELECT s.labels['k'] AS k, date, hour,
        count(*) AS count, count_if(value = 0)::BIGINT AS zeros,
        sum(value) AS sum, min({number("value")}) AS least, arg_max(value, ts) AS last,
        coalesce(sum(increase), 0) AS increase, coalesce(round(sum(seconds), 3), 0) AS seconds
        FROM samples_between({between}) s LEFT JOIN counter_steps('a_total', {between})
            USING (date, hour, metric, series_id, ts, value)
        WHERE metric = 'a_total' GROUP BY ALL"""
    assert texts(plain(db, rolled_up)) == texts(plain(db, from_samples)) != []
    assert {*INTEGER_COLUMNS, *FLOAT_COLUMNS} < set(db.sql("FROM rollups").columns)


@pytest.mark.parametrize(
    ("query", "is_rewritten"),
    [
        ("SELECT upper(s.labels['k']), s.labels['K'], count(*) FROM samples s GROUP BY 1, 2", True),
        ("FROM (SELECT labels['k'], max(ts) FROM samples_between('2024-03-10', now()) GROUP BY ALL)", True),
        ("SELECT metric, labels['k'], increase(value, ts), rate(value, ts, s)"
         " FROM samples s GROUP BY metric, labels", True),
        ("SELECT k_2, bucket(ts, '1h'), increase(value, ts)"
         " FROM metric_table('b_total') WHERE k_2 = 'x' GROUP BY ALL", True),
        ("SELECT k_2, rate(value, ts) FROM metric_table('b_total') WHERE value % 2 = 0 GROUP BY ALL", True),
        ("SELECT k_2, increase(value, ts) FROM metric_table('b_total') WHERE hour != 0 GROUP BY ALL", True),
        ("SELECT k_2, increase(value * 2, ts) FROM metric_table('b_total') GROUP BY ALL", False),
        ("SELECT metric, date, hour, count(*), count(value), sum(value), round(avg(value), 6)"
         " FROM samples WHERE hour != 1 GROUP BY ALL HAVING count(*) > 1 ORDER BY ALL", True),
        ("SELECT k_2 AS sum, count(*) AS count FROM metric_table('a_total', '2024-03-09 22:20', now())"
         " GROUP BY sum HAVING count > 1", True),
        ("SELECT count(*), sum(value), avg(value) FROM samples WHERE metric = 'none'", True),
        ("SELECT count(*), sum(hour) FROM samples", False),
        ("SELECT count(*), max(value) FROM samples", False),
        ("SELECT count(*) FROM samples WHERE ts > '2024-03-10 00:10'", False),
        ("SELECT count(DISTINCT value) FROM samples", False),
        ("SELECT count(*) OVER () FROM samples", False),
        ("SELECT *, labels['k'] FROM series", False),
        ("SELECT s::VARCHAR, labels['k'] FROM series s", False),
        ("SELECT list_transform([MAP {'k': 1}], lambda labels: labels['k']) FROM series", False),
        ("WITH samples AS (SELECT MAP {'k': 'own'} AS labels) SELECT labels['k'] FROM samples", False),
    ],
    ids=lambda value: str(value)[:50],
)  # fmt: skip
def test_shortcuts_keep_the_result_and_its_names(db, query, is_rewritten):
    assert (with_shortcuts(db, query) is not None) == is_rewritten
    assert texts(as_the_server(db, query)) == texts(plain(db, query)) != []


def test_increase_needs_no_sorting_and_still_refuses_a_mixture(db):
    query = "SELECT increase(value, ts) FROM samples WHERE metric = 'a_total' AND labels['k'] = 'x'"
    rewritten = with_shortcuts(db, query)
    assert "list(" not in db.execute(f"EXPLAIN {rewritten}").fetchall()[0][1]
    assert plain(db, rewritten) == plain(db, query)
    with pytest.raises(duckdb.Error, match="one series in each group"):
        as_the_server(db, "SELECT increase(value, ts) FROM metric_table('a_total')")


def test_a_join_holds_the_small_side_in_memory(db):
    query = "EXPLAIN (FORMAT json) FROM range(9999) JOIN samples ON series_id = range"
    plan = db.execute(query).fetchall()[0][1]
    assert plan.index("ARROW_SCAN") < plan.index("RANGE")  # The second child is the one that is held.


def test_any_number_of_labels_become_columns(db):
    for source in ("metric_table('wide')", "promql('wide', '2024-03-10', '2024-03-10', 60)"):
        assert plain(db, f"SELECT COLUMNS('^l\\d') FROM {source}").to_pylist() == [MANY_LABELS]


def test_promql_joins_a_users_own_table(db):
    teams = pa.table({"k_2": ["x"], "team": ["vision"]})  # noqa: F841
    query = """SELECT team, epoch_ms(ts), value FROM promql(?, '2024-03-10', '2024-03-10 01:00', {})
        JOIN teams USING (k_2) ORDER BY ts"""
    counts = [
        db.execute(
            "SELECT 'vision', ?, count(*) FROM copied WHERE metric = 'a_total' AND labels['k'] = 'x'"
            " AND epoch_ms(ts) BETWEEN ? AND ?",
            [at_ms, at_ms - HOUR_MS + 1, at_ms],
        ).fetchone()
        for at_ms in (MIDNIGHT, MIDNIGHT + HOUR_MS)
    ]
    for step in ("'1h'", "3600", "INTERVAL 1 HOUR", "'30m30m'"):
        assert db.execute(query.format(step), ["count_over_time(a_total[1h])"]).fetchall() == counts
    for step, text, message in [
        ("0", "1", "step of at least"),
        ("'x'", "1", "a duration"),
        ("1", "sum(", "parse"),
    ]:
        with pytest.raises(duckdb.Error, match=message):
            db.execute(query.format(step), [text])


def test_a_statement_reaches_only_what_its_reader_selects(directory):
    reader = RestrictedReader(read_directory(directory), [(Matcher("k", MatchOp.EQUAL, "x"),)])
    with open_database() as db:
        add_model(db, OneStatement(Scans(ReaderSource(reader, Meter(), None).ask)))
        for view in ("samples", "series", "rollups", "counter_steps('a_total')"):
            assert db.execute(f"SELECT DISTINCT labels FROM {view}").fetchall() == [({"k": "x"},)]
        assert db.sql("FROM metric_table('a_total')").columns[:2] == ["k", "ts"]
        with pytest.raises(duckdb.Error, match=r"no metric 'wide' in that range\. The view"):
            db.execute("FROM metric_table('wide')")


def test_stored_rollups_are_used_only_while_they_are_right_and_outlive_their_samples(tmp_path, monkeypatch):
    def totals(start_ms=0):
        between = f"make_timestamptz({start_ms * 1000}), now()"
        with connect(tmp_path) as db:
            rolled_up = as_the_server(
                db, f"SELECT sum(count)::BIGINT, sum(sum) FROM rollups_between({between})"
            )
            samples = f"SELECT count(*), sum(value) FROM samples_between({between})"
            assert as_the_server(db, samples) == plain(db, samples)
            return [tuple(table.to_pylist()[0].values()) for table in (rolled_up, plain(db, samples))]

    summarised, summarise = [], selection.summarise
    monkeypatch.setattr(selection, "summarise", lambda *given: summarised.append(1) or summarise(*given))
    first_ms = (now_ms() // DAY_MS - 5) * DAY_MS
    points = [(series("m", k=k), first_ms + minute * MINUTE_MS, 1.0) for k in "ab" for minute in range(120)]
    with Store(tmp_path, StoreSettings(retention="0"), background=False) as store:
        store.append([batch_of(points)])
        store.flush()
        store.maintain()
        assert totals() == [(240, 240)] * 2 and not summarised
        store.append([batch_of([(series("m", k="a"), first_ms + 1, 5.0)])])
        assert totals() == [(241, 245)] * 2
        store.delete_series([[Matcher("k", MatchOp.EQUAL, "b")]], first_ms + HOUR_MS, first_ms + DAY_MS)
        assert totals() == [(181, 185)] * 2
        store.clean_tombstones()
        store.flush()
        store.maintain()
    with Store(tmp_path, StoreSettings(retention="1d", rollup_retention="30d"), background=False) as store:
        store.append([batch_of([(series("m", k="a"), now_ms() - 1000, 2.0)])])
        store.flush()
        store.maintain()
        with connect(tmp_path) as db:
            for rest, expected in [
                ("sum(count)::BIGINT, sum(sum) FROM rollups", (182, 187)),
                ("count(*), sum(value) FROM samples", (1, 2)),
                ("count(*), sum(value) FROM samples JOIN series USING (date, series_id)", (1, 2)),
                ("count(*), sum(value) FROM samples WHERE date IN (SELECT date FROM series)", (1, 2)),
                ("count(*), sum(value) FROM samples_between(now() - INTERVAL 2 DAYS, now())", (1, 2)),
            ]:
                for run in (plain, as_the_server):
                    assert tuple(run(db, f"SELECT {rest}").to_pylist()[0].values()) == expected
            for source, run in itertools.product(
                [
                    "samples_between(now() - INTERVAL 9 DAYS, now())",
                    "metric_table('m', now() - INTERVAL 9 DAYS, now())",
                    "counter_steps('m', now() - INTERVAL 9 DAYS, now())",
                    "samples WHERE ts > now() - INTERVAL 9 DAYS",
                ],
                (plain, as_the_server),
            ):
                with pytest.raises((duckdb.Error, OSError), match="Use rollups or metric_rollups"):
                    run(db, f"SELECT count(*) FROM {source}")
        with pytest.raises((duckdb.Error, OSError), match="on whole hours"):
            totals(first_ms + MINUTE_MS)
