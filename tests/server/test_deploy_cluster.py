"""The settings in deploy/ for several writers are valid, and make a cluster that works."""

import re
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import yaml

from promlake.common.units import now_ms
from tests.support.peers import Minio, PrometheusAgent
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT, require_peer
from tests.support.server import Server
from tests.support.waiting import wait_for

DEPLOY = CHECKOUT / "deploy"
CLUSTER = DEPLOY / "kubernetes-cluster"
AUTH_MOUNT = "/etc/promlake-auth"


def load(path):
    return yaml.safe_load(path.read_text())


def variables_of(manifest, pod_name):
    """What Kubernetes gives the first container, without its Secrets."""
    lines = (CLUSTER / "bucket.env").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    fields = {"metadata.name": pod_name, "metadata.namespace": "metrics"}
    for entry in load(manifest)["spec"]["template"]["spec"]["containers"][0].get("env", []):
        if "value" in entry:
            variables[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], entry["value"])
        elif "fieldRef" in entry["valueFrom"]:
            variables[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
    return variables


@pytest.fixture
def mounted(tmp_path):
    """The pods' files of settings, beside the shipped Secret, in which each token is its client's name."""
    (tmp_path / "auth.yaml").write_text((CLUSTER / "auth.yaml").read_text())
    for name in ("cluster", "agents", "grafana"):
        (tmp_path / f"{name}.token").write_text(name)
    for path in (CLUSTER / "writer.yaml", CLUSTER / "query.yaml", DEPLOY / "kubernetes/promlake.yaml"):
        (tmp_path / path.name).write_text(path.read_text().replace(AUTH_MOUNT, str(tmp_path)))
    return tmp_path


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as s3:
        yield s3


def on_loopback(variables, s3, prefix):
    """The same variables, with this machine's addresses."""
    kept = {name: value for name, value in variables.items() if name != "PROMLAKE_ADVERTISE_URL"}
    credentials = {name: value for name, value in s3.client_environment.items() if "KEY" in name}
    # Of a repeated option, the last holds.
    options = f"{variables['PROMLAKE_OBJECT_STORE_OPTIONS']},endpoint={s3.url}"
    bucket = {"PROMLAKE_OBJECT_STORE": s3.bucket_url(prefix), "PROMLAKE_OBJECT_STORE_OPTIONS": options}
    return kept | credentials | bucket


def monitor_config(mounted, writers, query):
    """The shipped one, but quicker, and with addresses on loopback in place of the names in DNS."""
    config = yaml.safe_load((CLUSTER / "monitor.yaml").read_text().replace(AUTH_MOUNT, str(mounted)))
    config["global"]["scrape_interval"] = "1s"
    [job] = config["scrape_configs"]
    assert "promlake-query" in job.pop("dns_sd_configs")[0]["names"]
    job["static_configs"] = [{"targets": [urlsplit(query.url).netloc]}]
    for target in config["remote_write"]:
        url = urlsplit(target["url"])
        target["url"] = writers[url.hostname.removesuffix(".promlake-writer")].url + url.path
        target["queue_config"] = {"batch_send_deadline": "200ms"}
    return config


@pytest.mark.parametrize(
    ("settings", "manifest", "shown"),
    [
        ("promlake.yaml", None, "fleet_rules"),
        (
            "writer.yaml",
            "kubernetes-cluster/writer-patch.yaml",
            "http://pod-0.promlake-writer.metrics.svc:9201",
        ),
        ("query.yaml", "kubernetes-cluster/query-deployment.yaml", "role: query"),
        ("query.yaml", "kubernetes-ray/query-patch.yaml", "ray_address: promlake-ray-head-svc:6379"),
    ],
)
def test_each_pods_settings_pass_check_config(mounted, settings, manifest, shown):
    checked = subprocess.run(
        [sys.executable, "-m", "promlake.server", "check-config", mounted / settings],
        env=variables_of(DEPLOY / manifest, "pod-0") if manifest else {},
        capture_output=True,
        text=True,
    )
    assert (checked.returncode, checked.stderr) == (0, "")
    assert shown in checked.stdout


def test_the_pods_make_a_cluster_that_merges_its_writers_and_alerts_on_a_dead_one(mounted, s3):
    def server(name, settings, manifest, token, *flags):
        variables = on_loopback(variables_of(CLUSTER / manifest, name), s3, "pods")
        headers = {"Authorization": f"Bearer {token}"}
        return Server(mounted / name, "--config", mounted / settings, *flags, env=variables, headers=headers)

    def firing():
        return [
            alert["labels"]["writer"]
            for alert in query.data("/api/v1/alerts")["alerts"]
            if alert["state"] == "firing"
        ]

    [group] = load(CHECKOUT / "rules/fleet/promlake-cluster.yaml")["groups"]
    down = [rule | {"for": "1s"} for rule in group["rules"] if rule["alert"] == "PromlakeWriterDown"]
    quick = group | {"interval": "1s", "query_offset": "0s", "rules": down}
    (mounted / "rules.yaml").write_text(yaml.safe_dump({"groups": [quick]}))
    time_ms, writers = now_ms(), {}
    with ExitStack() as servers:
        for name in ("promlake-writer-0", "promlake-writer-1"):
            writer = writers[name] = servers.enter_context(
                server(name, "writer.yaml", "writer-patch.yaml", "agents")
            )
            series = [({"__name__": "up", "sent_to": name}, [(time_ms, 1)])]
            write(writer.url, series, extra_headers={"Authorization": "Bearer agents"})
        flags = ("--no-fleet-rules", "--rules", mounted / "rules.yaml")
        query = servers.enter_context(
            server("query", "query.yaml", "query-deployment.yaml", "grafana", *flags)
        )
        assert query.query("sum(up)")["result"][0]["value"][1] == "2"

        servers.enter_context(
            PrometheusAgent(mounted / "monitor", config=monitor_config(mounted, writers, query))
        )
        wait_for(lambda: len(query.query("promlake_writer_up")["result"]) == 2)
        writers["promlake-writer-0"].kill()
        assert wait_for(firing) == ["promlake-writer-0"]


def test_the_compose_services_make_a_pair_that_outlives_one_writer(tmp_path, s3):
    services = load(DEPLOY / "compose-cluster.yaml")["services"]
    subprocess.run(
        [require_peer("promtool"), "check", "config", "--agent", DEPLOY / "agent-cluster.yaml"], check=True
    )
    names = [
        urlsplit(target["url"]).hostname for target in load(DEPLOY / "agent-cluster.yaml")["remote_write"]
    ]

    def server(name):
        flags = [
            flag for flag in services[name]["command"][1:] if flag != f"--advertise-url=http://{name}:9201"
        ]
        return Server(tmp_path / name, *flags, env=on_loopback(services[name]["environment"], s3, "compose"))

    time_ms = now_ms()
    with ExitStack() as servers:
        writers = [servers.enter_context(server(name)) for name in names]
        for writer in writers:
            write(writer.url, [({"__name__": "up"}, [(time_ms, 1)])])
        query = servers.enter_context(server("query"))
        writers[0].stop()
        reply = query.get("/api/v1/query", {"query": "count_over_time(up[5m])"}).json()
        assert (reply["data"]["result"][0]["value"][1], reply.get("warnings")) == ("1", None)
