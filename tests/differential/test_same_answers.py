"""A real promlake server and a real Prometheus get the same untidy data, and must give the same answers.

The data crosses midnight, and is partly sealed and partly in memory. Labels, errors, warnings, infos and any
promised order must be the same, and numbers must agree to one part in a billion. Positions in warnings, and
the operand types that one names, are left out. The dashboard expressions come from the DCGM exporter, Node
Exporter Full and kube-prometheus; the test fills in their variables, and makes series that each selects.

DIFFERENTIAL_SEEDS=2,3,4 tries other data and queries, and can meet a difference that docs/promql.md lists.
What Prometheus has changed since 3.5.3 is in known.py.
"""

import json
import os
import random
from collections import Counter
from itertools import islice

import pytest

from tests.differential.dashboards import filled_in, series_for
from tests.differential.queries import QueryMaker
from tests.differential.sides import Tally, sides_fed, sides_holding
from tests.differential.untidy import DAYS_PART_BOUNDS_MS, END_MS, START_MS, fleet, fleet_for_days
from tests.query.cluster.support import lake_server, metric, on_ray, ray_cluster, wait_for_cpus
from tests.query.engine.panels import random_panel
from tests.support.requirements import require_shared
from tests.support.waiting import wait_for

GENERATED_QUERIES = 750
PANELS_OVER_DAYS = 200
QUERIES_ON_RAY = int(os.environ.get("DIFFERENTIAL_QUERIES_ON_RAY", "80"))
FOLDS = ("sum", "avg", "min", "max", "count", "group", "stddev", "stdvar")
SEEDS = [int(seed) for seed in os.environ.get("DIFFERENTIAL_SEEDS", "1").split(",")]

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def some_time(rng, first_ms, last_ms):
    """In seconds; often a whole minute, where samples and subquery steps lie."""
    time_ms = rng.randint(first_ms, last_ms)
    return (time_ms - time_ms % rng.choice((1, 1000, 60_000, 60_000))) / 1000


def report(capsys, text):
    with capsys.disabled():
        print(f"\n{text}")


def compare_at_random_times(sides, tally, query, rng):
    sides.compare(tally, "query", {"query": query, "time": some_time(rng, START_MS, END_MS + 120_000)})
    start, step = some_time(rng, START_MS - 300_000, END_MS - 300_000), rng.choice((7.5, 15, 60, 97, 420))
    end = start + step * rng.uniform(0, 30)
    sides.compare(tally, "query_range", {"query": query, "start": start, "end": round(end, 3), "step": step})


def test_generated_queries(seed, tmp_path, capsys):
    rng, tally = random.Random(seed), Tally()
    maker = QueryMaker(rng)
    with sides_holding(fleet(rng), tmp_path) as sides:
        for query in islice(iter(maker.query, None), GENERATED_QUERIES):
            compare_at_random_times(sides, tally, query, rng)
    report(capsys, f"Generated queries, seed {seed}: {tally}")
    assert not tally.differences, "\n".join(tally.differences)
    assert tally.not_empty > 0.65 * tally.asked
    assert tally.errors and tally.annotated
    assert tally.changed.total() < 0.05 * tally.asked
    assert tally.arbitrary < 0.04 * tally.asked


