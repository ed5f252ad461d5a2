from promlake.model.fleet.definition import SLICE_LABEL
from promlake.model.fleet.promql import Gpus, field, named, presence, utilisation

from .common import CLUSTER, IN_CLUSTER, rate
from .model import Json, chart, dashboard, stat, table, variable

_GPUS = Gpus(clusters="$cluster", node="$node")
_HOST = f'{IN_CLUSTER}, instance="$instance"'
_NODE = f'{IN_CLUSTER}, node="$node"'


def node() -> Json:
    def per_gpu(title: str, query: str, unit: str, combine: str = "max") -> Json:
        return chart(title, {"GPU {{gpu}}": f"{combine} by (gpu) ({query})"}, unit)

    def traffic(title: str, pattern: str, directions: tuple[str, str], devices: str = "") -> Json:
        rates = {way: f"sum({rate(pattern.replace('*', way), _HOST + devices)})" for way in directions}
        return chart(title, rates, "Bps")

    variables = [
        CLUSTER,
        variable("node", f"kube_node_info{{{IN_CLUSTER}}}", "node", several=False),
        variable(
            "instance",
            f"node_uname_info{{{IN_CLUSTER}, {named('nodename', '$node')}}}",
            "instance",
            several=False,
            hidden=True,
        ),
    ]
    memory = f"node_memory_MemTotal_bytes{{{_HOST}}}"
    disks = f'{_HOST}, fstype!~"tmpfs|overlay"'
    free, size = (f"node_filesystem_{amount}_bytes{{{disks}}}" for amount in ("avail", "size"))
    containers = f'{_NODE}, container!=""'
    busy_cores = rate("node_cpu_seconds_total", f'{_HOST}, mode!="idle"')
    count, busy = f"count({_GPUS.each(presence, 'group')})", _GPUS.each(utilisation, "avg")
    power, xid = _GPUS.each(field("DEV_POWER_USAGE")), _GPUS.each(field("DEV_XID_ERRORS"))
    panels = [
        stat("GPUs", count),
        stat("GPU utilisation", f"avg({busy})", "percent"),
        stat("GPU power", f"sum({power})", "watt"),
        stat("GPUs with an XID", f"count({xid} > 0) or 0 * {count}", alarming=True),
        stat("Cordoned", f"max(kube_node_spec_unschedulable{{{_NODE}}})", "bool_yes_no", alarming=True),
        stat("Uptime", f"time() - max(node_boot_time_seconds{{{_HOST}}})", "s"),
        per_gpu("Utilisation", busy, "percent"),
        per_gpu("Tensor cores active", _GPUS.each(field("PROF_PIPE_TENSOR_ACTIVE"), "avg"), "percentunit"),
        per_gpu("Power", power, "watt"),
        per_gpu("Temperature", _GPUS.each(field("DEV_GPU_TEMP")), "celsius"),
        per_gpu("SM clock", _GPUS.each(field("DEV_SM_CLOCK")), "suffix: MHz"),
        per_gpu("GPU memory in use", _GPUS.each(field("DEV_FB_USED"), by=SLICE_LABEL), "mbytes", "sum"),
        per_gpu("Latest XID", f"{xid} or 0 * {_GPUS.each(presence, 'group')}", "none"),
        chart("Processor cores in use", {"{{mode}}": f"sum by (mode) ({busy_cores})"}, stacked=True),
        chart(
            "Memory",
            {"in use": f"{memory} - node_memory_MemAvailable_bytes{{{_HOST}}}", "total": memory},
            "bytes",
        ),
        traffic("InfiniBand", "node_infiniband_port_data_*_bytes_total", ("received", "transmitted")),
        traffic("Ethernet", "node_network_*_bytes_total", ("receive", "transmit"), ', device=~"(eth|en).*"'),
        traffic("Disks", "node_disk_*_bytes_total", ("read", "written")),
        chart(
            "Filesystems in use",
            {"{{mountpoint}}": f"1 - {free} / {size}"},
            "percentunit",
        ),
        table(
            "Pods",
            f"topk(20, sum by (namespace, pod) (container_memory_working_set_bytes{{{containers}}}))",
            "Memory",
            "bytes",
        ),
    ]
    return dashboard("node", "One node", variables, panels)
