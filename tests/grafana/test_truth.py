"""Each panel's numbers against the simulation's truth, in every form of labels. Each form is a cluster."""

import re
from collections import Counter, defaultdict
from functools import cache
from statistics import mean

import polars as pl
import pytest
import yaml
from pytest import approx

from promlake.common.units import GIB, HOUR_MS, MINUTE_MS, now_ms
from promlake.query import Client
from promlake.rules import gpu_alerts
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.server.demo.label_forms import LABEL_FORMS
from promlake.server.demo.sender import Sender
from tests.grafana.panels import empty, lasts, load, number, shown
from tests.support.console_examples import console_examples
from tests.support.server import Server

END_MS = now_ms() // PERIOD_MS * PERIOD_MS - PERIOD_MS
START_MS = END_MS - 25 * MINUTE_MS
CHANGE_MS = END_MS - 10 * MINUTE_MS
# Before two nodes join, on both sides of the change of form, and at the end.
TIMES_MS = (START_MS + MINUTE_MS, CHANGE_MS, CHANGE_MS + 15_000, END_MS)
CLUSTERS = {name: [name] for name in LABEL_FORMS} | {"changing": list(LABEL_FORMS)}
METRICS = (
    "up|kube_.*|DCGM_.*(GPU_|POWER|SM_|XID|DBE|REMAP|FB_USED|GR_|TENSOR|ENERGY|NVLINK_CRC).*|container_(network_.*_bytes"
    "|memory_work).*|node_(uname|boot|cpu_seconds|memory_Mem|filesystem|(network|disk|infiniband)_.*bytes).*"
    "|node_infiniband_port_errors.*"
)
TENSOR_CORES_PER_PERCENT = 0.0052
SLICES = 8 / 3  # One slice of each GPU of a node, in GPUs.


@pytest.fixture(params=CLUSTERS)
def cluster(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("forms")) as server:
        for name, forms in CLUSTERS.items():
            Sender(f"{server.url}/api/v1/write").send_history(fleet(name, forms), END_MS)
        yield server


def fleet(name="", forms=("stock",)):
    options = {"incidents_ms": END_MS, "forms_change_ms": CHANGE_MS, "metrics": METRICS, "shards": 1}
    return Fleet(16, START_MS, forms=forms, cluster_name=name, exact=True, **options)


@pytest.fixture(scope="module")
def truth():
    """What the last scrape before each time saw."""
    simulated = fleet()
    return {time_ms: simulated.truth(time_ms - 1) for time_ms in TIMES_MS}


def close(expected):
    """The exporter rounds most fields, and reports 98% of a slice's load."""
    return approx(expected, rel=0.025)


def by_team(gpus, amount, combine=sum):
    """`amount` is given each GPU and holder, and leaves them out with None."""
    amounts = defaultdict(list)
    for gpu in gpus:
        for holder in gpu.holders:
            if (value := amount(gpu, holder)) is not None:
                amounts[holder.team].append(value)
    return {team: combine(values) for team, values in amounts.items()}


def shares(gpus, counts=lambda gpu, holder: True):
    return by_team(gpus, lambda gpu, holder: 1 / gpu.shares if counts(gpu, holder) else None)


def used(gpus):
    return by_team(gpus, lambda gpu, holder: gpu.is_readable * holder.percent / 100 / gpu.shares)


@pytest.fixture(scope="module")
def gpu_hours():
    hours, simulated = defaultdict(Counter), fleet()
    for time_ms in range(START_MS, END_MS, PERIOD_MS):
        gpus = simulated.truth(time_ms)
        idle = shares(gpus, lambda _, holder: holder.is_idle)
        for state, teams in {"held": shares(gpus), "used": used(gpus), "held and idle": idle}.items():
            hours[state].update({team: count * PERIOD_MS / HOUR_MS for team, count in teams.items()})
    return hours


@pytest.fixture(scope="module")
def teams_dashboard(server):
    return cache(lambda cluster: load(server, "teams", START_MS, END_MS, cluster=cluster))


