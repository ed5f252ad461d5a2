"""The control plane's panels and alerts, on a real API server, scheduler and etcd that Prometheus scrapes."""

import re
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
import yaml

from promlake.common.units import MIB, MINUTE_MS, now_ms
from promlake.query.promql.printer import selector_text
from promlake.rules.files import FLEET_FOLDER, load_rules
from promlake.rules.settings import RuleSettings
from tests.grafana.panels import empty, lasts, load, number, shown
from tests.support.kubernetes import ApiServer, Etcd, Scheduler
from tests.support.peers import Prometheus, free_port, scrape_config
from tests.support.server import Server
from tests.support.waiting import wait_for

PODS = "/api/v1/namespaces/default/pods"
QUOTA_BYTES = 8 * MIB


def impatient_rules(path):
    """The shipped ones, but every second and without `for`."""
    [group] = yaml.safe_load((FLEET_FOLDER / "control-plane.yaml").read_text())["groups"]
    rules = [rule | {"for": "0s"} for rule in group["rules"]]
    path.write_text(yaml.safe_dump({"groups": [group | {"interval": "1s", "rules": rules}]}))
    return path


def stuck_scheduler(directory, api, silent_port):
    """Its first pod waits for an extender that never answers, and the others queue."""
    extender = {"urlPrefix": f"http://127.0.0.1:{silent_port}", "filterVerb": "f", "httpTimeout": "1h"}
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(api.kubeconfig)},
        "extenders": [extender],
    }
    (directory / "scheduler.yaml").write_text(yaml.safe_dump(config))
    return Scheduler(directory / "scheduler", api, f"--config={directory / 'scheduler.yaml'}")


def create_pods(api, count):
    spec = {"containers": [{"name": "main", "image": "none"}], "tolerations": [{"operator": "Exists"}]}
    for _ in range(count):
        api.post(PODS, json={"metadata": {"generateName": "pod-"}, "spec": spec})


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """Tests break it further, in turn."""
    directory = tmp_path_factory.mktemp("control-plane")
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(directory / "etcd", f"--quota-backend-bytes={QUOTA_BYTES}"))
        api = stack.enter_context(ApiServer(directory / "api", etcd))
        node = {"metadata": {"name": "worker-7"}, "status": {"allocatable": {"pods": "500"}}}
        api.post("/api/v1/nodes", json=node).raise_for_status()
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        scheduler = stack.enter_context(stuck_scheduler(directory, api, silent.getsockname()[1]))
        create_pods(api, 1)
        api.kubectl(
            *("apply", "--server-side", "--subresource=status", "--validate=false", "-f", "-"),
            stdin="{apiVersion: v1, kind: Node, metadata: {name: worker-7}, status: {phase: Running}}",
        )
        rules = impatient_rules(directory / "rules.yaml")
        server = stack.enter_context(Server(directory / "data", "--rules", rules, "--rule-query-offset=1s"))
        # As under kubeadm, where etcd's metrics are out of the scraper's reach.
        hidden = {"hidden-etcd": [f"127.0.0.1:{free_port()}"]}
        config = scrape_config(hidden, [f"{server.url}/api/v1/write"], "3s")
        jobs = {"apiserver": api, "kube-scheduler": scheduler, "kube-etcd": etcd}
        config["scrape_configs"] += [part.scrape_job(name) for name, part in jobs.items()]
        prometheus = stack.enter_context(Prometheus(directory / "prometheus", config=config))
        wait_for(lambda: server.query("sum(count_over_time(up[1m]) > bool 1) == 4")["result"])
        yield SimpleNamespace(etcd=etcd, api=api, server=server, prometheus=prometheus)


def firing(server):
    alerts = server.get("/api/v1/alerts").json()["data"]["alerts"]
    assert "<error" not in str(alerts)
    return {(alert["labels"]["alertname"], alert["labels"].get("job", "")) for alert in alerts}


def wait_until_firing(server, alert, job="", meanwhile=lambda: None):
    wait_for(lambda: meanwhile() or time.sleep(0.3) or (alert, job) in firing(server))


