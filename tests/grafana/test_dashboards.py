import json

import pytest
import yaml

from benchmarks.dashboards import FOLDER, Dashboard
from grafana.source.dashboards import files
from promlake.common.units import HOUR_MS, now_ms
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.server.demo.own_metrics import scrape_own_metrics
from promlake.server.demo.sender import Sender
from tests.support.server import Server

FLEET_DASHBOARDS = ["fleet-gpus", "gpu-health", "node", "teams", "control-plane"]


def answer(server, read):
    reply = server.get(f"/api/v1/{read.endpoint}", read.parameters)
    assert reply.status_code == 200, f"{read.name}: {reply.text}"
    assert "warnings" not in reply.json(), read.name
    return reply.json()["data"]


def load(server, name, end_ms, **chosen):
    """Each panel's series, having required options for every variable and numbers from every query."""
    dashboard = Dashboard(name, end_ms - HOUR_MS, end_ms)
    options = dashboard.load_variables(lambda read: answer(server, read), chosen)
    assert options and all(options.values()), options
    panels = {}
    for panel, read in dashboard.reads():
        result = answer(server, read)["result"]
        points = [value for series in result for _, value in series.get("values") or [series["value"]]]
        assert any(value != "NaN" for value in points), f"no data for {panel}: {read.name}"
        panels.setdefault(panel, []).extend(result)
    return panels


def rows(series, *labels):
    return sorted(tuple(one["metric"][label] for label in labels) for one in series)


def number(series):
    [only] = series
    return float(only["value"][1])


def test_the_json_is_that_of_the_source():
    stored = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert stored == files(), "run `python -m grafana.source`"
    assert sorted(stored) == sorted(f"{name}.json" for name in [*FLEET_DASHBOARDS, "server"])


def test_dashboards_start_on_the_provisioned_data_source():
    provisioned = yaml.safe_load((FOLDER.parent / "provisioning/datasources/promlake.yaml").read_text())
    [source] = provisioned["datasources"]
    for path in FOLDER.iterdir():
        variable = json.loads(path.read_text())["templating"]["list"][0]
        assert (variable["query"], variable["current"]["value"]) == (source["type"], source["uid"])


def test_fleet_gpus_shows_the_straggler(demo):
    panels = load(demo.server, "fleet-gpus", demo.end_ms)
    assert number(panels["stat: GPUs"]) == 128
    assert rows(panels["table: Stragglers"], "Hostname", "gpu") == [("gpu-0002", "6")]
    assert number(load(demo.server, "fleet-gpus", demo.end_ms, team="foundation")["stat: GPUs"]) == 32


def test_gpu_health_shows_the_faults(demo):
    panels = load(demo.server, "gpu-health", demo.end_ms)
    faulty = [("gpu-0004", "3"), ("gpu-0005", "1"), ("gpu-0006", "5")]
    assert rows(panels["table: XID errors"], "Hostname", "gpu") == faulty
    assert rows(panels["table: Double-bit ECC errors"], "Hostname", "gpu") == [("gpu-0005", "1")]
    assert rows(panels["table: Failed row remaps"], "Hostname") == [("gpu-0012",)]
    assert rows(panels["table: Cordoned nodes"], "node") == [("gpu-0012",)]
    assert rows(panels["table: Nodes still tainted for preflight tests"], "node") == [("gpu-0011",)]
    assert number(panels["stat: Nodes in preflight"]) == 1


def test_one_node_follows_its_variable(demo):
    assert number(load(demo.server, "node", demo.end_ms)["stat: Cordoned"]) == 0
    panels = load(demo.server, "node", demo.end_ms, node="gpu-0012")
    assert number(panels["stat: Cordoned"]) == 1
    assert len(panels["timeseries: Power"]) == 8


def test_teams_shows_the_waste(demo):
    panels = load(demo.server, "teams", demo.end_ms)
    counts = ["GPUs held", "In use", "Held and idle", "Held by placeholders", "Free, in the whole cluster"]
    assert [number(panels[f"stat: {title}"]) for title in counts] == [88, 56, 24, 8, 40]
    assert rows(panels["table: Pods with idle GPUs"], "namespace") == [("research",), *[("robotics",)] * 2]
    waiting = panels["table: Jobs with only some of their pods scheduled"]
    assert (rows(waiting, "namespace"), number(waiting)) == ([("robotics",)], 2)


def test_control_plane_shows_the_overload(demo):
    panels = load(demo.server, "control-plane", demo.end_ms)
    assert 0.05 < number(panels["stat: Requests answered 429"]) < 0.15
    [joined] = panels["timeseries: Nodes that joined in the last 10 minutes"]
    assert {value for _, value in joined["values"]} == {"0", "2"}


def test_the_server_dashboard_shows_a_refused_client(tmp_path):
    end_ms = now_ms()
    with Server(tmp_path, "--max-lookup-series", "10") as server:
        sender, fleet = Sender(f"{server.url}/api/v1/write"), Fleet(1, end_ms - PERIOD_MS)
        for seconds_ago in (50, 35, 20, 5):
            sender.send(fleet.scrape())
            server.query("count(up)")
            assert server.get("/api/v1/series", {"match[]": '{le!=""}'}).status_code == 422
            sender.send([iter([scrape_own_metrics(server.url, end_ms - seconds_ago * 1000)])])
        panels = load(server, "server", end_ms)
    assert number(panels["table: Most refused clients"]) == 4
    assert number(panels["stat: Active series"]) >= fleet.active_series


@pytest.fixture(scope="module")
def larger_fleet(tmp_path_factory):
    end_ms = now_ms() // PERIOD_MS * PERIOD_MS
    with Server(tmp_path_factory.mktemp("larger")) as server:
        Sender(f"{server.url}/api/v1/write").send_history(Fleet(120, end_ms - 60_000), end_ms)
        yield server, end_ms


@pytest.mark.parametrize("name", FLEET_DASHBOARDS)
def test_no_panel_has_a_line_for_each_node(larger_fleet, name):
    server, end_ms = larger_fleet
    assert max(map(len, load(server, name, end_ms).values())) <= 20