def test_teams(teams_dashboard, truth, gpu_hours, cluster):
    options, panels = teams_dashboard(cluster)
    assert empty(panels) == []
    assert sorted(options["team"]) == ["capacity", "foundation", "research", "robotics", "speech", "vision"]
    counts = ["GPUs held", "In use", "Held and idle", "Held by placeholders", "Free, in the whole cluster"]
    # The use of one GPU is unknown. Eight have a busy, an idle and a free slice.
    assert [number(panels[f"stat: {title}"]) for title in counts] == approx(
        [88 + 2 * SLICES, 55 + SLICES, 24 + SLICES, 8, 32 + SLICES]
    )
    for time_ms, gpus in truth.items():
        for title, expected in {
            "GPUs held": approx(shares(gpus)),
            "GPUs used": close(used(gpus)),
            "GPUs held and idle": approx(shares(gpus, lambda _, holder: holder.is_idle)),
            "Placeholder pods": {"capacity": 1},
        }.items():
            assert shown(panels[f"chart: {title}"], "team", at_ms=time_ms) == expected, title
    for state, teams in gpu_hours.items():
        assert shown(panels[f"table: GPU-hours {state}"], "team") == (close if state == "used" else approx)(
            teams
        )

    idle = defaultdict(float)
    for gpu in truth[END_MS]:
        for holder in (holder for holder in gpu.holders if holder.is_idle):
            idle[holder.team, holder.pod, gpu.node] += 1 / gpu.shares
    assert shown(panels["table: Pods with idle GPUs"], "team", "pod_name", "node_name") == approx(idle)
    assert number(panels["stat: Partly scheduled jobs"]) == 1
    assert shown(panels["table: Jobs with only some of their pods scheduled"], "namespace") == {"robotics": 2}
    for title in ("Network received", "Network sent"):
        bytes_per_second = shown(panels[f"chart: {title}"], "namespace")
        assert bytes_per_second["foundation"] == close(4 * 3.8e7 * truth[END_MS][0].percent / 100)


def test_one_teams_gpus(server, truth, cluster):
    """In one form the exporter runs in this team's namespace."""
    _, panels = load(server, "teams", END_MS - MINUTE_MS, END_MS, cluster=cluster, team="research")
    counts = ["GPUs held", "In use", "Held and idle", "Held by placeholders", "Free, in the whole cluster"]
    assert [number(panels[f"stat: {title}"]) for title in counts] == approx(
        [8 + SLICES, 0, 8 + SLICES, 0, 32 + SLICES]
    )
    _, panels = load(server, "fleet-gpus", END_MS - MINUTE_MS, END_MS, cluster=cluster, team="research")
    gpus = [gpu for gpu in truth[END_MS] if "research" in {holder.team for holder in gpu.holders}]
    assert number(panels["stat: GPUs"]) == len(gpus) == 16
    assert number(panels["stat: Power"]) == close(sum(gpu.watts for gpu in gpus))


def test_fleet_gpus(server, truth, cluster):
    _, panels = load(server, "fleet-gpus", START_MS, END_MS, cluster=cluster)
    for time_ms, gpus in truth.items():
        percent = by_team(gpus, lambda gpu, holder: holder.percent if gpu.is_readable else None, mean)
        assert shown(panels["chart: Utilisation by team"], "team", at_ms=time_ms) == close(percent)
        memory = by_team(gpus, lambda _, holder: holder.memory_mib)
        assert shown(panels["chart: GPU memory in use by team"], "team", at_ms=time_ms) == close(memory)
        watts = approx(sum(gpu.watts for gpu in gpus), rel=1e-5)
        assert shown(panels["chart: Power by model"], at_ms=time_ms) == {(): watts}

    celsius = {(gpu.node, str(gpu.index)): gpu.celsius for gpu in gpus}
    held = [holder.percent for gpu in gpus for holder in gpu.holders]
    assert {title: number(result) for title, result in panels.items() if title.startswith("stat")} == {
        "stat: GPUs": 128,
        "stat: Held by pods": approx(88 + 2 * SLICES),
        "stat: Utilisation": close(mean(gpu.percent for gpu in gpus if gpu.is_readable)),
        "stat: Tensor cores active, of held GPUs": close(TENSOR_CORES_PER_PERCENT * mean(held)),
        "stat: Power": watts,
        "stat: Hottest GPU": close(max(celsius.values())),
    }
    assert lasts(panels["chart: Temperature"]) == close([max(celsius.values()), mean(celsius.values())])
    [holder] = gpus[2 * 8 + 6].holders
    stragglers = shown(panels["table: Stragglers"], "job_name", "node_name", "gpu")
    assert stragglers == {(holder.job, "gpu-0002", "6"): close(holder.percent / gpus[0].percent)}
    hottest = shown(panels["table: Hottest GPUs"], "node_name", "gpu", "pod_name")
    assert sorted(hottest.values()) == close(sorted(celsius.values())[-10:])
    assert max(hottest, key=hottest.get) == ("gpu-0002", "6", holder.pod)


