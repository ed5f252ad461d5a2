"""`promlake demo`: history with a progress bar, what to try next, then live data."""

import os
import shlex
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from promlake.common.units import HOUR_MS, now_ms

from .cluster import INCIDENTS
from .fleet import PERIOD_MS, SCRAPE_INTERVAL_MS, Fleet
from .own_metrics import scrape_own_metrics
from .sender import Sender

EXAMPLE_PROMQL = "avg by (exported_namespace, namespace) (DCGM_FI_DEV_POWER_USAGE)"
EXAMPLE_SQL = (
    "SELECT coalesce(labels['exported_namespace'], labels['namespace']) AS team, round(avg(value)) AS watts "
    "FROM samples WHERE metric = 'DCGM_FI_DEV_POWER_USAGE' GROUP BY team ORDER BY watts DESC"
)


def run_demo(
    nodes: int, hours: int, forms: Sequence[str], data_dir: Path, url: str, stopping: threading.Event
) -> None:
    """Returns soon after `stopping` is set."""
    incidents_ms = now_ms() // PERIOD_MS * PERIOD_MS
    fleet = Fleet(nodes, incidents_ms - hours * HOUR_MS, incidents_ms=incidents_ms, shards=2, forms=forms)
    sender = Sender(f"{url}/api/v1/write", stopped=stopping)
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(_watch_server, url, sender)
        try:
            _write_history(fleet, sender)
            if not stopping.is_set():
                print(_next_steps(nodes, sender.totals.samples, data_dir, url), flush=True)
            sender.send_live(fleet)
        finally:
            stopping.set()
        watching.result()


def _write_history(fleet: Fleet, sender: Sender) -> None:
    end_ms = now_ms()
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Writing history", total=end_ms - fleet.start_ms)
        sender.send_history(
            fleet, end_ms, lambda: progress.update(task, completed=fleet.now_ms - fleet.start_ms)
        )


def _watch_server(url: str, sender: Sender) -> None:
    try:
        while not sender.stopped.is_set():
            sender.send([iter([scrape_own_metrics(url, now_ms())])])
            sender.stopped.wait(SCRAPE_INTERVAL_MS / 1000)
    finally:
        sender.stopped.set()


def _next_steps(nodes: int, samples: int, data_dir: Path, url: str) -> str:
    incidents = "\n".join(f"  - {incident}" for incident in INCIDENTS)
    # `uv run` sets this variable, and puts promlake on the PATH of no other terminal.
    promlake = "uv run promlake" if "UV_RUN_RECURSION_DEPTH" in os.environ else "promlake"
    return f"""
{nodes} simulated GPU nodes have written {samples:,} samples to {data_dir}, and go on every 15 s.

Try:
  The console      {url}/
  PromQL           {promlake} query --url {url} {shlex.quote(EXAMPLE_PROMQL)}
  SQL              {promlake} sql --url {url} "{EXAMPLE_SQL}"
  Alerts           curl {url}/api/v1/alerts
  Grafana          add {url} as a Prometheus data source; grafana/ in the repository has dashboards

To find:
{incidents}

Ctrl-C stops the demo.
"""