def test_panels_over_days_from_rollups(seed, tmp_path, capsys):
    rng, tally, used = random.Random(seed), Tally(), Counter()
    series, first_ms, last_ms = fleet_for_days(rng), DAYS_PART_BOUNDS_MS[0], DAYS_PART_BOUNDS_MS[-1]
    metrics = sorted({one.labels["__name__"] for one in series})
    with sides_holding(series, tmp_path, DAYS_PART_BOUNDS_MS) as sides:

        def rows_read(endpoint, parameters):
            reply = sides.promlake.post(f"/api/v1/{endpoint}", data=parameters | {"stats": "all"}).json()
            return reply["data"]["stats"]["samplesByResolution"] if "data" in reply else {}

        for name in metrics:
            asking = {
                "query": f'count({{"{name}"}})',
                "start": first_ms / 1000,
                "end": last_ms / 1000,
                "step": 600,
            }
            if name != "migrating":
                wait_for(lambda asking=asking: rows_read("query_range", asking)["5m"])
        for _ in range(PANELS_OVER_DAYS):
            query, grid = random_panel(rng, metrics, first_ms, last_ms, tails_seconds=(60, 60, 15))
            times = {"start": grid.start_ms / 1000, "end": grid.end_ms / 1000, "step": grid.step_ms / 1000}
            request = ("query", {"time": times["start"]}) if grid.is_instant else ("query_range", times)
            sides.compare(tally, request[0], {"query": query, **request[1]})
            rows = rows_read(request[0], {"query": query, **request[1]})
            used.update(resolution for resolution, count in rows.items() if count)
    report(capsys, f"Panels over days, seed {seed}: {tally}. They read {dict(used)}")
    assert not tally.differences, "\n".join(tally.differences)
    assert tally.not_empty > 0.75 * tally.asked and tally.annotated
    assert tally.arbitrary < 0.02 * tally.asked
    assert min(used["1h"], used["5m"], used["raw"]) > 0.25 * tally.asked


def test_generated_queries_on_ray(seed, tmp_path, capsys):
    """Through a query node with two writers. A series stays at either, is sent to both, or moves."""
    rng, tally = random.Random(seed), Tally()
    maker = QueryMaker(rng)

    def shares(part, number):
        if number is None:  # The first writer meets them all in Prometheus's order, which decides ties.
            return [(first, part)]
        return [
            (
                writer,
                [one for i, one in enumerate(part) if i % 4 in (own, 2) or (i % 4, number % 2) == (3, own)],
            )
            for own, writer in enumerate((first, second))
        ]

    with (
        ray_cluster() as cluster,
        lake_server(tmp_path, "a", "--writer-id", "a") as first,
        lake_server(tmp_path, "b", "--writer-id", "b") as second,
        lake_server(tmp_path, "node", "--role", "query", *on_ray(cluster.address, 250)) as node,
        sides_fed(fleet(rng), tmp_path, node, shares) as sides,
    ):
        wait_for_cpus(node, 2)
        for number in range(QUERIES_ON_RAY):
            query = (
                f"{rng.choice(FOLDS)} by (job) ({maker.vector(number % 3)})" if number % 2 else maker.query()
            )
            compare_at_random_times(sides, tally, query, rng)
        queries, tasks, fallbacks = (
            metric(node, f"{name}_total") for name in ("queries", "tasks", "fallbacks")
        )
    report(capsys, f"On Ray, seed {seed}: {tally}. Ray ran {tasks:.0f} tasks for {queries:.0f} of them")
    assert not tally.differences, "\n".join(tally.differences)
    assert queries > 0.4 * tally.asked and tasks > 1.5 * queries and not fallbacks
    assert tally.not_empty > 0.6 * tally.asked
    assert tally.arbitrary < 0.04 * tally.asked


def test_dashboard_queries(seed, tmp_path, capsys):
    entries = json.loads(require_shared("dashboards/queries.json").read_text())
    queries = [filled_in(number, entry["expr"]) for number, entry in enumerate(entries)]
    rng, tally, answered = random.Random(seed), Tally(), 0
    whole = {"start": START_MS / 1000, "end": END_MS / 1000}
    with sides_holding(series_for(queries, rng), tmp_path) as sides:
        for expr, label, _ in queries:
            if label:
                answered += sides.compare(tally, f"label/{label}/values", {"match[]": expr, **whole})
            else:
                sides.compare(tally, "query", {"query": expr, "time": some_time(rng, START_MS, END_MS)})
                answered += sides.compare(tally, "query_range", {"query": expr, "step": 120, **whole})
    report(capsys, f"Dashboards, seed {seed}: {answered} of {len(queries)} queries had data. {tally}")
    assert not tally.differences, "\n".join(tally.differences)
    assert not tally.changed
    assert answered > 0.95 * len(queries)
    assert tally.arbitrary < 0.01 * tally.asked