def test_gpu_health(server, truth, cluster):
    _, panels = load(server, "gpu-health", START_MS, END_MS, cluster=cluster)
    assert [number(result) for title, result in panels.items() if "stat" in title[:4]] == [3, 1, 1, 0, 1, 1]
    for time_ms, gpus in truth.items():
        codes = {str(gpu.xid): 1 for gpu in gpus if gpu.xid}
        assert shown(panels["chart: GPUs by their latest XID"], "xid", at_ms=time_ms) == codes
    xids = {(gpu.node, str(gpu.index), gpu.holders[0].pod): gpu.xid for gpu in gpus if gpu.xid}
    assert shown(panels["table: XID errors"], "node_name", "gpu", "pod_name") == xids
    for title, expected in {
        "Double-bit ECC errors": {("gpu-0005", "1"): 2},
        "Rows remapped after uncorrectable errors": {("gpu-0005", "1"): 2},
        "Failed row remaps": {("gpu-0012", "0"): 1},
    }.items():
        assert shown(panels[f"table: {title}"], "node_name", "gpu") == expected
    assert lasts(panels["chart: Nodes out of service"]) == [1, 1]
    assert shown(panels["table: Cordoned nodes"], "node") == {"gpu-0012": 1}
    assert list(shown(panels["table: Nodes still tainted for preflight tests"], "node")) == ["gpu-0011"]


@pytest.mark.parametrize("node", ["gpu-0004", "gpu-0013"], ids=["fallen GPU", "MIG"])
def test_one_node(server, truth, cluster, node):
    options, panels = load(server, "node", START_MS, END_MS, cluster=cluster, node=node)
    assert (empty(panels), len(options["instance"])) == ([], 1)
    assert node in options["node"]
    for time_ms, everywhere in truth.items():
        gpus = {str(gpu.index): gpu for gpu in everywhere if gpu.node == node}
        for title, value_of in {
            "Utilisation": lambda gpu: gpu.percent if gpu.is_readable else None,
            "Tensor cores active": lambda gpu: TENSOR_CORES_PER_PERCENT * gpu.percent,
            "Power": lambda gpu: gpu.watts,
            "Temperature": lambda gpu: gpu.celsius,
            "SM clock": lambda gpu: gpu.clock_mhz,
            "GPU memory in use": lambda gpu: sum(holder.memory_mib for holder in gpu.holders),
            "Latest XID": lambda gpu: gpu.xid,
        }.items():
            expected = {index: value_of(gpu) for index, gpu in gpus.items() if value_of(gpu) is not None}
            assert shown(panels[f"chart: {title}"], "gpu", at_ms=time_ms) == close(expected), title

    busy, watts = gpus["0"].percent / 100, gpus["0"].watts
    *stats, uptime_seconds = (number(result) for title, result in panels.items() if title.startswith("stat"))
    assert stats == close([8, 100 * busy, 8 * watts, int(node == "gpu-0004"), 0])
    assert uptime_seconds == 20 * 86400 + int(node[-2:]) * 7919
    for title, expected in {
        "Memory": [(35 + 310 * busy) * GIB, 2015 * GIB],
        "InfiniBand": [8 * 1.1e10 * busy] * 2,
        "Ethernet": [8e4 + 4e7 * busy] * 2,
        "Disks": [4 * 9e7 * busy, 4 * (5e4 + 7e6 * busy)],
        "Filesystems in use": [0.2 + 0.3 * busy] * 2,
    }.items():
        assert lasts(panels[f"chart: {title}"]) == close(expected), title
    assert sum(lasts(panels["chart: Processor cores in use"])) == close(16 * (0.015 + 0.55 * busy))
    pods = {pod for team, pod in shown(panels["table: Pods"], "namespace", "pod") if team != "kube-system"}
    assert pods == ({gpus["0"].holders[0].pod} if node == "gpu-0004" else set())


def test_gpu_alerts_name_the_same_nodes_and_teams_in_every_form(server):
    groups = [group for text in gpu_alerts.files().values() for group in yaml.safe_load(text)["groups"]]
    found = {cluster: defaultdict(list) for cluster in CLUSTERS}
    for rule in (rule for group in groups for rule in group["rules"]):
        for series in server.query(rule["expr"], END_MS / 1000)["result"]:
            names = [series["metric"].get(label) for label in ("node", "gpu", "device", "namespace")]
            found[series["metric"]["cluster"]][rule["alert"]].append(" ".join(filter(None, names)).lower())
    for cluster, alerts in found.items():
        assert {name: sorted(subjects) for name, subjects in alerts.items()} == {
            "GpuFatalXid": ["gpu-0004 3", "gpu-0005 1"],
            "GpuUncorrectableEccErrors": ["gpu-0005 1"],
            "GpuRowRemapFailed": ["gpu-0012 0"],
            "GpuStraggler": ["gpu-0002 6 foundation"],
            "GpuThermalThrottling": ["gpu-0002 6"],
            "GpuNvlinkErrors": ["gpu-0005 2"],
            "InfinibandErrors": ["gpu-0006 mlx5_0"],
            "NodeStuckInPreflight": ["gpu-0011"],
            "GpusHeldIdle": ["research", "research", "robotics", "robotics"],
            "JobPartlyScheduled": ["robotics"],
        }, cluster


