from .common import CLUSTER, IN_CLUSTER, NODES, quantile, rate
from .model import Json, chart, dashboard, stat


def control_plane() -> Json:
    memory = f'process_resident_memory_bytes{{{IN_CLUSTER}, job="apiserver"}}'
    watches = f'apiserver_longrunning_requests{{{IN_CLUSTER}, verb="WATCH"}}'
    in_flight = f"apiserver_current_inflight_requests{{{IN_CLUSTER}}}"
    pending = f"scheduler_pending_pods{{{IN_CLUSTER}}}"
    requests = rate("apiserver_request_total")
    throttled = rate("apiserver_request_total", f'{IN_CLUSTER}, code="429"')
    watch_traffic = rate("apiserver_watch_events_sizes_sum")
    joined = f"sum(time() - kube_node_created{{{IN_CLUSTER}}} < bool 600)"
    short_requests = f'{IN_CLUSTER}, verb!~"WATCH|CONNECT"'
    database, quota = "etcd_mvcc_db_total_size_in_bytes", "etcd_server_quota_backend_bytes"
    panels = [
        stat("Nodes", NODES),
        stat("Largest API server", f"max({memory})", "bytes"),
        stat("Open WATCHes", f"sum({watches})"),
        stat(
            "Requests answered 429",
            f"(sum({throttled}) or vector(0)) / sum({requests})",
            "percentunit",
            alarming=True,
        ),
        stat(
            "etcd members without a leader", f"sum(1 - etcd_server_has_leader{{{IN_CLUSTER}}})", alarming=True
        ),
        stat("etcd quota used", f"max({database}{{{IN_CLUSTER}}} / {quota}{{{IN_CLUSTER}}})", "percentunit"),
        chart("API server memory", {"{{instance}}": f"max by (instance) ({memory})"}, "bytes"),
        chart("Nodes that joined in the last 10 minutes", {"joined": joined}),
        chart(
            "Open WATCHes",
            {"{{resource}}": f"sum by (resource) ({watches}) > 50"},
            about="Resources with over 50.",
        ),
        chart(
            "WATCH traffic",
            # Kubernetes has `kind` before 1.34, and `resource` since.
            {"{{resource}}{{kind}}": f"sum by (resource, kind) ({watch_traffic}) > 1000"},
            "Bps",
            stacked=True,
            about="Resources with over 1 kB a second.",
        ),
        chart("Requests by status", {"{{code}}": f"sum by (code) ({requests})"}, "reqps", stacked=True),
        chart("Requests answered 429", {"{{verb}}": f"sum by (verb) ({throttled})"}, "reqps", stacked=True),
        chart(
            "Request latency, p99",
            {"{{verb}}": quantile(0.99, "apiserver_request_duration_seconds", "verb", short_requests)},
            "s",
        ),
        chart(
            "Requests in flight",
            {"{{request_kind}}": f"sum by (request_kind) ({in_flight})"},
        ),
        chart("Pods waiting for the scheduler", {"{{queue}}": f"sum by (queue) ({pending})"}),
        chart(
            "etcd disk latency, p99",
            {
                "log {{instance}}": quantile(0.99, "etcd_disk_wal_fsync_duration_seconds", "instance"),
                "commit {{instance}}": quantile(
                    0.99, "etcd_disk_backend_commit_duration_seconds", "instance"
                ),
            },
            "s",
        ),
        chart(
            "etcd database size", {"{{instance}}": f"max by (instance) ({database}{{{IN_CLUSTER}}})"}, "bytes"
        ),
    ]
    return dashboard("control-plane", "Control plane", [CLUSTER], panels)
