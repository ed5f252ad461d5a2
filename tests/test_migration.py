"""The commands of docs/migration.md, as printed and in order, on the disk of a killed Prometheus.

Three things differ from a reader's run. The servers take free ports, `kubectl` only prints a saved reply,
and the simulated fleet stands for the agent.
"""

import itertools
import os
import re
import shlex
import subprocess
import textwrap
from contextlib import ExitStack

import pytest
import yaml

from promlake.common.units import MINUTE_MS, now_ms
from promlake.server.demo.fleet import SCRAPES_PER_PERIOD, Fleet
from promlake.server.demo.sender import Sender
from tests.grafana.panels import empty, load
from tests.support.forking import run_promlake
from tests.support.peers import Alertmanager, Prometheus
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT, require_peer
from tests.support.server import Server
from tests.support.waiting import wait_for

RECORDED, EXPRESSION = "team:gpu_power:sum", "sum by (exported_namespace) (DCGM_FI_DEV_POWER_USAGE)"
RULES = [{"record": RECORDED, "expr": EXPRESSION}, {"alert": "TeamDrawsPower", "expr": f"{RECORDED} > 0"}]
MANIFEST = {
    "apiVersion": "monitoring.coreos.com/v1",
    "kind": "PrometheusRule",
    "metadata": {"name": "teams", "namespace": "monitoring"},
    "spec": {"groups": [{"name": "teams", "interval": "1m", "rules": RULES}]},
}


def commands():
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/migration.md").read_text(), re.S)
    return [line for block in blocks for line in textwrap.dedent(block).strip().splitlines()]


def install_tools(folder):
    folder.mkdir()
    (folder / "promtool").symlink_to(require_peer("promtool"))
    listed = yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [MANIFEST]})
    (folder / "kubectl").write_text(f"#!/bin/sh\necho {shlex.quote(listed)}\n")
    (folder / "kubectl").chmod(0o755)


def scrapes_until(fleet, end_ms):
    requests = []
    while fleet.now_ms < end_ms:
        requests += itertools.chain(*fleet.scrape(SCRAPES_PER_PERIOD))
    return requests


def send(server, requests):
    Sender(f"{server.url}/api/v1/write").send([iter(requests)])


def record_as_prometheus_would_have(prometheus, start_ms, end_ms):
    matrix = prometheus.query_range(EXPRESSION, start_ms / 1000 + 7, end_ms / 1000, 60)
    samples = [[(int(seconds * 1000), float(value)) for seconds, value in one["values"]] for one in matrix]
    write(
        prometheus.url,
        list(zip([one["metric"] | {"__name__": RECORDED} for one in matrix], samples, strict=True)),
    )


def numbers(result):
    return {
        (frozenset(series["metric"].items()), seconds): float(value)
        for series in result
        for seconds, value in series.get("values") or [series["value"]]
    }


def the_same(result):
    return pytest.approx(numbers(result), rel=1e-9, nan_ok=True)


def test_the_page_leads_from_a_killed_prometheus_to_the_same_numbers(tmp_path, monkeypatch):
    end_ms = now_ms() // MINUTE_MS * MINUTE_MS
    start_ms, killed_ms = end_ms - 30 * MINUTE_MS, end_ms - 10 * MINUTE_MS
    fleet = Fleet(4, start_ms, metrics="DCGM.*|kube_.*|up")
    before = scrapes_until(fleet, killed_ms)
    since = scrapes_until(fleet, end_ms)
    prometheus = Prometheus(tmp_path / "old")
    prometheus.data_directory = tmp_path / "prometheus-db"
    receiver = {"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}
    install_tools(tmp_path / "bin")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    monkeypatch.setenv("TIME", str(killed_ms // 1000))
    monkeypatch.setenv("PROMETHEUS_URL", prometheus.url)
    server, printed = Server(tmp_path / "promlake-data"), []

    with ExitStack() as running:
        alertmanager = running.enter_context(Alertmanager(tmp_path / "alertmanager", config=receiver))
        monkeypatch.setenv("ALERTMANAGER_URL", alertmanager.url)
        running.enter_context(prometheus)
        running.callback(server.stop)
        send(prometheus, before)
        record_as_prometheus_would_have(prometheus, start_ms + 10 * MINUTE_MS, killed_ms)
        prometheus.kill()

        for command in commands():
            program, *arguments = shlex.split(os.path.expandvars(command))
            if arguments[0] == "serve":
                is_first = server.stop() is None
                server.flags = arguments[1:]
                monkeypatch.setenv("PROMLAKE_URL", server.start().url)
                send(server, since if is_first else [])
                continue
            if program == "promtool" and not prometheus.running:
                prometheus.start()
            if program == "promlake":
                run = run_promlake(*arguments)
            else:
                run = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert run.returncode == 0, f"{command}\n{run.stdout}{run.stderr}"
            printed.append(run.stdout)

        assert printed[-1] == printed[-2] and 'exported_namespace="' in printed[-1]
        # Prometheus gets what the agent sent since, so that it can judge the cutover too.
        send(prometheus, since)
        for name in ("teams", "fleet-gpus"):
            (options, panels), (our_options, ours) = (
                load(one, name, start_ms, end_ms) for one in (prometheus, server)
            )
            assert our_options == options and len(empty(panels)) < len(panels) / 2
            for title, result in panels.items():
                assert numbers(ours[title]) == the_same(result), title

        wait_for(lambda: "TeamDrawsPower" in alertmanager.get("/api/v2/alerts").text)
        # Backfilled, then imported, then live: one series for each team, with no gap and no doubling.
        recorded = numbers(server.query(f"{RECORDED}[26m]", end_ms / 1000 - 180)["result"])
        times = sorted({seconds for _, seconds in recorded})
        assert 25 <= len(times) <= 27 and max(b - a for a, b in itertools.pairwise(times)) < 120
        assert recorded == the_same(
            one | {"metric": one["metric"] | {"__name__": RECORDED}}
            for seconds in times
            for one in prometheus.query(EXPRESSION, seconds)
        )
