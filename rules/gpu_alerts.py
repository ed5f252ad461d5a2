"""Writes the shipped alerts that need the fleet's definition: `python -m promlake.rules.gpu_alerts`."""

import re
from typing import Any

import yaml

from promlake.model.fleet import definition
from promlake.model.fleet.promql import (
    EACH_POD,
    JOB,
    NODE,
    POD,
    TEAM,
    Gpus,
    copied,
    field,
    peak_utilisation,
    selector,
    with_node,
)
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import pretty

from .files import FLEET_FOLDER

Yaml = dict[str, Any]

_HEADER = "# Written by `python -m promlake.rules.gpu_alerts`. A copy of your own can be edited freely.\n"
_GPU = ", ".join([definition.CLUSTER_LABEL, "node", *definition.CARD_LABELS])
# Without the pod's labels, so that an alert stays the same one when its pod is evicted.
_GPU_AS_SENT = ", ".join([definition.CLUSTER_LABEL, *definition.NODE_LABELS, *definition.CARD_LABELS])
# ALERTS has the node in lower case, which the exporter may not.
_CARD = ", ".join([definition.CLUSTER_LABEL, *definition.CARD_LABELS])
_NODE_IN_LOWER_CASE = "{{ $labels.node | toLower }}"

_FATAL_XIDS = "|".join(map(str, definition.FATAL_XIDS))
# A row's remapping awaits a reset, or has failed.
_REMAPPING_XIDS = "63|64"
# Many single-bit errors, and a contained memory error. The GPU recovers from these, but goes on showing them.
_PASSING_XIDS = "92|94"


def files() -> dict[str, str]:
    groups = {
        "gpu-faults.yaml": [
            _group("gpu-faults", "30s", _xids() + _memory_faults(), node=_NODE_IN_LOWER_CASE)
        ],
        "gpu-slowdowns.yaml": [_group("gpu-slowdowns", "1m", _slowdowns(), node=_NODE_IN_LOWER_CASE)],
        "scheduling.yaml": [_group("gpu-scheduling", "1m", _scheduling())],
    }
    return {
        name: _HEADER + yaml.dump({"groups": some}, Dumper=_Dumper, sort_keys=False, width=200)
        for name, some in groups.items()
    }


def _per_gpu(name: str, *matchers: str, within: str = "{}", by: str = _GPU_AS_SENT) -> str:
    return f"max by ({by}) ({with_node(field(f'DEV_{name}', *matchers, within=within)(), 'node')})"


def _xid_values(codes: str) -> str:
    """For older exporters, which have the code only as the value."""
    series = field("DEV_XID_ERRORS", 'err_code=""')()
    matching = " or ".join(f"{series} == {code}" for code in codes.split("|"))
    return f'count_values by ({_GPU_AS_SENT}) ("err_code", {with_node(matching, "node")})'


def _xids() -> list[Yaml]:
    def shown(codes: str, within: str = "max_over_time({}[1m]) > 0", by: str = _GPU_AS_SENT) -> str:
        return _per_gpu("XID_ERRORS", f'err_code=~"{codes}"', within=within, by=f"{by}, err_code")

    # A reset restarts the exporter, which forgets the code. Until then a harmless one may take its place,
    # or the GPU may report nothing at all.
    def some_xid(within: str) -> str:
        return _per_gpu("XID_ERRORS", 'err_code!="0"', within=within, by=_GPU)

    silent = f"{some_xid('max_over_time({}[1h]) > 0')} unless {_per_gpu('GPU_TEMP', by=_GPU)}"
    not_reset = f"({some_xid('{} > 0')} or ({silent}))"

    def until_reset(alert: str, codes: str) -> str:
        before = f'max by ({_GPU_AS_SENT}, err_code) (ALERTS{{alertname="{alert}", err_code=~"{codes}"}})'
        now = f"({shown(codes)} or {_xid_values(codes)})"
        return f"{now} or on ({_CARD}, err_code) ({before} and on ({_CARD}) {not_reset})"

    lately = shown(_PASSING_XIDS, "max_over_time({}[1h]) > 0")
    earlier = shown(_PASSING_XIDS, "max_over_time({}[15m] offset 1h) > 0", _GPU)
    for_an_hour = f"({lately} unless on ({_GPU}, err_code) {earlier}) and on ({_GPU}) {not_reset}"
    summary = "GPU {{ $labels.gpu }} reported XID {{ $labels.err_code }}."
    return [
        _alert(
            "GpuFatalXid",
            until_reset("GpuFatalXid", _FATAL_XIDS),
            summary,
            "Evict the node's pods, then reset the GPU or reboot the node.",
            severity="critical",
            remediation="evict",
        ),
        _alert(
            "GpuMemoryXid",
            f"{until_reset('GpuMemoryXid', _REMAPPING_XIDS)} or ({for_an_hour})",
            summary,
            "Reset the GPU once its work has finished.",
            severity="warning",
            remediation="cordon",
        ),
    ]


