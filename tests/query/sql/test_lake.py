"""SQL on a bucket: from a writer, from a query node and from `connect`, against one server fed everything."""

import itertools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import duckdb
import psutil
import pytest

from promlake.common.errors import BadInputError, DataDirectoryError
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS, format_time
from promlake.query import connect
from promlake.query.promql.parser import parse_selector
from promlake.server.commands import check, info, sql
from promlake.server.commands import query as promql
from promlake.server.commands.output import OutputFormat, ResultWriter
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.bucket.support import files_in, start_together
from tests.storage.helpers import batch_of, series
from tests.support.forking import run_promlake
from tests.support.peers import Minio
from tests.support.remote_write import STALE, Exemplar, Histogram, Metadata, Series, write
from tests.support.server import Server
from tests.support.waiting import wait_for

# 2024-03-10 00:00 UTC.
MIDNIGHT = 19792 * DAY_MS
# Nothing is cached, so that each query meets the files as they are.
KEEP = ("--retention", "0", "--enable-admin-api", "--sample-cache-size", "0")
RETIRED = ("--retired-writers", "r", "--retired-writers", "s")
TOKEN = "made-up-cluster-token"
CLIENTS = f"""
clients:
  - {{name: nodes, token: {TOKEN}, scopes: [cluster]}}
  - {{name: ada, token: made-up, scopes: [read, write, sql, admin]}}
"""
ADA = {"Authorization": "Bearer made-up"}
LABELS = "metric, labels::VARCHAR"
QUERIES = [
    f"SELECT {LABELS}, epoch_ms(ts), value, date::VARCHAR, hour FROM samples",
    f"SELECT {LABELS}, date::VARCHAR, hex(fingerprint) FROM series",
    f"SELECT {LABELS}, epoch_ms(ts), count, positive_counts FROM histograms",
    f"SELECT {LABELS}, value, exemplar_labels['trace'] FROM exemplars",
    "FROM metadata",
    "SELECT k, sum(value) FROM metric_table('m', '2024-03-09 23:35', '2024-03-10 00:25') GROUP BY k",
    "SELECT labels['k'], sum(increase), sum(seconds) FROM counter_steps('m') GROUP BY ALL",
    "SELECT labels['k'], rate(value, ts) FROM samples WHERE metric = 'm' GROUP BY ALL",
    """SELECT count(*), count(DISTINCT (date, series_id)), count(DISTINCT fingerprint)
        FROM samples_between('2024-03-10', '2024-03-10 01:00') JOIN series USING (date, metric, series_id)""",
    "SELECT k, date::VARCHAR, hour, count, sum, increase FROM metric_rollups('m')",
    "SELECT k, epoch_ms(ts), value FROM promql('increase(m[1h])', '2024-03-10', '2024-03-10 03:00', '1h')",
]


def writer(root, bucket, name, *flags, **options):
    """With no room for a cache, its sealed files leave the disk once they are uploaded."""
    flags = (*KEEP, "--object-store", bucket, "--writer-id", name, "--object-cache-size", "0", *flags)
    return Server(root / name, *flags, **options)


def query_node(root, bucket, *flags, **options):
    flags = (*KEEP, "--object-store", bucket, "--role", "query", "--object-cache-size", "0", *flags)
    return Server(root / "query", *flags, **options)


def ask(server, query):
    return server.post("/api/v1/sql", {"query": query})


def rows(source, query):
    if isinstance(source, Server):
        reply = ask(source, query).json()
        assert reply.keys() == {"status", "data"}, reply
        return sorted(reply["data"]["rows"])
    return sorted(map(list, source.execute(query).fetchall()))


def gauge(server, name):
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", server.get("/metrics").text, re.M)))


