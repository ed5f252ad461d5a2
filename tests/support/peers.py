"""Real peers on loopback, as context managers. A test whose peer is not installed skips.

with NodeExporter(tmp_path / "node") as node:
    config = scrape_config({"node": [node.address]}, write_to=[server.url + "/api/v1/write"])
    with Prometheus(tmp_path / "prometheus", config=config) as prometheus:
        wait_for(lambda: prometheus.query("up"))
"""

from benchmarks import minio, peers
from benchmarks.service import free_port as free_port
from tests.support.requirements import require_peer


class _Required:
    def locate(self, name):
        return require_peer(name)


class Prometheus(_Required, peers.Prometheus):
    pass


class PrometheusAgent(_Required, peers.PrometheusAgent):
    pass


class NodeExporter(_Required, peers.NodeExporter):
    pass


class VictoriaMetrics(_Required, peers.VictoriaMetrics):
    pass


class Vmagent(_Required, peers.Vmagent):
    pass


class Alertmanager(_Required, peers.Alertmanager):
    pass


class Minio(_Required, minio.Minio):
    pass


def scrape_config(jobs, write_to=(), interval="1s", external_labels=None, **remote_write):
    """A Prometheus configuration that scrapes `jobs` (name to addresses) and sends without delay."""
    config = {
        "global": {"scrape_interval": interval, "external_labels": external_labels or {}},
        "scrape_configs": [
            {"job_name": job, "static_configs": [{"targets": list(targets)}]} for job, targets in jobs.items()
        ],
    }
    if write_to:
        config["remote_write"] = [
            {"url": url, "queue_config": {"batch_send_deadline": "200ms"}, **remote_write} for url in write_to
        ]
    return config
