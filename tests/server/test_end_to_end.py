"""A real Prometheus scrapes a real node exporter, and writes to promlake."""

import json
import subprocess
import time

import duckdb
import pytest

from tests.support.peers import NodeExporter, Prometheus, scrape_config
from tests.support.requirements import require_peer
from tests.support.server import Server
from tests.support.waiting import wait_for

QUERIES = [
    '{job="node"}',
    "sum by (mode) (rate(node_cpu_seconds_total[5s]))",
    "1 - node_memory_MemAvailable_bytes / node_memory_MemTotal_bytes",
    "max by (quantile) (max_over_time(go_gc_duration_seconds[3s]))",
    "node_load1 * on (instance) group_left (nodename) node_uname_info",
    'count by (__name__) ({__name__=~"node_.+"})',
]


@pytest.fixture(scope="module", params=["prometheus.WriteRequest", "io.prometheus.write.v2.Request"])
def scraped(request, tmp_path_factory):
    """Both servers, and a time up to which both have every sample."""
    folder = tmp_path_factory.mktemp("scraped")
    with NodeExporter(folder / "node") as node, Server(folder / "data") as server:
        targets, write_to = {"node": [node.address]}, [server.url + "/api/v1/write"]
        config = scrape_config(targets, write_to, protobuf_message=request.param)
        flags = ["--scrape.discovery-reload-interval=100ms", "--enable-feature=metadata-wal-records"]
        with Prometheus(folder / "prometheus", *flags, config=config) as prometheus:
            wait_for(lambda: prometheus.query("count_over_time(up[1m]) >= 4"))
            end = int(time.time())
            # With one shard, samples arrive in order.
            wait_for(lambda: server.query(f"timestamp(up) > {end}")["result"])
            yield server, prometheus, end


def promtool(command, url, *arguments):
    program = [require_peer("promtool"), "query", "--format=json", command, url, *map(str, arguments)]
    return json.loads(subprocess.run(program, check=True, capture_output=True, timeout=120).stdout)


def points(result):
    return {
        (frozenset(series["metric"].items()), ts): float(value)
        for series in result
        for ts, value in series.get("values") or [series["value"]]
    }


def test_promtool_gets_the_same_answers(scraped):
    server, prometheus, end = scraped
    for query in QUERIES:
        for command, *options in (
            ["instant", f"--time={end}"],
            ["range", f"--start={end - 5}", f"--end={end}", "--step=1s"],
        ):
            ours, theirs = (
                points(promtool(command, peer.url, *options, query)) for peer in (server, prometheus)
            )
            assert theirs and ours == pytest.approx(theirs, rel=1e-12, nan_ok=True), query
    for lookup in (["labels", "__name__"], ["series", "--match=node_cpu_seconds_total"]):
        ours, theirs = (promtool(lookup[0], peer.url, lookup[1]) for peer in (server, prometheus))
        assert theirs and sorted(map(str, ours)) == sorted(map(str, theirs))
    assert subprocess.run([require_peer("promtool"), "check", "ready", f"--url={server.url}"]).returncode == 0


def test_stock_duckdb_reads_the_same_samples(scraped):
    server, prometheus, end = scraped
    server.flush()
    rows = duckdb.execute(
        """
        SELECT metric, labels, epoch_ms(ts), value
        FROM read_parquet(?) samples JOIN read_parquet(?) series USING (date, metric, series_id)
        WHERE epoch_ms(ts) <= ? AND value IS NOT NULL
        """,
        [f"{server.data_dir}/samples/*/*/*.parquet", f"{server.data_dir}/series/*/*.parquet", end * 1000],
    ).fetchall()
    stored = {
        (frozenset({"__name__": metric, **labels}.items()), ts_ms / 1000): repr(value)
        for metric, labels, ts_ms, value in rows
    }
    expected = {key: repr(value) for key, value in points(prometheus.query('{job="node"}[1h]', end)).items()}
    assert len(rows) == len(expected) > 1000
    assert stored == expected
