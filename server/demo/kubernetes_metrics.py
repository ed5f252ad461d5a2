"""The kubelet, cAdvisor, kube-state-metrics, the API server, the scheduler and etcd."""

from promlake.common.units import GIB, MIB

from .dcgm_metrics import GPUS_PER_NODE
from .exporter import ONE, ZERO, Exporter, counter, follows, gauge
from .node_metrics import MEMORY_BYTES, PROCESSORS

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_FAST_REQUEST_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_REQUEST_SECONDS = (*_FAST_REQUEST_SECONDS, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 30, 60)
_POD = {"namespace": "$namespace", "pod": "$pod", "uid": "$pod_uid"}
_RESOURCES = [
    ("cpu", "core", PROCESSORS),
    ("memory", "byte", MEMORY_BYTES),
    ("nvidia_com_gpu", "integer", GPUS_PER_NODE),
]


def _kubelet_target(path: str) -> dict[str, str]:
    return {"instance": "$kubelet_address", "node": "$node", "metrics_path": path}


def _add_process(exporter: Exporter, cores: float, memory_bytes: float, signal: str, growth: float) -> None:
    """A Go program, whose use of resources rises by `growth` times as `signal` goes to 1."""
    usage = {
        "process_cpu_seconds_total": counter(cores, cores * growth, signal, step=0.01),
        "process_resident_memory_bytes": gauge(
            memory_bytes, memory_bytes * growth, signal, noise=0.01, spread=0.03, step=4096
        ),
        "go_goroutines": gauge(cores * 4000, cores * 4000 * growth, signal, noise=0.005),
    }
    exporter.add_all("*", usage)


def kubelet() -> Exporter:
    exporter = Exporter("kubelet", _kubelet_target("/metrics"))
    runtime_bounds = [round(0.005 * 2.5**power, 9) for power in range(14)]
    operations = {"list_containers": 1.5, "list_podsandbox": 1.5, "container_status": 0.02, "version": 0.2}
    operations |= {"exec_sync": 0.1, "create_container": 2e-4, "start_container": 2e-4, "pull_image": 4e-5}
    for operation, per_second in operations.items():
        median = 0.003 if per_second > 0.1 else 40 if operation == "pull_image" else 0.06
        labels = {"operation_type": operation}
        name = "kubelet_runtime_operations_duration_seconds"
        exporter.add_histogram(name, runtime_bounds, median, per_second, labels)
    exporter.add_histogram("kubelet_pleg_relist_duration_seconds", _SECONDS, 0.006, 1)
    changes = {"operation_type": ["create", "update"]}
    exporter.add_histogram("kubelet_cgroup_manager_duration_seconds", _SECONDS, 0.02, 0.002, changes)
    for verb, per_second in [("GET", 0.05), ("PUT", 0.1), ("PATCH", 0.004), ("POST", 0.002)]:
        labels = {"verb": verb, "host": "10.96.0.1:443"}
        name = "rest_client_request_duration_seconds"
        exporter.add_histogram(name, _SECONDS, 0.012, per_second, labels, "overload")
    exporter.add("kubelet_running_pods", gauge(3, 1, "has_pod"))
    _add_process(exporter, 0.06, 130 * MIB, "load", 0.2)
    exporter.add_scrape_report(0.03)
    return exporter


def cadvisor() -> Exporter:
    exporter = Exporter("kubelet", _kubelet_target("/metrics/cadvisor"), own_timestamps=True)
    workload = {"namespace": "$namespace", "pod": "$pod", "container": "$container", "image": "$image"}
    _add_container(exporter, workload | {"id": "$cgroup", "name": "$container_id"}, 1, "has_pod")
    for daemon in ("dcgm-exporter", "node-exporter", "nvidia-device-plugin"):
        labels = {"namespace": "kube-system", "pod": f"${daemon}", "container": daemon}
        labels |= {"image": f"registry.example.com/{daemon}:stable", "id": f"${daemon}-cgroup"}
        _add_container(exporter, labels, 3e-4, "online")
    return exporter


