import json
import re

import pytest
import yaml

from benchmarks.dashboards import FOLDER, Dashboard
from grafana.source.dashboards import files
from promlake.common.units import DAY_MS, HOUR_MS, now_ms
from promlake.server.demo.cluster import node_ip
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.server.demo.own_metrics import scrape_own_metrics
from promlake.server.demo.sender import Sender
from tests.grafana.panels import answer, empty, load, number
from tests.support.server import Server

FLEET_DASHBOARDS = ["fleet-gpus", "gpu-health", "node", "teams", "control-plane"]


def load_all(server, name, end_ms):
    """Each panel's series, having required options for every variable and numbers in every panel."""
    options, panels = load(server, name, end_ms - HOUR_MS, end_ms)
    assert options and all(options.values()), options
    assert empty(panels) == []
    return panels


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


@pytest.mark.parametrize(("days", "bucket_seconds"), [(1, 300), (2, 300), (7, 3600), (14, 3600), (30, 3600)])
def test_charts_of_days_have_steps_and_forms_that_rollups_answer(days, bucket_seconds):
    for path in FOLDER.iterdir():
        dashboard = Dashboard(path.stem, 0, days * DAY_MS)
        dashboard.load_variables(lambda read: ["one"] if read.endpoint != "query" else None)
        for title, read in dashboard.reads():
            if read.endpoint == "query_range":
                step = read.parameters["step"]
                assert step % bucket_seconds == 0, title
                without_strings = re.sub(r'".*?"', "", read.name)
                assert "[" not in re.sub(rf"\brate\(\w+{{[^}}]*}}\[{step + 15}s\]\)", "", without_strings), (
                    title
                )
            else:
                steps = re.findall(rf"\[{days * 86400}s:?(\d*)", read.name)
                assert all(step and int(step) % bucket_seconds == 0 for step in steps), title


def test_a_nodes_panels_select_only_that_node(demo):
    dashboard = Dashboard("node", demo.start_ms, demo.end_ms)
    dashboard.load_variables(lambda read: answer(demo.server, read), {"node": "gpu-0003"})
    selectors = {one for _, read in dashboard.reads() for one in re.findall(r"\w+{[^}]*}", read.name)}
    found = demo.server.post("/api/v1/series", {"match[]": list(selectors)}).json()["data"]
    assert {series.get("node") or series["instance"].partition(":")[0] for series in found} == {
        "gpu-0003",
        node_ip(3),
    }


def test_a_link_to_a_node_keeps_the_cluster_and_the_data_source():
    links = set(re.findall(r'"url": "(.*)"', "".join(files().values())))
    assert links and all(
        "${cluster:queryparam}" in url and "${datasource:queryparam}" in url for url in links
    )


def test_control_plane_shows_the_overload(demo):
    panels = load_all(demo.server, "control-plane", demo.end_ms)
    assert 0.05 < number(panels["stat: Requests answered 429"]) < 0.15
    [joined] = panels["chart: Nodes that joined in the last 10 minutes"]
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
        panels = load_all(server, "server", end_ms)
    assert number(panels["table: Most refused clients"]) == 4
    assert number(panels["stat: Active series"]) >= fleet.active_series


@pytest.fixture(scope="module")
def larger_fleet(tmp_path_factory):
    end_ms = now_ms() // PERIOD_MS * PERIOD_MS
    with Server(tmp_path_factory.mktemp("larger")) as server:
        Sender(f"{server.url}/api/v1/write").send_history(Fleet(32, end_ms - 60_000), end_ms)
        yield server, end_ms


@pytest.mark.parametrize("name", FLEET_DASHBOARDS)
def test_no_panel_has_a_line_for_each_node(larger_fleet, name):
    server, end_ms = larger_fleet
    assert max(map(len, load_all(server, name, end_ms).values())) <= 20