def _memory_faults() -> list[Yaml]:
    # Not increase(): the series starts anew with each pod. The second offset is for a GPU that is new.
    rows = "UNCORRECTABLE_REMAPPED_ROWS"
    before = " or ".join(_per_gpu(rows, within=f"{{}} offset {age}", by=_GPU) for age in ("1h", "5m"))
    alerts = [
        _alert(
            "GpuUncorrectableEccErrors",
            _per_gpu("ECC_DBE_VOL_TOTAL", within="{} > 0"),
            "GPU {{ $labels.gpu }} has had {{ $value }} double-bit memory errors since its last reset.",
            "Its results may be wrong. Evict the node's pods, then reset the GPU.",
            severity="critical",
            remediation="evict",
        ),
        _alert(
            "GpuRowsRemapped",
            f"{_per_gpu(rows, within='{} > 0')} - on ({_GPU}) group_left () ({before}) > 0",
            "GPU {{ $labels.gpu }} remapped {{ $value }} rows after uncorrectable errors in the last hour.",
            "The remapping takes effect at the GPU's next reset.",
            severity="warning",
            remediation="cordon",
        ),
        _alert(
            "GpuRowRemapFailed",
            _per_gpu("ROW_REMAP_FAILURE", within="{} > 0"),
            "GPU {{ $labels.gpu }} could not remap a faulty row.",
            "Run the vendor's field diagnostics; the GPU probably needs replacing.",
            severity="critical",
            remediation="cordon",
        ),
    ]
    return [alert | {"keep_firing_for": "5m"} for alert in alerts]


def _slowdowns() -> list[Yaml]:
    def rising(metric: str) -> str:
        return _per_gpu(metric.removeprefix("DCGM_FI_DEV_"), within="rate({}[5m]) > 0", by=_GPU)

    straggling = copied(Gpus().stragglers(), node=NODE, namespace=TEAM, owner_name=JOB)
    # The counter of thermal violations is off by default, so a hot GPU with a slow clock counts too.
    clock, model = field("DEV_SM_CLOCK")(), f"{definition.CLUSTER_LABEL}, {definition.MODEL_LABEL}"
    slow = with_node(f"{clock} < on ({model}) group_left () (0.7 * max by ({model}) ({clock}))", "node")
    hot = _per_gpu("GPU_TEMP", within=f"{{}} >= {definition.HOT_CELSIUS}", by=_GPU)
    ports = "cluster, instance, device, port"
    link_errors = " or ".join(f"rate({metric}[5m]) > 0" for metric in definition.INFINIBAND_ERRORS)
    nodes = copied("topk by (cluster, instance) (1, node_uname_info)", node="nodename")
    return [
        _alert(
            "GpuStraggler",
            f"min by ({_GPU}, namespace, owner_name) ({straggling})",
            "GPU {{ $labels.gpu }} does {{ $value | humanizePercentage }} of the work of the others"
            " in {{ $labels.namespace }}/{{ $labels.owner_name }}.",
            "The whole job may be waiting for it. Check its clock, temperature and links.",
            f"{definition.STRAGGLER_MINUTES}m",
            severity="warning",
        ),
        _alert(
            "GpuThermalThrottling",
            f"({hot} and on ({_GPU}) {slow}) or {rising('DCGM_FI_DEV_THERMAL_VIOLATION')}",
            "GPU {{ $labels.gpu }} has been slowed by heat for 10 minutes.",
            "Check the node's fans and the temperature of its air or coolant.",
            "10m",
            severity="warning",
        ),
        _alert(
            "GpuNvlinkErrors",
            " or ".join(map(rising, definition.NVLINK_ERRORS)),
            "GPU {{ $labels.gpu }} has had NVLink errors for 10 minutes.",
            "Reset it once its work has finished, and reseat it if they return.",
            "10m",
            severity="warning",
        ),
        _alert(
            "InfinibandErrors",
            f"max by ({ports}) ({link_errors}) * on (cluster, instance) group_left (node) {nodes}",
            "Port {{ $labels.port }} of {{ $labels.device }} has had errors for 10 minutes.",
            "Check its cable and transceivers.",
            "10m",
            severity="warning",
        ),
    ]


