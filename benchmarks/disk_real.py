"""Bytes a sample, on samples that Prometheus scrapes from real programs on this machine.

It scrapes fast to save time. `--set interval_ms=15000` takes two hours, and has no such bias.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import orjson

from promlake.common.units import MINUTE_MS
from promlake.server.demo.fleet import EncodedRequest
from promlake.server.demo.sender import Sender
from promlake.server.demo.wire import samples_body

from . import peers
from .bench import Bench
from .clients import check_reads, range_read
from .contenders import Contender
from .results import figure

SAMPLES = figure("Samples")
BYTES_A_SAMPLE = figure("Bytes a sample, real exporters", "", (0.6, "Prometheus"))

_SERIES_PER_REQUEST = 100
# Prometheus refuses samples that are an hour older than its newest.
_SLICE_MS = 10 * MINUTE_MS


def run(bench: Bench) -> None:
    scrapes, interval_ms = bench.sized("scrapes", 4, 240, 480), bench.sized("interval_ms", 500, 250, 1000)
    path = bench.options.results / f"capture-{scrapes}-{interval_ms}.json"
    if not path.exists():
        print(f"Scraping for {scrapes * interval_ms / 1000:.0f} s; later runs reuse {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(orjson.dumps(_capture(scrapes, interval_ms)))
    series = [
        (one["metric"], [(round(seconds * 1000), float(value)) for seconds, value in one["values"]])
        for one in orjson.loads(path.read_bytes())
    ]
    start_ms = min(samples[0][0] for _, samples in series)
    end_ms = max(samples[-1][0] for _, samples in series) + 1000
    requests = []
    for first_ms in range(start_ms, end_ms, _SLICE_MS):
        cut = [
            (labels, [s for s in samples if 0 <= s[0] - first_ms < _SLICE_MS]) for labels, samples in series
        ]
        cut = [(labels, samples) for labels, samples in cut if samples]
        for at in range(0, len(cut), _SERIES_PER_REQUEST):
            part = cut[at : at + _SERIES_PER_REQUEST]
            requests.append(EncodedRequest(samples_body(part), sum(len(samples) for _, samples in part)))

    def measure(server: Contender) -> None:
        server.start()
        sender = Sender(server.write_url)
        sender.send([iter(requests)])
        server.flush()
        server.compact()
        query = "sum by (job) (sum_over_time(go_memstats_alloc_bytes[1d]))"
        check_reads(bench, server, [range_read(query, end_ms, end_ms, 1)], start_ms)
        bench.record(SAMPLES, sender.totals.samples)
        bench.record(BYTES_A_SAMPLE, server.stored_bytes() / sender.totals.samples)

    bench.measure(measure)


def _capture(scrapes: int, interval_ms: int) -> Any:
    """From the node exporter, VictoriaMetrics and Prometheus itself, as a query's result."""
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.NodeExporter(Path(folder, "node")) as node,
        peers.VictoriaMetrics(Path(folder, "victoria")) as victoria,
    ):
        prometheus = peers.Prometheus(Path(folder, "prometheus"))
        targets = {"node": node, "victoria-metrics": victoria, "prometheus": prometheus}
        prometheus.config = {
            "global": {"scrape_interval": f"{interval_ms}ms"},
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target.address]}]}
                for job, target in targets.items()
            ],
        }
        with prometheus:
            # It takes some seconds to find its targets.
            time.sleep(6 + scrapes * interval_ms / 1000)
            return prometheus.query(f'{{job!=""}}[{scrapes * interval_ms}ms]')
