import time
from contextlib import closing

import pytest

from promlake.common.durable import write_document
from promlake.common.units import DAY_MS, now_ms
from promlake.query import connect
from promlake.query.api.sql_metrics import FLEET_MACROS, METRIC_MACROS, RANGE_MACROS, VIEWS, metrics_read_by
from promlake.query.api.usage import MetricUsage
from promlake.query.guard.read import Kind
from promlake.query.meter import Meter
from tests.storage.helpers import batch_of, open_store, series
from tests.support.remote_write import compress, write
from tests.support.server import Server
from tests.support.waiting import wait_for

USED = ["by_query", "by_list", "by_pattern_1", "by_variable", "by_sql", "by_like", "by_tilde", "by_rule"]
USED_BY_JOB = ["query", "regex", "rule", "federation", "remote", "variable", "exemplars"]
UNUSED = ["largest", "commented", "priced"]
RULES = """\
groups:
  - name: g
    interval: 1s
    rules: [{alert: A, expr: by_rule < 0}, {alert: B, expr: '{job="rule"} < 0'}]
"""


def unused(server, **params):
    return [item["metric"] for item in server.data("/api/v1/status/usage", params)["unused"]]


def test_usage_counts_every_reader_and_survives_a_crash(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    with Server(tmp_path / "data", "--rules", tmp_path / "rules.yaml") as server:
        label_sets = [
            *({"__name__": name} for name in [*USED, *UNUSED, "relabelled"]),
            *({"__name__": f"of_{job}", "job": job} for job in USED_BY_JOB),
            {"__name__": "largest", "job": "other"},
        ]
        write(server.url, [(labels, [(now_ms(), 1)]) for labels in label_sets])
        write(server.url, [({"__name__": "relabelled", "job": "former"}, [(now_ms() - DAY_MS, 1)])])
        for query in (
            "rate(by_query[5m])",
            '{__name__=~"by_list|other"}',
            '{__name__=~"by_pat.*"}',
            '{job="query"}',
            '{job=~"reg.+", __name__!="x"}',
            '{job="former"}[2d]',
        ):
            server.query(query)
        server.data("/api/v1/series", {"match[]": ["by_variable", '{job="variable"}']})
        server.data("/api/v1/label/__name__/values", {"match[]": '{job="other"}'})
        server.data("/api/v1/query_exemplars", {"query": '{job="exemplars"}'})
        server.data("/api/v1/query_cost", {"query": "priced"})
        server.get("/federate", {"match[]": '{job="federation"}'}).raise_for_status()
        of_job_remote = b"\x0a\x0f\x1a\x0d\x12\x03job\x1a\x06remote"
        server.post("/api/v1/read", content=compress(of_job_remote)).raise_for_status()
        sql = (
            "FROM samples WHERE metric = 'by_sql' OR metric LIKE 'by_l%e' OR metric ~ 'by_t.*' -- 'commented'"
        )
        server.data("/api/v1/sql", {"query": sql})

        saved = tmp_path / "data/state/usage.json"
        wait_for(lambda: saved.exists() and all(name in saved.read_text() for name in ("by_sql", '"rule')))
        before = server.data("/api/v1/status/usage")
        server.kill()
        server.start()
        after = server.data("/api/v1/status/usage")
        assert after["unused"] == before["unused"]
        assert [(item["metric"], item["series"]) for item in after["unused"]] == list(
            zip(UNUSED, [2, 1, 1], strict=True)
        )
        assert (after["metrics"], after["unusedSeries"], after["since"]) == (19, 4, before["since"])
        assert '{job="query"}' in after["namelessSelectors"] and after["isKnown"]
        assert 0 < after["watchedSeconds"] < time.time() - after["since"]

        for path, query in (("sql", "SELECT max(value) FROM samples"), ("query", 'count({__name__=~".+"})')):
            start = time.time()
            server.data(f"/api/v1/{path}", {"query": query})
            report = server.data("/api/v1/status/usage", {"start": start - 0.001})
            assert (report["unused"], report["isKnown"]) == ([], False)
            assert report["readsOfEverything"][0]["query"] == query
            assert "largest" in unused(server, start=report["readsOfEverything"][0]["time"] + 0.002)


@pytest.mark.parametrize(
    ("query", "read"),
    [
        ("SELECT 1 AS samples FROM metadata ORDER BY samples", []),
        ("FROM metric_table('a', now(), now()) JOIN counter_steps('b''') USING (ts)", ["a", "b'"]),
        ("FROM samples s WHERE ts BETWEEN 1 AND 2 AND \"Metric\" = 'a' AND (x OR y) ORDER BY 1", ["a"]),
        ("FROM samples_between(now(), now()) AS s WHERE metric IN ('a', 'b') GROUP BY ALL", ["a", "b"]),
        ("FROM (FROM histograms WHERE (metric = 'a' OR metric ~ 'b.*') AND x) WHERE y OR z", ["a", "b.*"]),
    ],
)
def test_sql_that_names_its_metrics(query, read):
    assert [each.text for each in metrics_read_by(query)] == read


@pytest.mark.parametrize(
    "query",
    [
        "FROM samples",
        "FROM 'samples'",
        'FROM main."Samples"',
        "FROM query_table('sam' || 'ples')",
        "FROM \"query\"('FROM samples')",
        "FROM read_parquet('x')",
        "FROM metric_table('a' || 'b')",
        "FROM samples_between(now(), now()) WHERE labels['job'] = 'x'",
        "FROM samples WHERE metric = 'a' OR value > 0",
        "FROM samples WHERE metric = 'a' AND labels.order = 'x' OR true",
        "FROM samples WHERE NOT metric = 'a'",
        "FROM samples WHERE (metric = 'a') = (false)",
        "FROM samples WHERE metric = 'a' || 'b'",
        "FROM samples WHERE metric IN ('a', 'b' || 'c')",
        "FROM samples WHERE metric != 'a'",
        "FROM samples WHERE metric NOT LIKE 'a'",
        "FROM samples WHERE metric ~ '('",
        "FROM samples WHERE starts_with(metric, 'a')",
        "FROM samples WHERE CASE WHEN x AND metric = 'a' AND y THEN false ELSE true END",
        "FROM samples WHERE (SELECT true FROM metadata WHERE true AND metric = 'a')",
        "FROM samples WHERE metric = 'a' UNION ALL FROM samples",
        "FROM samples UNION FROM metadata WHERE metric = 'a'",
        "FROM samples s(x, metric) WHERE metric = 'a'",
        "FROM (FROM samples) WHERE metric = 'a'",
        "SELECT 1 /* ' */ FROM samples -- '",
        "SELECT $$'$$ FROM samples -- '",
        "FROM samples WHERE " + "(" * 2000,
    ],
)
def test_sql_that_may_read_any_metric(query):
    assert metrics_read_by(query) is None


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path)) as store:
        store.append([batch_of([(series(name), now_ms(), 1.0) for name in ("early", "late")])])
        yield store


