"""Real Prometheus servers, agents and vmagent, writing to a real promlake."""

import itertools
import time
from contextlib import ExitStack, contextmanager

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from tests.support.peers import NodeExporter, Prometheus, PrometheusAgent, Vmagent, scrape_config
from tests.support.server import Server
from tests.support.waiting import wait_for

MESSAGES = {"v1": "prometheus.WriteRequest", "v2": "io.prometheus.write.v2.Request"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--ha-replica-label", "replica"]
    with Server(tmp_path_factory.mktemp("data"), *flags) as server:
        yield server


@contextmanager
def exporting(registry):
    """Its address."""
    http_server, thread = start_http_server(0, "127.0.0.1", registry)
    try:
        yield f"127.0.0.1:{http_server.server_port}"
    finally:
        http_server.shutdown()
        http_server.server_close()
        thread.join()


@pytest.fixture(scope="module")
def application():
    """The address of a target with an exemplar."""
    registry = CollectorRegistry()
    Counter("jobs", "Jobs that were run.", ["queue"], registry=registry).labels("größe").inc(
        3, {"trace": "t1"}
    )
    with exporting(registry) as address:
        yield address


def result(server, query, time_s=None):
    return server.query(query, time_s)["result"]


def exported(server, prefix):
    lines = server.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))


def by_labels(matrix):
    return {
        frozenset((n, v) for n, v in one["metric"].items() if n != "sender"): (
            one.get("values"),
            one.get("histograms"),
        )
        for one in matrix
    }


@pytest.mark.parametrize("version", MESSAGES)
def test_prometheus_and_promlake_hold_the_same_samples(server, application, tmp_path, version):
    with NodeExporter(tmp_path / "node") as node:
        prometheus = Prometheus(
            tmp_path / "prometheus",
            "--enable-feature=native-histograms,exemplar-storage,metadata-wal-records",
        )
        prometheus.config = scrape_config(
            {"node": [node.address], "self": [prometheus.address], "app": [application]},
            [server.url + "/api/v1/write"],
            external_labels={"sender": version},
            protobuf_message=MESSAGES[version],
            send_exemplars=True,
            send_native_histograms=True,
            metadata_config={"send_interval": "1s"},
        )
        # One shard sends in order, so a later `up` shows that all before it has come.
        prometheus.config["remote_write"][0]["queue_config"]["max_shards"] = 1
        with prometheus:
            # On a busy machine scrapes time out, so the range lasts until each target has had two good ones.
            up = f'up{{sender="{version}"}}'
            wait_for(lambda: len(result(server, up)) == 3)
            since = int(time.time())

            def complete_range():
                now = int(time.time()) + 1
                good = result(server, f"sum_over_time({up}[{now - since}s]) >= 2", now)
                return len(good) == 3 and (f"[{now - since}s]", now)

            span, at = wait_for(complete_range)
            wait_for(lambda: len(result(server, f"timestamp({up}) > {at}")) == 3)
            theirs = prometheus.query('{job!=""}' + span, at)
            failures = prometheus.query('{__name__=~"prometheus_remote_storage_.*_failed_total"} > 0')
            wait_for(lambda: "node_load1" in server.get("/api/v1/metadata").json()["data"])

    assert by_labels(result(server, f'{{sender="{version}"}}{span}', at)) == by_labels(theirs)
    assert len(theirs) > 500
    assert any("histograms" in one for one in theirs)
    assert failures == []
    [found] = server.data("/api/v1/query_exemplars", {"query": f'jobs_total{{sender="{version}"}}'})
    assert (found["seriesLabels"]["queue"], found["exemplars"][0]["labels"]) == ("größe", {"trace": "t1"})
    assert exported(server, "promlake_ingest_refused_total") == 0


def test_vmagent_with_zstd(server, application, tmp_path):
    config = scrape_config({"vm": [application]})
    flags = [f"-remoteWrite.url={server.url}/api/v1/write", "-remoteWrite.forceVMProto"]
    with Vmagent(tmp_path, *flags, config=config):
        [found] = wait_for(lambda: result(server, 'last_over_time(jobs_total{job="vm"}[5m])'))
    assert (found["metric"]["queue"], found["value"][1]) == ("größe", "3")
    assert exported(server, 'promlake_ingest_requests_total{outcome="invalid"}') == 0
    assert exported(server, 'promlake_ingest_requests_total{outcome="unsupported"}') == 0


def test_vmagent_keeps_zstd_when_a_series_is_refused(tmp_path):
    registry = CollectorRegistry()
    Gauge("too_wide", "", ["text"], registry=registry).labels("x" * 2000).set(1)
    Gauge("narrow", "", registry=registry).set(1)
    with Server(tmp_path / "data", "--max-label-size", "1KiB") as server, exporting(registry) as target:
        flags = [f"-remoteWrite.url={server.url}/api/v1/write"]
        with Vmagent(tmp_path / "vmagent", *flags, config=scrape_config({"vm": [target]})) as vmagent:
            wait_for(lambda: exported(vmagent, "vmagent_remotewrite_packets_dropped_total") >= 3)
            assert exported(vmagent, "vmagent_remotewrite_retries_count_total") == 0
            assert "Downgrading" not in vmagent.log
        assert result(server, "count_over_time(narrow[5m]) >= 3")
        assert server.log.count('__name__="too_wide"') == 1


def test_a_pair_and_a_shard_when_one_of_the_pair_is_killed(server, tmp_path):
    def samples(instance):
        found = result(server, f'clock_seconds_total{{instance="{instance}"}}[10m]')
        assert len(found) <= 1
        assert all("replica" not in one["metric"] for one in found)
        return [(time_s, float(value)) for one in found for time_s, value in one["values"]]

    registry = CollectorRegistry()
    Gauge("clock_seconds_total", "", registry=registry).set_function(time.time)
    with ExitStack() as stack:
        target = stack.enter_context(exporting(registry))

        def agent(replica, instance):
            urls = [server.url + "/api/v1/write"]
            config = scrape_config({"ha": [target]}, urls, external_labels={"replica": replica})
            config["scrape_configs"][0]["static_configs"][0]["labels"] = {"instance": instance}
            return stack.enter_context(PrometheusAgent(tmp_path / replica, config=config))

        first, _ = agent("a", "paired"), agent("shard", "alone")
        wait_for(lambda: samples("paired"))
        agent("b", "paired")
        wait_for(lambda: exported(server, 'promlake_ingest_discarded_total{reason="ha_standby"}') > 24)
        first.kill()
        killed_s = time.time()
        wait_for(
            lambda: all(samples(one) and samples(one)[-1][0] > killed_s + 3 for one in ("paired", "alone"))
        )
    for (earlier_s, earlier), (later_s, later) in itertools.pairwise(samples("paired")):
        assert (later_s - earlier_s > 0.5, later > earlier) == (True, True)
