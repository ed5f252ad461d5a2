"""The full fleet in real time, with rules, the fleet dashboard, a sealed hour, and a storm in the middle."""

import contextlib
import time
from pathlib import Path

import duckdb

from promlake.common.units import GIB, HOUR_MS, MINUTE_MS, now_ms
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from . import ingest
from .bench import Bench
from .clients import GRAFANA_TIMEOUT_SECONDS, Outcome, Read, fetch, load_dashboard
from .contenders import Contender, Prometheus, Promlake
from .dashboards import Dashboard
from .feeding import live_ingest, lost_samples, preload, start_before_now
from .results import figure
from .storm import series_storm
from .usage import Usage

SERIES = figure("Active series")
PRELOADED = figure("Samples preloaded")
SPEED = figure("Samples a second, live")
CORES = figure("Cores in use, live")
WRITE_LAG = figure("Longest delay of a write", "s")
FINAL_WRITE_LAG = figure("Delay of writes at the end", "s", SCRAPE_INTERVAL_MS / 1000)
LOST_SAMPLES = figure("Live samples lost or doubled in PromQL, of one metric", "", 0)
LOST_ROWS = figure("Parquet rows lost or doubled", "", 0)
MISSED_RULES = figure("Rule evaluations missed or failed", "", 0)
RULE_LAG = figure("Longest delay of a rule group", "s")
# The shortest interval of the shipped rules. A group that waits for late samples has missed nothing yet.
FINAL_RULE_LAG = figure("Delay of rule groups at the end", "s", 30)
SLOWEST_PANEL = figure("Slowest panel of the fleet dashboard", "s", GRAFANA_TIMEOUT_SECONDS)
FAILED_PANELS = figure("Panels refused or timed out", "", 0)
SEALED = figure("Hours sealed under live ingest", "", 1, higher=True)
BACKLOG = figure("Largest backlog")
LATE_BACKLOG = figure("Largest backlog, last quarter")
LEAST_LATE_BACKLOG = figure("Smallest backlog, last quarter", "", 0)
MEMORY = figure("Peak memory, preload included", "bytes", 2 * GIB)
RESTART = figure("From `kill -9` to a correct answer", "s")
RESTART_RATIO = figure("That, over the restart at 1M series", "times", 3)
FIRST_WRITE = figure("From that answer to an acknowledged write", "s")

_RULES = Path(__file__).resolve().parents[1] / "rules" / "fleet"
_REFRESH_SECONDS = 30
_GAUGE_SECONDS = 2
_COUNT_SENT_ROWS = """
    SELECT count(*) FROM read_parquet(?)
    WHERE NOT (metric LIKE '%:%' OR metric LIKE 'ALERTS%' OR metric LIKE 'promlake%')
"""
_RULE_FAULTS = {
    "promlake": "promlake_rule_(?:group_missed_intervals|evaluation_failures)_total",
    "Prometheus": "prometheus_rule_(?:group_iterations_missed|evaluation_failures)_total",
}


def run(bench: Bench) -> None:
    nodes, seconds = bench.sized("nodes", 20, 750, 7500), bench.sized("seconds", 20, 180, 1200)
    clients, minutes = bench.sized("clients", 6, 50, 50), bench.sized("preload_minutes", 5, 10, 60)
    hour_end_ms = start_before_now(0, HOUR_MS)
    history_ms = hour_end_ms - minutes * MINUTE_MS

    def measure(server: Contender) -> None:
        if isinstance(server, Promlake):
            server.flags.append("--fleet-rules")
        elif isinstance(server, Prometheus):
            server.config = {"rule_files": [f"{_RULES}/*.yaml"]}
        else:
            bench.note("no rules, which need a separate program")
        server.start()
        usage = Usage(server)
        try:
            with usage:
                samples = preload(bench, server, Fleet(nodes, history_ms), hour_end_ms, pauses=True)
                bench.record(PRELOADED, samples)
                # Rules run by the clock, so the live samples skip ahead to the present.
                fleet = Fleet(nodes, start_before_now(0, SCRAPE_INTERVAL_MS), incidents_ms=history_ms)
                bench.record(SERIES, fleet.active_series)
                samples += _run_live(bench, server, fleet, history_ms, seconds, clients)
        finally:
            bench.record(MEMORY, usage.peak_bytes)
        bench.record(LOST_SAMPLES, lost_samples(server, fleet, nodes))
        samples += _restart(bench, server, fleet)
        if isinstance(server, Promlake):
            server.flush()
            server.stop()
            with duckdb.connect() as connection:
                files = f"{server.data_directory}/samples/*/*/*.parquet"
                [(rows,)] = connection.execute(_COUNT_SENT_ROWS, [files]).fetchall()
            bench.record(LOST_ROWS, abs(rows - samples))

    bench.measure(measure)