def _scheduling() -> list[Yaml]:
    gpus = Gpus()
    unused = f"max by ({EACH_POD}) ({gpus.held(peak_utilisation('2m'))}) == 0"
    idle = copied(f"{unused} unless on ({EACH_POD}) {gpus.placeholders()}", namespace=TEAM, pod=POD)
    pod, job = "cluster, namespace, pod", f"cluster, namespace, {definition.JOB_LABEL}"
    owners = selector(definition.OWNERS, 'owner_kind=~".*Job|StatefulSet"')
    waiting = f'{owners} and on ({pod}) kube_pod_status_scheduled{{condition="false"}} == 1'
    holding = (
        f'{owners} and on ({pod}) kube_pod_container_resource_requests{{resource=~"nvidia_com_.+", node!=""}}'
        f' and on ({pod}) kube_pod_status_phase{{phase=~"Pending|Running"}} == 1'
    )
    return [
        _alert(
            "NodeStuckInPreflight",
            'max by (cluster, node) (kube_node_spec_taint{key=~".*preflight.*"})',
            "{{ $labels.node }} has been tainted for preflight tests for over 30 minutes.",
            "Its tests have failed or hung, and nothing can be scheduled on it.",
            "30m",
            severity="warning",
        ),
        _alert(
            "GpusHeldIdle",
            f"max by ({pod}) ({idle})",
            "{{ $labels.namespace }}/{{ $labels.pod }} has used none of its GPUs for over 30 minutes.",
            "Ask its owner whether the GPUs can be released.",
            "30m",
            severity="info",
        ),
        _alert(
            "JobPartlyScheduled",
            f"count by ({job}) ({waiting}) and on ({job}) ({holding})",
            "{{ $labels.namespace }}/{{ $labels.owner_name }} holds GPUs"
            " while {{ $value }} of its pods wait.",
            "If it needs all its pods to start, it wastes those GPUs and may deadlock with another job.",
            "15m",
            severity="warning",
        ),
    ]


def _alert(name: str, query: str, summary: str, advice: str, lasting: str = "", **labels: str) -> Yaml:
    with_strings_on_one_line = re.sub(r',\n +(?=")', ", ", pretty(parse(query)))
    return {
        "alert": name,
        "expr": with_strings_on_one_line + "\n",
        **({"for": lasting} if lasting else {}),
        "labels": labels,
        "annotations": {"summary": summary, "description": advice},
    }


def _group(name: str, interval: str, rules: list[Yaml], **labels: str) -> Yaml:
    return {"name": name, "interval": interval, **({"labels": labels} if labels else {}), "rules": rules}


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


if __name__ == "__main__":
    for file_name, text in files().items():
        (FLEET_FOLDER / file_name).write_text(text)