def _add_container(exporter: Exporter, labels: dict[str, str], size: float, when: str) -> None:
    busy = "load" if when == "has_pod" else "online"
    memory = gauge(size * 2 * GIB, size * 270 * GIB, busy, noise=0.002, spread=0.03, step=4096)
    usage = {
        "cpu_usage_seconds_total": counter(size * 0.02, size * 8.4, busy, noise=0.04, step=1e-6),
        "cpu_user_seconds_total": counter(size * 0.015, size * 7.5, busy, noise=0.04, step=0.01),
        "cpu_system_seconds_total": counter(size * 0.005, size * 0.9, busy, step=0.01),
        "cpu_cfs_throttled_periods_total": ZERO,
        "memory_working_set_bytes": memory,
        "memory_usage_bytes": memory,
        "memory_rss": memory,
        "memory_swap": ZERO,
        "memory_failcnt": ZERO,
        "oom_events_total": ZERO,
        "spec_cpu_period": gauge(100_000),
        "threads": gauge(12, size * 900, busy),
    }
    exporter.add_all("container_*", usage, labels, when)
    traffic = {
        "bytes": counter(size * 2e4, size * 3.8e7, busy),
        "packets": counter(size * 30, size * 9e3, busy),
    }
    traffic |= {"errors": ZERO}
    # The network belongs to the pod, not to one of its containers.
    of_pod = {name: value for name, value in labels.items() if name != "container"} | {"interface": "eth0"}
    for direction in ("receive", "transmit"):
        exporter.add_all(f"container_network_{direction}_*_total", traffic, of_pod, when)


def _kube_state_metrics() -> Exporter:
    return Exporter("kube-state-metrics", {"instance": "10.0.0.20:8080"}, one_for_all_machines=True)


def node_state() -> Exporter:
    """What kube-state-metrics says about a node and the pod that holds its GPUs."""
    exporter = _kube_state_metrics()
    node = {"node": "$node"}
    versions = {"kubelet_version": "v1.31.4", "kernel_version": "6.8.0-52-generic", "internal_ip": "$ip"}
    exporter.add("kube_node_info", ONE, node | versions)
    exporter.add("kube_node_created", follows("created_seconds"), node)
    exporter.add("kube_node_spec_unschedulable", follows("cordoned"), node)
    for key, when in [("preflight", "preflight"), ("node.kubernetes.io/unschedulable", "cordoned")]:
        exporter.add("kube_node_spec_taint", ONE, node | {"key": key, "effect": "NoSchedule"}, when)
    for condition in ("Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"):
        for status in ("true", "false", "unknown"):
            holds = status == ("true" if condition == "Ready" else "false")
            labels = node | {"condition": condition, "status": status}
            exporter.add("kube_node_status_condition", gauge(holds), labels)
    for resource, unit, amount in [*_RESOURCES, ("pods", "integer", 110)]:
        amounts = dict.fromkeys(["allocatable", "capacity"], gauge(amount))
        exporter.add_all("kube_node_status_*", amounts, node | {"resource": resource, "unit": unit})
    _add_pod(exporter, scheduled=True)
    return exporter


def pod_state(scheduled: bool) -> Exporter:
    """What it says about a pod that does not have a node to itself."""
    exporter = _kube_state_metrics()
    _add_pod(exporter, scheduled)
    return exporter


def _add_pod(exporter: Exporter, scheduled: bool) -> None:
    placed = {"node": "$node"} if scheduled else {}
    origin = {"created_by_kind": "Job", "created_by_name": "$workload", "priority_class": "$priority_class"}
    exporter.add("kube_pod_info", ONE, _POD | placed | origin, "has_pod")
    exporter.add("kube_pod_owner", ONE, _POD | {"owner_kind": "Job", "owner_name": "$workload"}, "has_pod")
    exporter.add("kube_pod_created", follows("pod_created_seconds"), _POD, "has_pod")
    for phase in ("Pending", "Running", "Succeeded", "Failed", "Unknown"):
        holds = phase == ("Running" if scheduled else "Pending")
        exporter.add("kube_pod_status_phase", gauge(holds), _POD | {"phase": phase}, "has_pod")
    for condition in ("true", "false", "unknown"):
        holds = condition == str(scheduled).lower()
        exporter.add("kube_pod_status_scheduled", gauge(holds), _POD | {"condition": condition}, "has_pod")
    container = _POD | {"container": "$container"}
    for resource, unit, amount in _RESOURCES:
        amounts = dict.fromkeys(
            ["requests", "limits"], gauge(amount if unit == "integer" else amount * 0.875)
        )
        labels = container | placed | {"resource": resource, "unit": unit}
        exporter.add_all("kube_pod_container_resource_*", amounts, labels, "has_pod")
    if scheduled:
        exporter.add("kube_pod_container_status_restarts_total", ZERO, container, "has_pod")