def test_only_the_unreachable_target_is_reported_at_first(plane):
    wait_until_firing(plane.server, "TargetDown", "hidden-etcd")
    # A busy machine can really be slow.
    assert {alert for alert in firing(plane.server) if "Slow" not in alert[0]} == {
        ("TargetDown", "hidden-etcd")
    }


def test_every_alert_reads_series_that_exist(plane):
    [group] = load_rules(RuleSettings(rules=[str(FLEET_FOLDER / "control-plane.yaml")]))
    found = {
        rule.name: plane.server.data(
            "/api/v1/series", {"match[]": [selector_text(one.matchers) for one in rule.selectors]}
        )
        for rule in group.rules
    }
    for rule in group.rules:
        names = {series["__name__"] for series in found[rule.name]}
        assert names == {selector.metric_name for selector in rule.selectors}, rule.name
    timed = {(series["verb"], series.get("subresource")) for series in found["ApiServerSlow"]}
    assert {("APPLY", "status"), ("POST", None)} <= timed


def test_a_flood_of_pods_is_a_backlog_and_shows_in_the_panels(plane):
    create_pods(plane.api, 110)
    wait_until_firing(plane.server, "SchedulerBacklog")
    end_ms = now_ms() // 15_000 * 15_000 + 15_000
    all_scraped = f"min(timestamp(up)) > {end_ms / 1000 + 3}"
    wait_for(lambda: time.sleep(0.5) or plane.server.query(all_scraped)["result"])
    _, panels = load(plane.server, "control-plane", end_ms - MINUTE_MS, end_ms)
    # These need kube-state-metrics, or a larger fleet.
    assert empty(panels) == [
        "stat: Nodes",
        "chart: Nodes that joined in the last 10 minutes",
        "chart: Open WATCHes",
        "chart: Requests answered 429",
    ]
    assert "pods" in shown(panels["chart: WATCH traffic"], "resource")
    assert shown(panels["chart: Pods waiting for the scheduler"], "queue")["active"] == 110
    assert number(panels["stat: etcd members without a leader"]) == 0
    [size_bytes] = lasts(panels["chart: etcd database size"])
    assert number(panels["stat: etcd quota used"]) == size_bytes / QUOTA_BYTES

    for title, result in load(plane.prometheus, "control-plane", end_ms - MINUTE_MS, end_ms)[1].items():
        assert sorted_numbers(panels[title]) == pytest.approx(sorted_numbers(result)), title


def sorted_numbers(result):
    return sorted(value for value in lasts(result) if value == value)


def test_a_broken_admission_webhook(plane):
    webhook = {
        "name": "absent.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    plane.api.post(path, json={"metadata": {"name": "absent"}, "webhooks": [webhook]}).raise_for_status()
    wait_until_firing(plane.server, "ApiServerErrors", meanwhile=lambda: create_pods(plane.api, 3))


def call_etcd(etcd, method, request):
    httpx.post(f"{etcd.url}/v3/{method}", json=request, timeout=120, trust_env=False).raise_for_status()


def test_a_full_etcd(plane):
    def size_bytes():
        return float(
            re.search(r"^etcd_mvcc_db_total_size_in_bytes (.*)", plane.etcd.get("/metrics").text, re.M)[1]
        )

    while size_bytes() <= 0.8 * QUOTA_BYTES:
        call_etcd(plane.etcd, "kv/put", {"key": "AAAA", "value": "AAAA" * 100_000})
        time.sleep(0.15)  # It commits every 0.1 s.
    wait_until_firing(plane.server, "EtcdNearQuota", "kube-etcd")


def test_an_etcd_without_a_majority(plane):
    call_etcd(plane.etcd, "cluster/member/add", {"peerURLs": [f"http://127.0.0.1:{free_port()}"]})
    wait_until_firing(plane.server, "EtcdNoLeader", "kube-etcd")


def test_a_dead_etcd(plane):
    plane.etcd.kill()
    wait_until_firing(plane.server, "EtcdDown", "kube-etcd")
    # All that a managed cluster shows of it.
    wait_until_firing(plane.server, "ApiServerDown")
    assert plane.api.running and ("EtcdDown", "hidden-etcd") not in firing(plane.server)
