"""The views and macros, through `connect`, on what a real server stored."""

import math
import os
import random
import shutil
import struct
import subprocess
import sys
import threading
from datetime import UTC, date, datetime
from pathlib import Path

import duckdb
import pytest

from promlake.common.errors import DataDirectoryError
from promlake.common.units import DAY_MS, HOUR_MS, format_time
from promlake.query import connect
from promlake.query.flat_labels import column_names
from promlake.storage.parquet.parts import RowGroup
from tests.support.remote_write import STALE, Exemplar, Histogram, Metadata, Series, write
from tests.support.server import Server

# 2024-03-09 23:00 UTC, so that the next hour is on another date.
T0 = 19791 * DAY_MS + 23 * HOUR_MS
ODD = 'it\'s "odd"\n\0é*'
SERIES = [
    Series(
        {"__name__": "requests_total", "job": "api"},
        [
            (T0, 10),
            (T0 + 1000, 15),
            (T0 + HOUR_MS, 2),
            (T0 + HOUR_MS + 2000, 6),
            (T0 + HOUR_MS + 3000, STALE),
        ],
        exemplars=[Exemplar(T0, 0.5, {"trace": "abc"})],
        metadata=Metadata("counter", ODD, "requests"),
    ),
    Series({"__name__": "requests_total", "job": "web"}, [(T0, 100), (T0 + 4000, 120)]),
    Series({"__name__": "gpu", "UUID": "upper", "uuid": "lower", "value": "v", ODD: ODD}, [(T0, math.nan)]),
    Series({"__name__": "latency"}, [(T0, Histogram(count=3, sum=5, positive={0: 1, 2: 2}))]),
]
VIEWS = ("samples", "series", "histograms", "exemplars", "rollups", "metadata")