def counter(k, minutes, step=10):
    points = [(MIDNIGHT + minute * MINUTE_MS, minute % 170) for minute in range(*minutes, step)]
    return Series({"__name__": "m", "k": k}, points, metadata=Metadata("counter", "Of m.", ""))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Two writers, whose older rows are only in the bucket, and whose newer are only in their logs."""
    root = tmp_path_factory.mktemp("lake")
    bucket = (root / "bucket").as_uri()
    with ExitStack() as stack:
        a, b, single, only_a = start_together(
            stack,
            writer(root, bucket, "a"),
            writer(root, bucket, "b"),
            Server(root / "single", *KEEP),
            Server(root / "only_a", *KEEP),
        )

        def send(server, *sent):
            for target in (server, single, only_a) if server is a else (server, single):
                write(target.url, sent, version=2)

        both = Series({"__name__": "h"}, [(MIDNIGHT, Histogram(count=3, sum=5, positive={0: 1, 2: 2}))])
        traced = counter("both", (-120, 90))._replace(exemplars=[Exemplar(MIDNIGHT, 0.5, {"trace": "abc"})])
        send(a, counter("a", (-1500, 60)), counter("moved", (-120, 20)), traced, both)
        send(b, counter("b", (-120, 60)), counter("moved", (20, 90)), traced, both)
        # The first writer's value wins, as the first to arrive does at one server.
        send(a, Series({"__name__": "clash"}, [(MIDNIGHT, 1), (MIDNIGHT + 1, STALE)]))
        send(
            b,
            Series(
                {"__name__": "clash"}, [(MIDNIGHT, 2), (MIDNIGHT + 2, 3)], metadata=Metadata("gauge", "", "")
            ),
        )
        for server in (a, b):
            server.flush()
        wait_for(lambda: not files_in(root, "[ab]/samples/*/*/*.parquet"))
        # A day's series leave only after ten idle minutes, or as here, after a start.
        a.stop()
        a, query = start_together(stack, a, query_node(root, bucket, *RETIRED))
        wait_for(lambda: not files_in(a.data_dir, "series/date=2024-03-08/*"))
        send(a, counter("a", (30, 200), 5), counter("new", (100, 200)), counter("both", (100, 200)))
        send(b, counter("b", (50, 200)), counter("both", (150, 250)), both)
        yield SimpleNamespace(bucket=bucket, a=a, b=b, single=single, only_a=only_a, query=query)


@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_a_query_node_answers_as_one_server(lake, query):
    expected = rows(lake.single, query)
    assert expected and rows(lake.query, query) == expected


def test_connect_on_a_bucket_answers_as_one_server(lake):
    with connect(lake.bucket) as bucket, connect(lake.single.data_dir) as single:
        for query in QUERIES:
            assert rows(bucket, query) == rows(single, query)
    with pytest.raises(BadInputError, match="object_store: write it like"):
        connect("http://127.0.0.1:1")


def test_a_writer_answers_for_files_that_left_its_disk(lake):
    assert not files_in(lake.a.data_dir, "samples/date=2024-03-09/*/*.parquet")
    with connect(lake.a.data_dir) as tiered, connect(lake.only_a.data_dir) as plain:
        for query in QUERIES:
            assert rows(tiered, query) == rows(plain, query)
        for query in (*QUERIES[:2], QUERIES[5]):
            assert rows(lake.a, query) == rows(plain, query)


def test_the_command_reads_a_bucket_and_a_writers_directory(lake):
    query = "SELECT count(*) FROM samples"
    for flags, server in [
        (("--object-store", lake.bucket), lake.single),
        (("--data-dir", lake.a.data_dir), lake.only_a),
    ]:
        output = run_promlake("sql", *flags, "-f", "json", query).stdout
        assert json.loads(output)["data"]["rows"] == rows(server, query)


def test_a_query_node_s_directory_is_not_taken_for_an_empty_store(lake):
    directory = lake.query.data_dir
    wait_for(lambda: files_in(directory, "state/query_node.json"))
    commands = (
        check.command,
        info.command,
        partial(promql.command, "m"),
        partial(sql.command, "FROM series"),
    )
    for command in (*commands, lambda data_dir: connect(data_dir)):
        with pytest.raises(DataDirectoryError, match=r"belongs to a query node.*--url"):
            command(data_dir=directory)


def test_each_query_at_the_prompt_says_that_a_bucket_has_no_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(sql.signal, "set_wakeup_fd", lambda descriptor: None)
    database = sql.LocalDatabase(tmp_path.as_uri())
    for _ in range(2):
        assert (
            database.run("FROM samples", ResultWriter(OutputFormat.JSON, None)).gaps.count(
                "has no writers yet"
            )
            == 1
        )


def test_unused_metrics_come_with_a_warning_where_other_servers_may_use_them(lake):
    for server in (lake.a, lake.query):
        assert (
            "Only the reads sent to this server" in server.get("/api/v1/status/usage").json()["warnings"][0]
        )
    assert "warnings" not in lake.single.get("/api/v1/status/usage").json()


def test_closed_hours_join_a_series_that_another_writer_has_not_uploaded(lake):
    """From here on, tests change the lake."""
    closed = Series({"__name__": "arriving"}, [(MIDNIGHT + 20 * HOUR_MS, 1)])
    write(lake.b.url, [closed])
    lake.b.flush()
    write(lake.a.url, [Series(closed.labels, [(MIDNIGHT + 22 * HOUR_MS, 2)])])
    joined = """SELECT value FROM samples_between('2024-03-10 20:00', '2024-03-10 21:00')
        JOIN series USING (date, metric, series_id)"""
    assert rows(lake.query, joined) == [[1]]


def test_a_delete_that_is_still_pending_in_the_bucket_hides_its_rows(lake, tmp_path):
    at_ms = MIDNIGHT + 5 * DAY_MS
    for name in "rs":
        joined = BucketSettings(object_store=lake.bucket, writer_id=name)
        with Store(tmp_path / name, StoreSettings(retention="0"), lake=joined, background=False) as store:
            store.append(
                [batch_of([(series("m", k=k), at_ms + ms, 1.0) for k in ("x", name) for ms in (0, 1)])]
            )
            store.flush()
            store.delete_series([parse_selector('m{k=~"x|r"}')], at_ms, at_ms + (name == "r"))
    files = f"{lake.bucket.removeprefix('file://')}/samples/date=2024-03-15/*/*"
    assert duckdb.execute("SELECT count(*) FROM read_parquet(?)", [files]).fetchall() == [(8,)]
    found = rows(
        lake.query, f"SELECT labels['k'], epoch_ms(ts) - {at_ms} FROM samples WHERE date = '2024-03-15'"
    )
    assert found == [["s", 0], ["s", 1], ["x", 1]]
    assert rows(lake.query, "SELECT labels['k'] FROM series WHERE date = '2024-03-15'") == [["s"], ["x"]]


def test_queries_beside_flushing_writers_see_each_row_once(lake):
    acknowledged, answered = 0, threading.Event()

    def keep_writing():
        nonlocal acknowledged
        for step in range(12):
            times = [(MIDNIGHT + hour * HOUR_MS + step * 1000, 1) for hour in (-1, 0)]
            for server in (lake.a, lake.b):
                write(server.url, [({"__name__": "busy", "k": f"{step % 9}-{k}"}, times) for k in range(5)])
            acknowledged += 10
            (lake.a, lake.b)[step % 2].flush()
            assert answered.wait(120)
            answered.clear()

    query = """SELECT count(*), count(DISTINCT (series_id, ts)), count(labels['k']) FROM samples
        WHERE metric = 'busy'"""
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_writing)
        for server in itertools.cycle((lake.query, lake.a)):
            is_done, at_least = writing.done(), acknowledged
            reply = ask(server, query)
            answered.set()
            ((count, distinct, labelled),) = reply.json()["data"]["rows"]
            assert count == distinct == labelled >= at_least
            if is_done:
                break
        writing.result()


def test_promql_and_sql_follow_one_writer_of_a_pair_and_survive_its_disk(tmp_path):
    def steady_values():
        at = {"query": 'm{k="steady"}[1d]', "time": MIDNIGHT / 1000 + 7200}
        reply = query.get("/api/v1/query", at).json()
        assert "warnings" not in reply
        return [value for _, value in reply["data"]["result"][0]["values"]]

    bucket, generator = (tmp_path / "bucket").as_uri(), random.Random(9)
    with ExitStack() as stack:
        *pair, query = start_together(
            stack,
            *(writer(tmp_path, bucket, name, "--writer-group", "g") for name in "pq"),
            query_node(tmp_path, bucket, "--unreachable-writers", "error"),
        )
        for minutes in (range(-70, 10), range(10, 70)):
            for offset, server in enumerate(pair):
                scraped = [
                    (
                        {"__name__": "m", "k": str(k)},
                        [
                            (MIDNIGHT + minute * MINUTE_MS + second * 1000 + offset * k * 3500, offset)
                            for minute in minutes
                            if generator.random() > 0.05 * k
                            for second in range(0, 60, 15)
                        ],
                    )
                    for k in range(5)
                ]
                steady = [(MIDNIGHT + minute * MINUTE_MS + 1 + offset * 20_000, offset) for minute in minutes]
                write(server.url, [*scraped, ({"__name__": "m", "k": "steady"}, steady)])
            if minutes.start < 0:
                query.flush()

        assert steady_values() == ["0"] * 140
        found = query.query("m[1d]", MIDNIGHT / 1000 + 7200)["result"]
        expected = sorted(
            [one["metric"]["k"], round(ts * 1000), int(value)] for one in found for ts, value in one["values"]
        )
        assert {value for k, _, value in expected if k == "0"} == {0}
        assert 0 < sum(value for _, _, value in expected) < len(expected) / 5
        select = "SELECT labels['k'], epoch_ms(ts), value FROM"
        assert rows(query, f"{select} samples") == expected
        summed = "SELECT k, sum(count), sum(sum) FROM metric_rollups('m') GROUP BY k"
        assert rows(query, summed) == rows(
            query, "SELECT k, count(*), sum(value) FROM metric_table('m') GROUP BY k"
        )
        for start, end in [(MIDNIGHT - HOUR_MS, MIDNIGHT), (MIDNIGHT, MIDNIGHT + 1_234_567)]:
            between = f"{select} samples_between('{format_time(start)}', '{format_time(end)}')"
            assert rows(query, between) == [row for row in expected if start <= row[1] < end]

        pair[0].kill()
        assert steady_values() == ["0"] * 80 + ["1"] * 60
        recent = "SELECT min(value) FROM samples_between('2024-03-10 00:30', now())"
        assert rows(query, recent) == [[1]]
        pair[1].kill()
        reply = ask(query, recent)
        assert reply.status_code == 503 and "the writer 'p'" in reply.json()["error"]


def test_deletes_and_a_writer_that_is_down(tmp_path):
    bucket, count = (tmp_path / "bucket").as_uri(), "SELECT labels['k'], count(*) FROM samples GROUP BY ALL"
    (tmp_path / "auth.yaml").write_text(CLIENTS)
    (tmp_path / "token").write_text(TOKEN)
    token = {"writer_token_file": tmp_path / "token"}
    with ExitStack() as stack:
        a, query = start_together(
            stack,
            writer(tmp_path, bucket, "a", "--auth-file", tmp_path / "auth.yaml", headers=ADA),
            query_node(tmp_path, bucket, "--writer-token-file", tmp_path / "token"),
        )
        write(a.url, [counter(k, (-120, 0)) for k in "xy"], version=2, extra_headers=ADA)
        a.flush()
        write(a.url, [counter(k, (0, 60)) for k in "xy"], extra_headers=ADA)
        assert (
            a.post("/api/v1/writer/series", content=Message({"span_ms": [0, 1]}).encode()).status_code == 403
        )
        assert rows(query, count) == [["x", 18], ["y", 18]]
        assert a.post("/api/v1/admin/tsdb/delete_series", {"match[]": 'm{k=~"y"}'}).is_success
        assert rows(query, count) == [["x", 18]]
        assert rows(query, "SELECT DISTINCT labels['k'] FROM series") == [["x"]]

        a.flush()
        write(a.url, [counter("x", (60, 120))], extra_headers=ADA)
        a.kill()
        reply = ask(query, count)
        assert reply.json()["data"]["rows"] == [["x", 18]]
        assert "the writer 'a'" in reply.json()["warnings"][0] == reply.headers["X-Promlake-Incomplete"]
        reply = query.post("/api/v1/sql", {"query": count, "format": "csv"})
        assert reply.status_code == 503 and "the writer 'a'" in reply.json()["error"]
        assert rows(query, "SELECT count(*) FROM samples_between('2024-03-09', '2024-03-10')") == [[12]]
        reply = ask(query, "SELECT metric, type FROM metadata").json()
        assert reply["data"]["rows"] == [["m", "counter"]] and "the writer 'a'" in reply["warnings"][0]
        with (
            connect(bucket, allow_partial=True, **token) as lenient,
            pytest.warns(UserWarning, match="the writer 'a'"),
        ):
            assert rows(lenient, count) == [["x", 18]]
        with (
            connect(bucket, **token) as strict,
            pytest.raises(duckdb.Error, match="writer 'a'"),
        ):
            rows(strict, count)

        next((tmp_path / "bucket").glob("samples/date=2024-03-09/hour=22/*")).unlink()
        reply = ask(query, "FROM samples_between('2024-03-09', '2024-03-10')")
        assert reply.status_code == 503 and "hour=22" in reply.json()["error"]


def test_on_s3_only_ranges_are_fetched_and_an_outage_fails_the_query(demo_data, tmp_path):
    gpu = "SELECT count(*), max(value) FROM {} WHERE metric = 'DCGM_FI_DEV_GPU_TEMP'"
    with ExitStack() as stack:
        s3 = stack.enter_context(Minio(tmp_path / "s3"))
        bucket = s3.bucket_url()
        demo_data.copy_to(tmp_path / "a")
        (a,) = start_together(stack, writer(tmp_path, bucket, "a", env=s3.client_environment))
        b, query = start_together(
            stack,
            writer(tmp_path, bucket, "b", env=s3.client_environment),
            query_node(tmp_path, bucket, env=s3.client_environment),
        )
        write(b.url, [({"__name__": "other"}, [(demo_data.start_ms, 1), (demo_data.end_ms, 1)])])
        b.flush()
        a.flush()
        wait_for(lambda: not files_in(a.data_dir, "samples/*/*/*.parquet"))

        def fetched_bytes(source):
            before = gauge(query, "promlake_object_store_bytes_total")
            assert rows(query, gpu.format(source)) == rows(connect(demo_data.directory), gpu.format(source))
            return gauge(query, "promlake_object_store_bytes_total") - before

        stored_bytes = sum(path.stat().st_size for path in demo_data.directory.glob("samples/*/*/*.parquet"))
        fetched_bytes("samples")  # Also the manifests, which stay in memory.
        whole_bytes, hour_ms = fetched_bytes("samples"), demo_data.end_ms // HOUR_MS * HOUR_MS - HOUR_MS
        one_hour = f"samples_between('{format_time(hour_ms)}', '{format_time(hour_ms + HOUR_MS)}')"
        assert 0 < fetched_bytes(one_hour) < whole_bytes < stored_bytes / 3
        assert rows(a, gpu.format(one_hour)) == rows(query, gpu.format(one_hour))
        for server in (a, query):
            (worker,) = psutil.Process(server.pid).children()
            assert not worker.environ().keys() & s3.client_environment.keys()
            assert not worker.net_connections("inet")

        s3.stop()
        for server in (a, query):
            reply = ask(server, gpu.format("samples"))
            assert reply.status_code == 503 and "The object store failed" in reply.json()["error"], reply.text
        assert rows(query, "SELECT 1") == [[1]]