def test_the_consoles_map(server, truth):
    def texts(column):
        return [column["values"][code] for code in column["codes"]]

    def state_of(gpu):
        if not gpu.is_readable or gpu.percent > 0:
            return "working" if gpu.is_readable else "unreadable"
        if not gpu.holders:
            return "free"
        return "idle" if any(holder.is_idle for holder in gpu.holders) else "reserved"

    for time_ms, true_gpus in truth.items():
        data = server.data("/api/v1/console/fleet", {"time": time_ms / 1000})
        gpus, nodes = data["gpus"], texts(data["nodes"]["node"])
        holders = list(zip(*(texts(data["holders"][name]) for name in ("team", "job", "pod")), strict=True))
        holdings, expected = iter(data["holdings"]), true_gpus * len(CLUSTERS)
        assert [
            (nodes[node], int(index), data["states"][state], {holders[next(holdings)] for _ in range(count)})
            for node, index, state, count in zip(
                gpus["node"], texts(gpus["index"]), gpus["state"], gpus["holders"], strict=True
            )
        ] == [(gpu.node, gpu.index, state_of(gpu), {one[:3] for one in gpu.holders}) for gpu in expected]
        assert gpus["percent"] == approx([gpu.percent if gpu.is_readable else -1 for gpu in expected], abs=1)
        assert gpus["celsius"] == approx([gpu.celsius for gpu in expected], abs=1)
        assert gpus["watts"] == approx([gpu.watts for gpu in expected], abs=1)


def test_the_consoles_promql_examples(server, truth, cluster):
    def run(title):
        query = server.data("/api/v1/console/examples")[title]
        query = re.sub(r"(DCGM_\w+)(?:{(.*?)})?", rf'\1{{cluster="{cluster}", \2}}', query)
        return server.query(query, END_MS / 1000)["result"]

    def by_first_of(result, *labels):
        return {next(filter(None, key)): value for key, value in shown(result, *labels).items()}

    gpus, nodes = truth[END_MS], ("node", "hostname", "Hostname")
    watts = {gpu.node: sum(other.watts for other in gpus if other.node == gpu.node) for gpu in gpus}
    assert by_first_of(run("Power drawn by each node, in watts"), *nodes) == close(watts)
    assert sorted(lasts(run("The five hottest GPUs"))) == close(sorted(gpu.celsius for gpu in gpus)[-5:])
    if cluster != "changing":  # There a team has a line for each form.
        whole = [gpu for gpu in gpus if gpu.node != "gpu-0013" and gpu.is_readable]
        teams = by_first_of(run("GPU use by team, without MIG"), "exported_namespace", "namespace")
        assert teams == close(by_team(whole, lambda _, holder: holder.percent, mean))


def test_gpu_usage_agrees_with_the_teams_dashboard(server, teams_dashboard, cluster):
    _, panels = teams_dashboard(cluster)
    query = "FROM gpu_usage(epoch_ms(?), epoch_ms(?)) WHERE cluster = ?"
    usage = Client(server.url).sql(query, [START_MS, END_MS, cluster])
    for state, column in {"held": "held", "used": "used", "held and idle": "idle"}.items():
        seconds = (
            usage.filter(pl.col(f"{column}_seconds") > 0).group_by("team").agg(pl.sum(f"{column}_seconds"))
        )
        hours = {team: total / 3600 for team, total in seconds.rows()}
        charted = shown(panels[f"table: GPU-hours {state}"], "team")
        assert hours == approx({team: total for team, total in charted.items() if total}), state

    holders, kwh, simulated = set(), 0, fleet()
    for gpu in (gpu for time_ms in range(START_MS, END_MS, PERIOD_MS) for gpu in simulated.truth(time_ms)):
        holders |= {(gpu.node, str(gpu.index), *holder[:4]) for holder in gpu.holders}
        kwh += gpu.watts * PERIOD_MS / 3.6e9
    names = usage.drop_nulls("pod").select("node", "gpu", "team", "job", "pod", "is_placeholder")
    assert set(names.rows()) == holders
    assert usage["kwh"].sum() == close(kwh)
    assert (usage["held_seconds"] + usage["free_seconds"]).sum() == approx(112 * 25 * 60 + 16 * 20 * 60)


def test_the_consoles_sql_examples_in_all_forms_at_once(server, truth, gpu_hours):
    def run(title):
        return Client(server.url).sql(console_examples("sql_examples.js")[title]).rows()

    for team, *hours in run("GPU-hours by team"):
        expected = [len(CLUSTERS) * teams[team] for teams in gpu_hours.values()]
        assert hours == approx(expected, rel=0.025, abs=0.05), team
    kwh = {job.rsplit("-", 1)[0]: total for _, job, total in run("Energy by job")}
    assert kwh["notebook"] == approx(len(CLUSTERS) * 8 * 25 / 60 * 0.072, abs=0.1)
    assert run("The hottest GPUs of the last hour")[0][:3] == ("gpu-0002", "6", 87)