def rows(connection, query, *parameters):
    return connection.execute(query, parameters).fetchall()


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "data", "--retention", "0", "--enable-admin-api") as running:
        yield running


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The same writes: only in the log, sealed, and in both. The path looks like SQL, a glob and more."""
    root = tmp_path_factory.mktemp("model") / "it's [a]*?" / "hour=7" / "value=x"
    with Server(root / "both", "--retention", "0") as server:
        write(server.url, SERIES, version=2)
        write(server.url, SERIES, version=2)
        shutil.copytree(root / "both", root / "logged")
        server.flush()
        shutil.copytree(root / "both", root / "sealed")
        write(
            server.url,
            [({"__name__": "requests_total", "job": "api"}, [(T0, 999)]), *SERIES],
            version=2,
            check=False,
        )
        yield root


@pytest.fixture(scope="module", params=["logged", "sealed", "both"])
def db(directories, request):
    with connect(directories / request.param) as connection:
        yield connection


def test_samples_have_no_repeats_or_stale_markers(db):
    query = "SELECT epoch_ms(ts), value, date, hour FROM samples WHERE labels['job'] = 'api' ORDER BY ts"
    assert rows(db, query) == [
        (T0, 10, date(2024, 3, 9), 23),
        (T0 + 1000, 15, date(2024, 3, 9), 23),
        (T0 + HOUR_MS, 2, date(2024, 3, 10), 0),
        (T0 + HOUR_MS + 2000, 6, date(2024, 3, 10), 0),
    ]
    assert rows(db, "SELECT count(*), count(*) FILTER (isnan(value)), min(ts) FROM samples") == [
        (7, 1, datetime(2024, 3, 9, 23, tzinfo=UTC))
    ]


def test_series_join_samples_one_to_one(db):
    assert rows(db, "SELECT count(*), count(DISTINCT fingerprint) FROM series") == [(5, 4)]
    assert rows(db, "SELECT count(*) FROM samples JOIN series USING (date, metric, series_id)") == [(7,)]


def test_other_views(db):
    assert rows(db, "SELECT metric, count, sum, positive_indexes, positive_counts FROM histograms") == [
        ("latency", 3, 5, [0, 2], [1, 2])
    ]
    query = "SELECT labels, value, exemplar_labels FROM exemplars_between('2024-03-09', '2024-03-10')"
    assert rows(db, query) == [({"job": "api"}, 0.5, {"trace": "abc"})]
    assert rows(db, "FROM metadata WHERE type = 'counter'") == [
        ("requests_total", "counter", ODD, "requests")
    ]


@pytest.mark.parametrize(
    ("start", "end", "count"),
    [
        ("2024-03-09 23:00", "2024-03-10 00:00", 5),
        ("2024-03-09 23:00:00.001", "2024-03-10 00:00:00.001", 3),
        ("2024-03-10T01:00:00+01:00", "2024-03-11", 2),
        (datetime(2024, 3, 10), date(2999, 1, 1), 2),
        ("2024-03-10", "2024-03-09", 0),
        ("0001-01-01", "99999-01-01", 7),
    ],
)
def test_samples_between_includes_its_start_only(db, start, end, count):
    assert rows(db, "SELECT count(*) FROM samples_between(?, ?)", start, end) == [(count,)]


def test_a_missing_time_is_an_error(db):
    with pytest.raises(duckdb.Error, match="end_time must be a finite time"):
        rows(db, "FROM samples_between(now(), NULL)")


def test_metric_table_keeps_clashing_labels_apart(db):
    (row,) = (
        db.sql("SELECT * EXCLUDE (ts, value, date, hour, series_id) FROM metric_table('gpu')").pl().to_dicts()
    )
    assert row == {"UUID_1": "upper", ODD.replace("\0", "_"): ODD, "uuid_2": "lower", "value_1": "v"}
    query = "SELECT job, sum(value) FROM metric_table('requests_total', '2024-03-10', now()) GROUP BY job"
    assert rows(db, query) == [("api", 8)]
    with pytest.raises(duckdb.Error, match='There is no metric "\' OR true --"'):
        rows(db, "FROM metric_table(?)", "' OR true --")


def test_a_misspelt_metric_is_refused_and_a_silent_one_keeps_its_columns(db):
    with pytest.raises(duckdb.Error, match=r"no metric 'request_total'.*nearest names are requests_total\."):
        rows(db, "SELECT job FROM metric_table('request_total')")
    assert rows(db, "SELECT job FROM metric_table('requests_total', '2020-01-01', '2020-01-02')") == []


def test_numbered_columns_avoid_other_labels():
    assert column_names(["a", "A", "a_1", "TS"], ["ts"]) == {
        "A": "A_2",
        "TS": "TS_1",
        "a": "a_3",
        "a_1": "a_1",
    }


def test_counters_across_a_reset_and_midnight(db):
    query = """SELECT labels['job'], increase(value, ts), rate(value, ts) FROM samples
        WHERE metric = 'requests_total' GROUP BY labels ORDER BY 1"""
    assert rows(db, query) == [("api", 11, 11 / 3602), ("web", 20, 5)]
    assert rows(db, "SELECT increase(1, now()), rate(1, now()) FROM (SELECT 1 AS series_id)") == [
        (None, None)
    ]
    query = """SELECT hour(bucket(ts, '1h')), sum(increase), sum(seconds) FROM counter_steps('requests_total')
        WHERE labels['job'] = 'api' GROUP BY 1 ORDER BY 1"""
    assert rows(db, query) == [(0, 6, 3601), (23, 5, 1)]


def test_a_rate_over_several_series_is_an_error(db):
    with pytest.raises(duckdb.Error, match="one series in each group"):
        rows(db, "SELECT rate(value, ts) FROM samples WHERE metric = 'requests_total'")


def test_a_damaged_log_fails_the_query(directories, tmp_path):
    directory = shutil.copytree(directories / "logged", tmp_path / "data")
    (log,) = directory.glob("log/*")
    log.write_bytes(log.read_bytes().replace(struct.pack("<d", 120), struct.pack("<d", 121)))
    with pytest.raises(duckdb.Error, match=f"may be incomplete.*log/{log.name} has 2 damaged"):
        rows(connect(directory), "FROM samples")


def test_an_empty_directory_has_the_same_columns(db, tmp_path):
    empty = connect(tmp_path)
    for source in (*VIEWS, "samples_between('2024-01-01', now())", "counter_steps('requests_total')"):
        assert rows(empty, f"FROM {source}") == []
        assert rows(empty, f"DESCRIBE FROM {source}") == rows(db, f"DESCRIBE FROM {source}")
    assert os.listdir(tmp_path) == []
    with pytest.raises(DataDirectoryError):
        connect(tmp_path / "missing")


def test_any_time_zone_gives_utc_and_nothing_is_left_behind(directories, tmp_path):
    script = """if True:
        import sys, promlake.query
        from promlake.common.no_pandas import hide_pandas
        hide_pandas()  # Arrow imports it wherever it is installed, but nothing may need it.
        assert "duckdb" not in sys.modules
        cursor = (connection := promlake.query.connect(sys.argv[1])).cursor()
        print(*cursor.execute("SELECT min(ts) FROM samples_between('2024-03-10', now())").fetchone())
        print({"pytz"} & set(sys.modules))"""
    environment = os.environ | {"TZ": "Asia/Kolkata", "TMPDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script, directories / "both"], env=environment)
    assert output.decode().splitlines() == ["2024-03-10 00:00:00+00:00", "set()"]
    assert os.listdir(tmp_path) == []


def test_samples_between_opens_only_its_partitions(directories, tmp_path):
    directory = shutil.copytree(directories / "sealed", tmp_path / "data")
    for path in directory.glob("s*/date=2024-03-09/**/*.parquet"):
        path.write_bytes(b"unreadable")
    connection = connect(directory)
    assert rows(connection, "SELECT DISTINCT labels FROM samples_between('2024-03-10', now())") == [
        ({"job": "api"},)
    ]
    with pytest.raises(duckdb.Error):
        rows(connection, "SELECT count(*) FROM samples")


def test_filters_on_metric_and_time_decode_only_their_row_groups(demo_data, monkeypatch):
    def decoded(where):
        groups.clear()
        assert rows(connect(demo_data.directory), f"SELECT count(value) FROM samples WHERE {where}") > [(0,)]
        return len(groups)

    groups, read = [], RowGroup.read
    monkeypatch.setattr(RowGroup, "read", lambda *place: groups.append(place) or read(*place))
    metric, last_hour_ms = "metric = 'DCGM_FI_DEV_GPU_TEMP'", (demo_data.end_ms - 1) // HOUR_MS * HOUR_MS
    of_metric = decoded(metric)
    assert 0 < of_metric <= decoded("true") / 4
    assert decoded(f"{metric} AND ts >= '{format_time(last_hour_ms)}'") < of_metric
    assert decoded(f"{metric} AND hour = {last_hour_ms // HOUR_MS % 24}") < of_metric


def test_one_connection_follows_writes_flushes_deletes_and_restarts(server):
    generator, model = random.Random(6), {}
    connection = connect(server.data_dir)
    for step in range(40):
        points = [
            (
                generator.choice("abc"),
                T0 + generator.randrange(-20, 40) * 180_000,
                generator.choice([step, STALE]),
            )
            for _ in range(6)
        ]
        write(
            server.url,
            [({"__name__": "m", "k": key}, [(ts, value)]) for key, ts, value in points],
            check=False,
        )
        for key, ts, value in points:
            model.setdefault((key, ts), value)
        if step % 7 == 3:
            server.flush()
        if step in (15, 30):
            selector, keys = {15: ('m{k=~"a|b.*"}', "ab"), 30: ('{__name__=~"m", k!="a", other=""}', "bc")}[
                step
            ]
            start, end = T0 + (step - 25) * 180_000, T0 + step * 180_000
            form = {"match[]": selector, "start": start / 1000, "end": end / 1000}
            assert server.post("/api/v1/admin/tsdb/delete_series", form).is_success
            model = {(k, ts): v for (k, ts), v in model.items() if not (k in keys and start <= ts <= end)}
        if step == 20:
            server.kill()
        expected = sorted((key, ts, value) for (key, ts), value in model.items() if value is not STALE)
        assert (
            rows(connection, "SELECT labels['k'], epoch_ms(ts), value FROM samples ORDER BY ALL") == expected
        )
        if step == 20:
            server.start()
        assert server.post("/api/v1/admin/tsdb/clean_tombstones").is_success  # Its range takes writes again.


def test_values_keep_their_bits_where_repeats_are_removed(server):
    values = [-0.0, struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000123))[0]]
    write(server.url, [({"__name__": "m"}, [(T0, values[0]), (T0 + 2, 1)])])
    server.flush()
    write(server.url, [({"__name__": "m"}, [(T0, 5), (T0 + 1, values[1])])])
    found = dict(rows(connect(server.data_dir), "SELECT epoch_ms(ts), value FROM samples"))
    assert struct.pack("<2d", found[T0], found[T0 + 1]) == struct.pack("<2d", *values)


def test_a_deleted_series_leaves_the_series_view(server):
    write(server.url, SERIES)
    connection = connect(server.data_dir)
    server.post("/api/v1/admin/tsdb/delete_series", {"match[]": '{job="web"}'})
    server.post("/api/v1/admin/tsdb/delete_series", {"match[]": '{job="api"}', "end": T0 / 1000})
    query = "SELECT labels['job'] FROM series WHERE metric = 'requests_total'"
    assert rows(connection, query) == [("api",), ("api",)]
    assert rows(connection, "FROM exemplars") == []


def test_queries_beside_a_flushing_server_see_each_row_once(server):
    acknowledged = 0

    def keep_writing():
        nonlocal acknowledged
        for step in range(40):
            times = [(T0 + step * 1000, 1), (T0 + HOUR_MS + step * 1000, 1)]
            write(server.url, [({"__name__": "m", "k": f"{step % 9}-{k}"}, times) for k in range(5)])
            acknowledged += 10
            if step % 2:
                server.flush()

    connection, writer = connect(server.data_dir), threading.Thread(target=keep_writing)
    writer.start()
    query = "SELECT count(*), count(DISTINCT (series_id, ts)), count(labels['k']) FROM samples"
    try:
        while writer.is_alive():
            at_least = acknowledged
            ((count, distinct, labelled),) = rows(connection.cursor(), query)
            assert count == distinct == labelled >= at_least
    finally:
        writer.join()
    assert rows(connection, query) == [(400, 400, 400)]
    connection.close()
    assert not [fd for fd in Path("/dev/fd").iterdir() if str(server.data_dir) in os.path.realpath(fd)]