def _restart(bench: Bench, server: Contender, fleet: Fleet) -> int:
    """Returns the number of samples written after it."""
    request, sender = next(fleet.scrape()[0]), Sender(server.write_url)
    restart_seconds = ingest.time_restart(server, fleet.now_ms - 2 * fleet.interval_ms)
    started = time.perf_counter()
    sender.send([iter([request])])
    write_seconds = time.perf_counter() - started
    bench.record(RESTART, restart_seconds)
    if smaller_seconds := bench.value_from("ingest", ingest.RESTART):
        bench.record(RESTART_RATIO, restart_seconds / smaller_seconds)
    bench.record(FIRST_WRITE, write_seconds)
    return sender.totals.samples


def _run_live(
    bench: Bench, server: Contender, fleet: Fleet, history_ms: int, seconds: int, clients: int
) -> int:
    """Returns the number of samples acknowledged."""

    def rule_faults() -> float:
        return server.metric(_RULE_FAULTS[server.name]) if server.name in _RULE_FAULTS else 0

    def sealed_hours() -> set[Path]:
        return {path.parent for path in server.data_directory.glob("samples/*/*/*.parquet")}

    faults_before, sealed_before = rule_faults(), sealed_hours()
    panels: list[Outcome] = []
    backlogs: list[float] = []
    rule_lags: list[float] = []
    with Usage(server) as usage, live_ingest(server, fleet, now_ms) as sender:
        # The storm lasts for a fifth of the time.
        for share, stormy in [(0.4, False), (0.2, True), (0.4, False)]:
            end = time.monotonic() + share * seconds
            with series_storm(bench, server, clients) if stormy else contextlib.nullcontext():
                while (started := time.monotonic()) < end and not sender.stopped.is_set():
                    panels += _refresh(server, history_ms)
                    bench.say(
                        f"the dashboard took {time.monotonic() - started:.1f} s; "
                        f"writes have been up to {sender.totals.max_lag_ms / 1000:.1f} s late"
                        + (f"; the backlog is {backlogs[-1]:,.0f} rows" if backlogs else "")
                    )
                    while (left := min(started + _REFRESH_SECONDS, end) - time.monotonic()) > 0:
                        time.sleep(min(left, _GAUGE_SECONDS))
                        if isinstance(server, Promlake):
                            backlogs.append(server.metric("promlake_compaction_backlog_rows"))
                            rule_lags.append(server.metric("promlake_rule_group_lag_seconds", max))
    bench.record(SPEED, sender.totals.samples / usage.wall_seconds)
    bench.record(CORES, usage.cpu_seconds / usage.wall_seconds)
    bench.record(WRITE_LAG, sender.totals.max_lag_ms / 1000)
    bench.record(FINAL_WRITE_LAG, sender.totals.last_lag_ms / 1000)
    bench.record(SLOWEST_PANEL, max(panel.seconds for panel in panels))
    bench.record(FAILED_PANELS, sum(panel.status != 200 for panel in panels))
    if server.name in _RULE_FAULTS:
        bench.record(MISSED_RULES, rule_faults() - faults_before)
    if isinstance(server, Promlake):
        bench.record(RULE_LAG, max(rule_lags))
        bench.record(FINAL_RULE_LAG, rule_lags[-1])
        bench.record(SEALED, len(sealed_hours() - sealed_before))
        late = backlogs[3 * len(backlogs) // 4 :]
        bench.record(BACKLOG, max(backlogs))
        bench.record(LATE_BACKLOG, max(late))
        bench.record(LEAST_LATE_BACKLOG, min(late))
    return sender.totals.samples


def _refresh(server: Contender, start_ms: int) -> list[Outcome]:
    dashboard, outcomes = Dashboard("fleet-gpus", start_ms, now_ms()), []

    def look_up(read: Read) -> list[str]:
        outcomes.append(fetch(server, read, GRAFANA_TIMEOUT_SECONDS))
        return outcomes[-1].data if outcomes[-1].status == 200 else []

    dashboard.load_variables(look_up)
    outcomes += load_dashboard(server, [read for _, read in dashboard.reads()])
    return [outcome._replace(body=b"") for outcome in outcomes]
