"""The shipped rules, run over the demo's incidents as they would have run live."""

import subprocess
from collections import defaultdict
from itertools import pairwise

import pytest
import yaml

from promlake.common.units import MINUTE_MS
from promlake.rules.files import FLEET_FOLDER, load_rules
from promlake.rules.settings import RuleSettings
from tests.rules.rig import START_MS, Rig
from tests.storage.bucket.support import Cluster
from tests.support.requirements import require_peer

# To save time, each group starts only early enough to show that it is quiet before its incidents.
MINUTES = {
    "gpu-scheduling": 47,
    "gpu-slowdowns": 47,
    "control-plane": 33,
    "gpu-faults": 17,
    "promlake-heartbeat": 17,
    "promlake-health": 2,
    "promlake-cluster": 2,
}


@pytest.fixture(scope="module")
def rig(demo_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    demo_data.copy_to(directory / "data")
    files = [yaml.safe_load(path.read_text()) for path in FLEET_FOLDER.glob("*.yaml")]
    groups = {group["name"]: group for file in files for group in file["groups"]}
    groups["gpu-slowdowns"]["interval"] = "5m"
    starts = sorted(set(MINUTES.values()), reverse=True)
    with Rig(directory, start_ms=demo_data.end_ms - starts[0] * MINUTE_MS) as rig:
        for start, end in pairwise([*starts, 0]):
            rig.reload(*(group for name, group in groups.items() if MINUTES[name] >= start))
            rig.run(start - end, step_seconds=60)
        yield rig


@pytest.fixture(scope="module")
def fired(rig):
    """By name, the labels of each alert that ever fired, and how many minutes before the end it began."""
    alerts = defaultdict(list)
    for series in rig.query('ALERTS{alertstate="firing"}[2h]'):
        minutes = (rig.now_ms - series.floats[0][0]) / MINUTE_MS
        alerts[series.labels["alertname"]].append(series.labels | {"minutes": minutes})
    return alerts


def shipped_rules():
    return [rule for group in load_rules(RuleSettings(fleet_rules=True)) for rule in group.rules]


def test_promtool_accepts_them():
    command = [require_peer("promtool"), "check", "rules", "--lint-fatal", *FLEET_FOLDER.glob("*.yaml")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 0 and run.stdout.count("SUCCESS") == 6, run.stdout + run.stderr


def test_every_rule_and_template_runs(rig):
    assert {rule.state.health for group in rig.manager.groups for rule in group.rules} == {"ok"}
    assert not [alert for alert in rig.alerts() if "<error" in str(alert)]


def test_gpu_faults_name_the_node_and_the_remedy_within_a_minute(fired):
    faults = [
        (name, alert["node"], alert["gpu"], alert["remediation"], min(int(alert["minutes"] + 1), 16))
        for name, alerts in fired.items()
        for alert in alerts
        if "remediation" in alert
    ]
    assert sorted(faults) == [
        ("GpuFatalXid", "gpu-0004", "3", "evict", 15),
        ("GpuFatalXid", "gpu-0005", "1", "evict", 10),
        ("GpuRowRemapFailed", "gpu-0012", "0", "cordon", 16),  # From the start.
        ("GpuRowsRemapped", "gpu-0005", "1", "cordon", 10),
        ("GpuUncorrectableEccErrors", "gpu-0005", "1", "evict", 10),
    ]


def test_only_stuck_and_idle_work_is_reported(fired):
    assert [alert["node"] for alert in fired["NodeStuckInPreflight"]] == ["gpu-0011"]
    assert sorted(alert["namespace"] for alert in fired["GpusHeldIdle"]) == [
        "research",
        "research",
        "robotics",
        "robotics",
    ]
    [job] = fired["JobPartlyScheduled"]
    assert job["owner_name"].startswith("rl-sweep") and 28 < job["minutes"] < 31


@pytest.mark.parametrize("name", ["Throttling", "Slow", "WatchOverload", "WatchersSurge"])
def test_api_server_alerts_fire_only_once_the_overload_has_begun(fired, name):
    assert fired[f"ApiServer{name}"] and all(alert["minutes"] < 20 for alert in fired[f"ApiServer{name}"])


def test_slowdowns_are_reported_once_they_have_lasted(fired):
    for name, node, minutes_ago in [
        ("GpuStraggler", "gpu-0002", 40 - 2.5 - 15),  # Its median takes half its window to fall.
        ("GpuThermalThrottling", "gpu-0002", 40 - 10),
        ("GpuNvlinkErrors", "gpu-0005", 30 - 10),
        ("InfinibandErrors", "gpu-0006", 25 - 10),
        ("SchedulerBacklog", None, 20 - 10),
    ]:
        [alert] = fired[name]
        assert alert.get("node") == node and minutes_ago - 6 < alert["minutes"] <= minutes_ago, name
    assert max(alert["minutes"] for alert in fired["EtcdSlowFsync"]) < 20 - 10
    assert not [name for name in fired if name.endswith(("Down", "Leader", "Flapping", "Quota"))]


def test_an_etcd_with_a_slow_disk_keeps_losing_its_leader(tmp_path):
    with Rig(tmp_path) as rig:
        for job, slow_fsyncs, elections in [("sick", 20, 0.4), ("healthy", 2, 0.1)]:
            buckets = {"0.064": 1000 - slow_fsyncs, "0.512": 1000, "+Inf": 1000}
            fsyncs = {"__name__": "etcd_disk_wal_fsync_duration_seconds_bucket"}
            rates = [(fsyncs | {"le": le}, count) for le, count in buckets.items()]
            for labels, each_minute in [
                *rates,
                ({"__name__": "etcd_server_leader_changes_seen_total"}, elections),
            ]:
                samples = [(START_MS + (n - 20) * MINUTE_MS, int(n * each_minute)) for n in range(21)]
                rig.write([(labels | {"job": job}, samples)])
        rules = {rule.name: rule.query for rule in shipped_rules()}
        for name in ("EtcdSlowFsync", "EtcdLeaderFlapping"):
            assert [series.labels["job"] for series in rig.query(rules[name])] == ["sick"], name


def test_the_watchdog_always_fires(fired):
    assert fired["Watchdog"][0]["minutes"] > MINUTES["promlake-heartbeat"] - 1


def test_health_rules_read_only_metrics_that_a_server_exports(tmp_path):
    read = {selector.metric_name for rule in shipped_rules() for selector in rule.selectors}
    own = {name for name in read if name.startswith("promlake_")}
    with Cluster(tmp_path) as cluster:
        servers = cluster.writer("a", "--fleet-rules"), cluster.query_node()
        metrics = "".join(server.get("/metrics").text for server in servers)
    assert len(own) > 8 and [name for name in own if f"# TYPE {name} " not in metrics] == []


# A metric, its labels, and its first value and growth each minute on a sick server and on a healthy one.
HEALTH = [
    ("sender_lag_seconds", {}, [(300, 0), (4, 0)]),
    ("active_series_limit_ratio", {"limit": "max_active_series"}, [(0.9, 0), (0.3, 0)]),
    ("storage_bytes", {}, [(95, 0), (95, 0)]),
    ("storage_limit_bytes", {}, [(100, 0), (0, 0)]),
    ("storage_full_in_seconds", {}, [(7200, -60), (float("inf"), 0)]),
    ("storage_room_bytes", {}, [(1e9, -1e7), (1e12, -1e7)]),
    ("storage_damaged_files", {}, [(1, 0), (0, 0)]),
    ("background_task_failures_total", {"task": "flush"}, [(0, 1), (3, 0)]),
    ("compaction_backlog_rows", {}, [(1e6, 1e6), (0, 0)]),
    ("ingest_refused_total", {"reason": "limit"}, [(0, 60), (9, 0)]),
    ("ingest_requests_total", {"outcome": "retry_later"}, [(0, 50), (0, 1)]),
    ("ingest_requests_total", {"outcome": "stored"}, [(0, 100), (0, 100)]),
    ("reads_total", {"kind": "query", "outcome": "overloaded"}, [(0, 50), (0, 1)]),
    ("reads_total", {"kind": "query", "outcome": "served"}, [(0, 100), (0, 100)]),
    ("rule_evaluation_failures_total", {"rule_group": "g"}, [(0, 1), (2, 0)]),
    ("rule_group_missed_intervals_total", {"rule_group": "g"}, [(0, 1), (2, 0)]),
    ("notifications_errors_total", {"alertmanager": "a"}, [(0, 1), (2, 0)]),
    ("config_last_reload_successful", {}, [(0, 0), (1, 0)]),
    ("object_store_up", {}, [(0, 0), (1, 0)]),
    ("object_store_refused_objects_total", {}, [(0, 1), (2, 0)]),
    ("upload_backlog_bytes", {}, [(1e9, 1e7), (0, 0)]),
    ("writer_id_lost", {}, [(1, 0), (0, 0)]),
    ("writer_up", {"writer": "a"}, [(0, 0), (1, 0)]),
]


def test_each_health_rule_fires_on_a_sick_server_and_not_on_a_healthy_one(tmp_path):
    with Rig(tmp_path) as rig:
        for name, labels, growths in HEALTH:
            for instance, (first, each_minute) in zip(("sick", "healthy"), growths, strict=True):
                samples = [
                    (START_MS - age * MINUTE_MS, first + (20 - age) * each_minute)
                    for age in range(20, -1, -1)
                ]
                rig.write([({"__name__": f"promlake_{name}", "instance": instance, **labels}, samples)])
        for rule in shipped_rules():
            if rule.name.startswith("Promlake") and rule.name != "PromlakeSendersSilent":
                assert [series.labels["instance"] for series in rig.query(rule.query)] == ["sick"], rule.name


def test_newer_exporters_and_the_prometheus_operator_spell_labels_differently(tmp_path):
    exporter = {"hostname": "n1", "namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x"}
    held = {"exported_namespace": "team", "exported_pod": "train-0"}
    with Rig(tmp_path, fleet_rules=True) as rig:
        rig.write(
            [
                (
                    {"__name__": "DCGM_FI_DEV_XID_ERRORS", "gpu": "0", "err_code": "94"} | exporter,
                    [(START_MS, 94)],
                ),
                ({"__name__": "DCGM_FI_DEV_GPU_UTIL", "gpu": "0"} | exporter | held, [(START_MS, 0)]),
                ({"__name__": "DCGM_FI_DEV_GPU_UTIL", "gpu": "1"} | exporter, [(START_MS, 0)]),
            ]
        )
        rig.run(1.5, step_seconds=90)
        xid, _, idle = (alert["labels"] for alert in rig.alerts())
    assert (xid["alertname"], xid["node"], xid["remediation"]) == ("GpuMemoryXid", "n1", "cordon")
    assert (idle["alertname"], idle["namespace"], idle["pod"]) == ("GpusHeldIdle", "team", "train-0")


def test_a_new_server_reports_a_remapped_row_and_then_the_loss_of_every_sender(tmp_path):
    def scrape():
        rows = float(rig.now_ms > START_MS + 7 * MINUTE_MS)
        gpu = {"__name__": "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", "Hostname": "n1"}
        lag = {"__name__": "promlake_sender_lag_seconds", "Hostname": "n1"}
        rig.write([(gpu, [(rig.now_ms, rows)]), (lag, [(rig.now_ms, 0)])])

    def firing():
        return {name for name, state in rig.states() if state == "firing"}

    with Rig(tmp_path, fleet_rules=True) as rig:
        rig.run(9, scrape, step_seconds=30)
        assert firing() == {"GpuRowsRemapped", "Watchdog"}
        rig.run(5.5, step_seconds=30)
        assert rig.unsettled_seconds("gpu-faults") > 200
        assert firing() == {"GpuRowsRemapped", "PromlakeSendersSilent", "Watchdog"}
