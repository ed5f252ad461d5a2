"""The fleet's GPUs: how they are used, and which are unwell."""

from promlake.model.fleet import promql
from promlake.model.fleet.definition import STRAGGLER_RATIO
from promlake.model.fleet.promql import EACH_JOB, NODE, POD, field, presence, utilisation

from .common import CLUSTER, CLUSTER_GPUS, IN_CLUSTER, NO_GPUS, NODES, TEAM, TEAM_GPUS, by_team
from .model import Json, chart, dashboard, stat, table

_GPU_COLUMNS = f"cluster, {NODE}, gpu"


def fleet_gpus() -> Json:
    gpus = TEAM_GPUS
    power, heat = gpus.each(field("DEV_POWER_USAGE"), by="modelName"), gpus.each(field("DEV_GPU_TEMP"))
    tensor_cores = gpus.held(field("PROF_PIPE_TENSOR_ACTIVE"))
    panels = [
        stat("GPUs", f"count({gpus.each(presence, 'group')})"),
        stat("Held by pods", f"sum({gpus.in_gpus(gpus.holdings())}) or {NO_GPUS}"),
        stat("Utilisation", f"avg({gpus.each(utilisation, 'avg')})", "percent"),
        stat("Tensor cores active, of held GPUs", f"avg({tensor_cores})", "percentunit"),
        stat("Power", f"sum({power})", "watt"),
        stat("Hottest GPU", f"max({heat})", "celsius"),
        chart("Utilisation by team", by_team("avg", gpus.held(utilisation)), "percent"),
        chart("Power by model", {"{{modelName}}": f"sum by (modelName) ({power})"}, "watt", stacked=True),
        chart("Temperature", {"hottest": f"max({heat})", "mean": f"avg({heat})"}, "celsius"),
        chart(
            "GPU memory in use by team",
            by_team("sum", gpus.held(field("DEV_FB_USED"))),
            "mbytes",
            stacked=True,
        ),
        table(
            "Stragglers",
            f"bottomk(20, max by ({EACH_JOB}, {NODE}, gpu) ({gpus.stragglers()}))",
            "Of its job's median",
            "percentunit",
            lowest_first=True,
            about=f"GPUs whose use over 5 minutes is under {STRAGGLER_RATIO:.0%} of their job's median.",
        ),
        table(
            "Hottest GPUs",
            f"topk(10, max by ({_GPU_COLUMNS}, {POD}) ({gpus.with_holders(field('DEV_GPU_TEMP'))}))",
            "Temperature",
            "celsius",
        ),
    ]
    return dashboard("fleet-gpus", "Fleet GPUs", [CLUSTER, TEAM], panels)


def gpu_health() -> Json:
    def faulty(name: str, by: str = "") -> str:
        return CLUSTER_GPUS.each(field(f"DEV_{name}", within="{} > 0"), by=by)

    def count(title: str, name: str) -> Json:
        none = f"0 * count({field(f'DEV_{name}')(IN_CLUSTER)})"
        return stat(title, f"count({faulty(name)}) or {none}", alarming=True)

    def worst(name: str) -> str:
        return f"topk(20, {faulty(name)})"

    xids = CLUSTER_GPUS.with_holders(field("DEV_XID_ERRORS", within="{} > 0"), by="err_msg")
    cordoned = f"kube_node_spec_unschedulable{{{IN_CLUSTER}}}"
    preflight = f'kube_node_spec_taint{{{IN_CLUSTER}, key=~".*preflight.*"}}'
    in_preflight = f"count({preflight}) or 0 * {NODES}"
    not_ready = f'kube_node_status_condition{{{IN_CLUSTER}, condition="Ready", status!="true"}}'
    age = f"time() - max by (cluster, node) (kube_node_created{{{IN_CLUSTER}}})"
    panels = [
        # Recent exporters send no series for a GPU that has had none.
        stat("GPUs with an XID", f"count({faulty('XID_ERRORS')}) or {NO_GPUS}", alarming=True),
        count("With double-bit errors", "ECC_DBE_VOL_TOTAL"),
        count("With a failed remap", "ROW_REMAP_FAILURE"),
        stat("Nodes not ready", f"sum({not_ready})", alarming=True),
        stat("Cordoned nodes", f"sum({cordoned})"),
        stat("Nodes in preflight", in_preflight),
        chart(
            "GPUs by their latest XID",
            {"XID {{xid}}": f'count_values("xid", {faulty("XID_ERRORS")})'},
            stacked=True,
        ),
        chart("Nodes out of service", {"cordoned": f"sum({cordoned})", "in preflight": in_preflight}),
        table(
            "XID errors",
            f"topk(20, max by ({_GPU_COLUMNS}, err_msg, {promql.TEAM}, {POD}) ({xids}))",
            "Latest XID",
        ),
        table(
            "Double-bit ECC errors",
            worst("ECC_DBE_VOL_TOTAL"),
            "Errors",
            about="dcgm-exporter has this field only if it is added to its list of counters.",
        ),
        table("Rows remapped after uncorrectable errors", worst("UNCORRECTABLE_REMAPPED_ROWS"), "Rows"),
        table("Failed row remaps", worst("ROW_REMAP_FAILURE"), "Failed", "bool"),
        table("Cordoned nodes", f"topk(50, max by (cluster, node) ({cordoned}) > 0)", "Cordoned", "bool"),
        table(
            "Nodes still tainted for preflight tests",
            f"topk(50, ({age}) and on (cluster, node) {preflight})",
            "Age of the node",
            "s",
            about="Any taint whose key contains `preflight`.",
        ),
    ]
    return dashboard("gpu-health", "GPU health", [CLUSTER], panels)
