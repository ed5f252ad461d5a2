"""A backfill must store what live evaluation would have."""

import re
from contextlib import closing

import numpy as np
import pytest

from promlake.common.units import MINUTE_MS, now_ms
from promlake.model.tables import Table
from promlake.query.client.http_api import HttpApi
from promlake.query.promql.parser import parse_selector
from promlake.rules.backfill.job import Backfill
from promlake.rules.files import load_rules
from promlake.rules.settings import RuleSettings
from promlake.storage.directory_reader import read_directory
from tests.rules.rig import START_MS, Rig, group, write_rules
from tests.support.forking import run_promlake
from tests.support.peers import Prometheus
from tests.support.remote_write import STALE, Histogram, write
from tests.support.server import Server

STEP_MS = 15_000
END_MS = START_MS + 64 * STEP_MS


def samples(steps, value=float):
    return [(START_MS + step * STEP_MS, value(step)) for step in steps]


def ended(steps, value=float):
    return [*samples(steps, value), (START_MS + steps.stop * STEP_MS, STALE)]


INPUT = [
    ({"__name__": "power", "node": "a", "gpu": "0"}, samples(range(70))),
    ({"__name__": "power", "node": "b", "gpu": "0"}, ended(range(10)) + samples(range(20, 70))),
    # It ends between the first request and the second.
    ({"__name__": "power", "node": "c", "gpu": "0"}, ended(range(60))),
    ({"__name__": "spare", "node": "b", "gpu": "0"}, ended(range(5, 25))),
    ({"__name__": "latency"}, ended(range(30), lambda n: Histogram(count=n, sum=n, positive={2: n}))),
]
GROUPS = [
    group({"record": "live:total", "expr": "sum(live:node)"}, name="first", interval="1m", query_offset="5s"),
    group(
        {"record": "live:before", "expr": "live:after"},
        {"record": "live:after", "expr": 'power{node="b"}'},
        {"record": "live:node", "expr": "sum by (node) (power)", "labels": {"unit": "W"}},
        {"alert": "Ignored", "expr": "power"},
        {"record": "live:share", "expr": "live:node / scalar(sum(live:node) + 1)"},
        {"record": "live:count", "expr": "sum(live:count) + 1 or vector(0)"},
        {"record": "live:pinned", "expr": "sum(power @ end())"},
        {"record": "live:latency", "expr": "latency * 2"},
        {"record": "live:clash", "expr": '{__name__=~"power|spare", node="b"}'},
        name="second",
        query_offset="5s",
        labels={"team": "x"},
    ),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backfill")
    with Server(folder / "data", "--rule-interval", "30s", "--rule-query-offset", "7s") as server:
        write(server.url, INPUT)
        yield server


def stored(reader, selector):
    """Floats as their bits, so that stale markers count."""
    found = reader.select([parse_selector(selector)], START_MS, END_MS)
    floats = found.read(0, len(found), START_MS, END_MS)
    points = list(zip(floats.ts_ms.tolist(), floats.values.view(np.int64).tolist(), strict=True))
    histograms = found.read_rows(Table.HISTOGRAMS, 0, len(found), START_MS, END_MS)
    rows = list(zip(histograms.ts_ms.tolist(), histograms.payload.to_pylist(), strict=True))
    return {
        str(sorted(labels.items())): points[slice(*floats.offsets[i : i + 2])]
        + rows[slice(*histograms.offsets[i : i + 2])]
        for i, labels in enumerate(found.labels.to_dicts())
    }


def backfill(server, path, start_ms=START_MS, end_ms=END_MS, names=()):
    job = Backfill(load_rules(RuleSettings(rules=[str(path)])), names, start_ms, end_ms, now_ms())
    with closing(HttpApi(server.url)) as api:
        job.run(api, lambda each: None)
    return {each.rule.spec.name: each for each in job.rules}


def test_it_stores_what_live_evaluation_does_also_after_an_interruption(server, tmp_path):
    with Rig(tmp_path, *GROUPS, start_ms=START_MS - MINUTE_MS, rule_max_hold="0") as rig:
        rig.write(INPUT)
        rig.run(18)
        with rig.store.reader() as reader:
            live = stored(reader, '{__name__=~"live:.*"}')
    first_ms, first_count = live[str([("__name__", "live:count"), ("team", "x")])][0]
    began_ms = first_ms - STEP_MS * int(np.int64(first_count).view(np.float64))
    first = backfill(server, rig.rule_file, began_ms, START_MS + MINUTE_MS, ["live:count"])
    assert list(first) == ["live:count"]
    backfill(server, rig.rule_file, end_ms=START_MS + 10 * STEP_MS - 1, names=["live:total"])
    second = backfill(server, rig.rule_file)
    with read_directory(server.data_dir) as reader:
        assert stored(reader, '{__name__=~"live:.*"}') == live
    assert len(live) == 13
    node, clash = second["live:node"], second["live:clash"]
    assert (node.samples, node.markers, node.already_stored) == (148, 2, 30)
    assert clash.failed_intervals == 10 and "same labelset" in clash.first_failure


def test_it_fills_only_the_gaps_that_prometheus_left(server, tmp_path):
    path = write_rules(tmp_path / "rules.yml", [group({"record": "moved", "expr": "vector(-1)"})])
    theirs = samples(range(10, 20)) + ended(range(30, 40))
    write(server.url, [({"__name__": "moved"}, theirs)])
    [done] = backfill(server, path).values()
    assert done.times_ms[0] % STEP_MS
    [series] = server.query("moved[1h]", END_MS / 1000)["result"]
    gaps_ms = np.diff([round(time * 1000) for time, _ in series["values"]])
    assert gaps_ms.min() == STEP_MS and gaps_ms.max() < 2 * STEP_MS
    assert (done.samples, done.already_stored, len(series["values"])) == (42, 22, 62)
    assert backfill(server, path)["moved"].samples == 0


def test_the_command_takes_the_servers_timing_and_agrees_with_prometheus(server, tmp_path):
    expr = "sum by (node) (rate(power[1m]))"
    path = write_rules(tmp_path / "rules.yml", [{"name": "g", "rules": [{"record": "rated", "expr": expr}]}])
    times = ["--start", str(START_MS / 1000), "--end", str(END_MS / 1000)]
    run = run_promlake("rules", "backfill", path, *times, "--url", server.url)
    assert run.returncode == 0, run.stderr
    ours = server.query("rated[1h]", END_MS / 1000)["result"]
    assert re.match(rf"rated: stored {sum(len(each['values']) for each in ours)} samples and \d", run.stdout)
    first_seconds = min(each["values"][0][0] for each in ours)
    [spec] = load_rules(RuleSettings(rules=[str(path)], rule_interval="30s"))
    assert spec.slot_at(first_ms := round(first_seconds * 1000) + 7000) == first_ms
    with Prometheus(tmp_path / "prometheus") as prometheus:
        write(prometheus.url, INPUT[:3])
        theirs = prometheus.query_range(expr, first_seconds, END_MS / 1000, 30)
    assert {each["metric"]["node"]: each["values"] for each in ours} == {
        each["metric"]["node"]: each["values"] for each in theirs
    }


@pytest.mark.parametrize(
    "wrong",
    [{"record": ""}, {"query": "up[1m]"}, {"labels": '{"": "a"}'}, {"previous": "abc"}, {"step": "0"}],
)
def test_a_bad_request_names_its_parameter(server, wrong):
    form = {"record": "a", "query": "1", "start": "1", "end": "2", "step": "1"} | wrong
    reply = server.post("/api/v1/admin/backfill", form)
    assert reply.status_code == 400 and f'"{next(iter(wrong))}"' in reply.json()["error"]