def api_server(nodes: int) -> Exporter:
    exporter = Exporter("apiserver", {"instance": "$api_server_address"})
    size = max(nodes, 100)
    for resource, watchers in [("pods", 1.2), ("nodes", 0.8), ("endpointslices", 0.4), ("leases", 0.1)]:
        for verb, per_node in [("GET", 0.02), ("LIST", 0.002), ("PUT", 0.03), ("WATCH", 0.004)]:
            request = {"verb": verb, "resource": resource, "version": "v1", "component": "apiserver"}
            per_second = size * per_node
            for code, usual, overloaded in [("200", 1, 0.6), ("404", 0.01, 0), ("429", 0, 0.18)]:
                shape = counter(per_second * usual, per_second * overloaded, "overload")
                exporter.add("apiserver_request_total", shape, request | {"code": code})
            if verb != "WATCH":
                median = 0.15 if verb == "LIST" else 0.008
                name = "apiserver_request_duration_seconds"
                exporter.add_histogram(name, _REQUEST_SECONDS, median, per_second, request, "overload")
        watches = gauge(size * watchers, size * watchers * 3, "overload", noise=0.005, spread=0.05)
        exporter.add("apiserver_longrunning_requests", watches, {"verb": "WATCH", "resource": resource})
    for resource, per_node in [("pods", 0.5), ("nodes", 0.3), ("endpointslices", 1.0)]:
        for name, each in [("total", 1), ("sizes_count", 1), ("sizes_sum", 6000)]:
            shape = counter(size * per_node * each, size * per_node * each * 9, "overload")
            exporter.add(f"apiserver_watch_events_{name}", shape, {"resource": resource, "version": "v1"})
    in_flight = gauge(12, 340, "overload", noise=0.15)
    exporter.add("apiserver_current_inflight_requests", in_flight, {"request_kind": ["mutating", "readOnly"]})
    rejection = {"flow_schema": "system-nodes", "priority_level": "system", "reason": "queue-full"}
    exporter.add(
        "apiserver_flowcontrol_rejected_requests_total", counter(0, size * 0.04, "overload"), rejection
    )
    _add_process(exporter, 2.5, 8 * GIB, "overload", 2.5)
    exporter.add_scrape_report(0.4)
    return exporter


def scheduler() -> Exporter:
    exporter = Exporter("kube-scheduler", {"instance": "$scheduler_address"})
    exporter.add("scheduler_pending_pods", ZERO, {"queue": ["backoff", "gated"]})
    for queue in ("active", "unschedulable"):
        exporter.add("scheduler_pending_pods", follows(f"{queue}_pods"), {"queue": queue})
    exporter.add_scrape_report(0.01)
    return exporter


def etcd() -> Exporter:
    exporter = Exporter("kube-etcd", {"instance": "$etcd_address"})
    state = {
        "server_has_leader": ONE,
        "server_leader_changes_seen_total": gauge(2),
        "server_proposals_committed_total": counter(220, 300, "overload"),
        "server_proposals_pending": gauge(0.2, 14, "overload", noise=0.3),
        "server_quota_backend_bytes": gauge(8 * GIB),
        "mvcc_db_total_size_in_bytes": gauge(2.1 * GIB, 0.6 * GIB, "overload", spread=0.01, step=4096),
    }
    exporter.add_all("etcd_*", state)
    bounds = [0.001 * 2**power for power in range(14)]
    for operation, median in [("wal_fsync", 0.002), ("backend_commit", 0.005)]:
        exporter.add_histogram(
            f"etcd_disk_{operation}_duration_seconds", bounds, median, 40, None, "overload"
        )
    _add_process(exporter, 0.5, 3 * GIB, "overload", 0.4)
    exporter.add_scrape_report(0.02)
    return exporter
