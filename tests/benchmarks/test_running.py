"""Tiny runs, which show that the measuring works. No time is judged."""

import json
import subprocess
import sys

from benchmarks.results import SERVERS, ScenarioResult
from promlake.common.units import GIB, MIB
from tests.support.requirements import CHECKOUT, require_peer


def benchmark(results, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--size", "tiny", "--results", results, *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


def test_ingest_measures_all_three_and_reports_nothing_for_a_wrong_answer(tmp_path):
    require_peer("prometheus")
    require_peer("victoria-metrics")
    run = benchmark(tmp_path, "ingest")
    assert run.returncode == 0, run.stdout + run.stderr
    result = ScenarioResult.load(tmp_path, "ingest")
    for figure in result.figures.values():
        values = result.values_of(figure)
        assert tuple(values) == SERVERS and min(values.values()) > 0
    assert not result.servers["promlake"].notes
    assert "Samples per CPU-second" in (tmp_path / "results.svg").read_text()

    for path in (tmp_path / "answers").iterdir():
        [(labels, points)] = json.loads(path.read_text()).items()
        path.write_text(json.dumps({labels: {at: value * 1.001 for at, value in points.items()}}))
    run = benchmark(tmp_path, "ingest", "--servers", "promlake")
    assert run.returncode == 1
    servers = ScenarioResult.load(tmp_path, "ingest").servers
    assert "differ from Prometheus's" in servers["promlake"].notes[0]
    assert not servers["promlake"].values
    assert list(servers) == ["promlake"], "an earlier run's figures must not stand beside this one's"


def test_a_server_is_killed_at_the_memory_cap(tmp_path):
    require_peer("prometheus")
    benchmark(tmp_path, "ingest", "--servers", "prometheus", "--memory-cap-gib", "0.002")
    [note] = ScenarioResult.load(tmp_path, "ingest").servers["Prometheus"].notes
    assert note.startswith("killed at the memory cap")


def test_no_sample_is_lost_or_doubled_by_kills(tmp_path):
    run = benchmark(tmp_path, "crashes", "--servers", "promlake")
    assert run.returncode == 0, run.stdout + run.stderr
    result = ScenarioResult.load(tmp_path, "crashes")
    verdicts = [
        result.meets(figure, target) for figure in result.figures.values() for target in figure.targets
    ]
    assert verdicts == [True] * 3, run.stdout


def test_an_unknown_scenario_is_named(tmp_path):
    run = benchmark(tmp_path, "ingets")
    assert run.returncode == 2
    assert "'ingets' is not one of" in run.stderr


def test_the_server_stays_within_its_memory_limit(tmp_path):
    run = benchmark(tmp_path, "memory-limit", "--servers", "promlake")
    assert run.returncode == 0, run.stdout + run.stderr
    values = ScenarioResult.load(tmp_path, "memory-limit").servers["promlake"].values
    assert 100 * MIB < values["1 GiB: peak memory"] < GIB
    assert values["1 GiB: samples lost, of one metric"] == 0