def report_of(usage, store):
    with store.reader() as reader:
        return usage.report(reader, Meter(), 10)


def test_every_view_and_macro_is_known(store, tmp_path):
    views = "SELECT view_name FROM duckdb_views() WHERE NOT internal"
    macros = (
        "SELECT function_name FROM duckdb_functions() WHERE NOT internal AND function_type = 'table_macro'"
    )
    with connect(tmp_path) as connection:
        names = {name for (name,) in connection.sql(f"{views} UNION {macros}").fetchall()}
    assert names == {
        *VIEWS,
        *RANGE_MACROS,
        *METRIC_MACROS,
        *FLEET_MACROS,
        "metadata",
        "promql",
        "promlake_scan",
    }


def test_a_flood_of_names_is_bounded_and_shortens_the_time_watched(store, tmp_path):
    with closing(MetricUsage(tmp_path)) as usage:
        opened_ms = now_ms()
        wait_for(lambda: now_ms() > opened_ms)
        usage.record(Kind.SQL, "FROM metric_table('early')", [])
        before = report_of(usage, store)
        for batch in range(50):
            names = ", ".join(f"'m{batch}_{i}'" for i in range(1000))
            usage.record(Kind.SQL, f"FROM samples WHERE metric IN ({names})", [])
        after = report_of(usage, store)
    assert (before["unusedMetrics"], after["unusedMetrics"]) == (1, 2)
    assert after["since"] > before["since"]


def test_a_record_without_selectors_keeps_its_names_but_not_its_time(store, tmp_path):
    tables = {"names": {"early": 5}, "patterns": {}, "nameless": {'{job="x"}': 5}}
    record = {"since_ms": 1, "watched_ms": 30 * DAY_MS, "tables": tables}
    write_document(tmp_path / "state/usage.json", "metric usage", 1, record)
    with closing(MetricUsage(tmp_path)) as usage:
        report = report_of(usage, store)
    assert report["unused"] == [{"metric": "late", "series": 1}] and report["watchedSeconds"] < 600


def test_a_damaged_record_starts_afresh(tmp_path, caplog):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/usage.json").write_text("{")
    MetricUsage(tmp_path).close()
    MetricUsage(tmp_path).close()
    assert caplog.text.count("fails its checksum") == 1


def test_the_gpu_reports_use_their_metrics():
    def read(query):
        return {each.text for each in metrics_read_by(query)}

    assert {"DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "kube_pod_info"} < read("FROM gpu_usage(now(), now())")
    assert {"DCGM_FI_DEV_SM_CLOCK", "kube_pod_owner"} < read("FROM job_report('t', 'j', now(), now())")
