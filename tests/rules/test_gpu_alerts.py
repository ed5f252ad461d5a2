"""Alerts about one GPU, through the states that its exporter can show."""

import pytest
import yaml

from promlake.rules import gpu_alerts
from promlake.rules.files import FLEET_FOLDER
from tests.rules.rig import Rig, group
from tests.support.remote_write import STALE

STOCK = {"Hostname": "worker-7", "namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x1"}
STEP_MINUTES = 4


def test_the_shipped_files_are_those_of_the_definition():
    files = gpu_alerts.files()
    shipped = {name: (FLEET_FOLDER / name).read_text() for name in files}
    assert shipped == files, "run `python -m promlake.rules.gpu_alerts`"


def rig_with(directory, alert):
    [faults] = yaml.safe_load((FLEET_FOLDER / "gpu-faults.yaml").read_text())["groups"]
    [rule] = (rule for rule in faults["rules"] if rule["alert"] == alert)
    return Rig(directory, group(rule, interval=f"{STEP_MINUTES}m", labels=faults["labels"]))


class Exporter:
    """Is scraped before each evaluation, with stale markers for the series that have gone."""

    def __init__(self, rig, labels=STOCK):
        self.rig, self.labels, self.sent = rig, labels, {}
        rig.now_ms = rig.manager.groups[0].next_ms

    def show(self, minutes, xid=None, answers=True, **more_labels):
        """The remedies that are asked for at each step."""
        gpu, asked = self.labels | {"gpu": "0", "UUID": "GPU-a"} | more_labels, []
        values = {frozenset((gpu | {"__name__": "DCGM_FI_DEV_GPU_TEMP"}).items()): 40} if answers else {}
        if xid is not None:
            error = {"__name__": "DCGM_FI_DEV_XID_ERRORS", "err_code": str(xid)}
            values[frozenset((error | gpu).items())] = xid

        def scrape():
            samples, self.sent = dict.fromkeys(self.sent, STALE) | values, values
            self.rig.write(
                [(dict(key), [(self.rig.now_ms - 40_000, value)]) for key, value in samples.items()]
            )

        for _ in range(minutes // STEP_MINUTES):
            self.rig.run(STEP_MINUTES, scrape, 60 * STEP_MINUTES)
            labels = [alert["labels"] for alert in self.rig.alerts()]
            asked.append(" ".join(f"{one['remediation']} {one['node']}" for one in labels))
        return asked


@pytest.mark.parametrize(
    ("labels", "healthy"),
    [
        (STOCK, None),
        ({"hostname": "WORKER-7"}, 0),
        ({"Hostname": "exporter-pod-x1", "node": "worker-7"}, None),
        (STOCK | {"err_code": ""}, 0),
    ],
)
def test_a_fatal_xid_holds_until_the_gpu_is_reset(tmp_path, labels, healthy):
    with rig_with(tmp_path, "GpuFatalXid") as rig:
        exporter = Exporter(rig, labels)
        asked = exporter.show(4, 95, exported_pod="train-0") + exporter.show(20, 45)
        assert asked + exporter.show(8, answers=False) == ["evict worker-7"] * 8
        assert exporter.show(4, healthy) + exporter.show(4, 45) == ["", ""]


def test_a_contained_error_asks_for_a_cordon_for_an_hour(tmp_path):
    with rig_with(tmp_path, "GpuMemoryXid") as rig:
        exporter = Exporter(rig)
        asked = exporter.show(32, 94, exported_pod="train-0") + exporter.show(40, 94)
    assert asked == ["cordon worker-7"] * 15 + [""] * 3


def test_a_gpu_that_never_returns_is_forgotten_after_an_hour(tmp_path):
    with rig_with(tmp_path, "GpuFatalXid") as rig:
        exporter = Exporter(rig)
        asked = exporter.show(4, 79) + exporter.show(64, answers=False)
    assert asked == ["evict worker-7"] * 15 + [""] * 2
