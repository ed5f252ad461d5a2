"""`promlake import`, from a real Prometheus into a real promlake."""

import os
import signal
import time
from contextlib import chdir, closing

import pytest

from promlake.common.errors import BadInputError
from promlake.ingest.history.endpoints import ImportSource
from promlake.ingest.history.slices import series_groups
from promlake.ingest.history.span import TimeSpan
from promlake.query.promql.parser import parse_selector
from tests.support.forking import Forked, run_promlake
from tests.support.peers import Prometheus
from tests.support.remote_write import STALE, Histogram, write
from tests.support.server import Server
from tests.support.waiting import wait_for

NOW_S = int(time.time())
# Longer than one of the importer's windows.
TIMES_S = range(NOW_S - 9000, NOW_S - 600, 60)
EXTERNAL = {"cluster": "c", "replica": "old"}
HISTORY = [
    *(
        (
            {"__name__": "work_total", "instance": f"n{i}.x:80", "pod": "p"},
            [(t * 1000, t - TIMES_S[0]) for t in TIMES_S],
        )
        for i in range(12)
    ),
    *(({"__name__": "wide", "instance": "big", "id": f"({i}"}, [(TIMES_S[9] * 1000, i)]) for i in range(20)),
    ({"__name__": "ended"}, [(TIMES_S[0] * 1000, float("nan")), (TIMES_S[1] * 1000, STALE)]),
    ({"__name__": "wait"}, [(TIMES_S[5] * 1000, Histogram(3, 2.5, positive={1: 1, 4: 2}))]),
]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    config = {
        "global": {"external_labels": EXTERNAL},
        "storage": {"tsdb": {"out_of_order_time_window": "1d"}},
    }
    with Prometheus(
        tmp_path_factory.mktemp("prometheus"), "--enable-feature=native-histograms", config=config
    ) as prometheus:
        write(prometheus.url, HISTORY)
        yield prometheus


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promlake")
    (folder / "config.yml").write_text(
        "retention: 2d\nha_replica_label: replica\nwrite_relabel_configs: [{action: labeldrop, regex: pod}]"
    )
    with Server(folder / "data", "--config", folder / "config.yml") as server:
        yield server


def run_import(source_url, server, folder, *flags):
    with chdir(folder):
        run = run_promlake("import", source_url, "--url", server.url, *flags)
    return run.returncode, run.stdout + run.stderr


def test_an_interrupted_import_resumes_and_leaves_rate_right_across_the_cutover(prometheus, server, tmp_path):
    # The new agent overlaps the old server. Its samples are stamped later but were read earlier.
    live = {"__name__": "work_total", "instance": "n0.x:80", "pod": "p", "cluster": "c", "replica": "new"}
    write(server.url, [(live, [(t * 1000 + 20, t - TIMES_S[0] - 0.01) for t in TIMES_S[-10:]])])
    cutover_s = TIMES_S[-11]
    arguments = (prometheus.url, server, tmp_path, "--start", "now-6h", "--series-per-read", "5")

    command = ["import", prometheus.url, "--url", server.url, *arguments[3:], "--samples-per-second", "20"]
    with chdir(tmp_path):
        slow = Forked(command, dict(os.environ), os.devnull, os.devnull)
    wait_for(lambda: list(tmp_path.glob("*.json")) or slow.poll() is not None)
    slow.kill()
    assert slow.wait() == -signal.SIGKILL

    status, output = run_import(*arguments)
    assert (status, "resuming" in output) == (0, True), output
    assert list(tmp_path.glob("*.json")) == []

    def samples(matrix, added):
        return {
            frozenset((n, v) for n, v in (one["metric"] | added).items() if n != "pod"): one.get(
                "values", one.get("histograms")
            )
            for one in matrix
        }

    everything = '{__name__=~".+"}[3h]'
    expected = samples(prometheus.query(everything, cutover_s), {"cluster": "c"})
    assert len(expected) == len(HISTORY)
    for is_repeat in (False, True):
        if is_repeat:
            assert run_import(*arguments[:5])[0] == 0
        assert samples(server.query(everything, cutover_s)["result"], {}) == expected
        assert server.query("ended", TIMES_S[2])["result"] == []
        [rate] = server.query('rate(work_total{instance="n0.x:80"}[30m])', TIMES_S[-1] + 1)["result"]
        assert float(rate["value"][1]) == pytest.approx(1, rel=0.001)


@pytest.mark.parametrize("flags", [["--ha-replica-label", "replica"], []])
def test_an_import_fills_a_gap_and_counts_what_it_stored(prometheus, tmp_path, flags):
    labels, samples = HISTORY[0]
    # The same sender from the cutover on, but for an outage.
    live = samples[100:110] + samples[120:]
    selector = 'work_total{instance="n0.x:80"}'
    with Server(tmp_path / "data", *flags) as server:
        write(server.url, [(labels | EXTERNAL, live)])
        arguments = (prometheus.url, server, tmp_path, "--start", "now-3h", "--match", selector)
        for stored in (110, 0):
            status, output = run_import(*arguments)
            assert (status, f"Copied {stored} samples" in output) == (0, True), output
            assert f"Left out {len(samples) - stored} " in output
        [found] = server.query(selector + "[3h]")["result"]
    assert [time_s for time_s, _ in found["values"]] == list(TIMES_S)


@pytest.mark.parametrize("resume_from", ["", "n3.x:80"])
def test_groups_are_small_and_hold_each_series_once(prometheus, resume_from):
    with closing(ImportSource(prometheus.url)) as source:
        selector, span = parse_selector('{__name__=~".+"}'), TimeSpan(0, NOW_S * 1000)
        sizes = [group.series for group in series_groups(source, selector, span, 5, resume_from)]
    assert max(sizes) <= 5
    assert sum(sizes) == sum(labels.get("instance", "") >= resume_from for labels, _ in HISTORY)


@pytest.mark.parametrize(
    ("flags", "explanation"),
    [(["--start", "now-3d"], "keeps only 2d"), (["--start", "now-3h", "--match", "absent"], "no samples")],
)
def test_a_range_that_cannot_be_copied_is_refused(prometheus, server, tmp_path, flags, explanation):
    status, output = run_import(prometheus.url, server, tmp_path, *flags)
    assert (status, explanation in output) == (2, True), output


def test_a_wrong_source_is_named_without_its_password(prometheus, server, tmp_path):
    status, output = run_import(
        f"http://me:secret@{prometheus.address}/no", server, tmp_path, "--start", "now-1h"
    )
    assert (status, "404" in output, "secret" in output) == (1, True, False), output


@pytest.mark.parametrize(
    ("url", "token"),
    [("me:secret/x@127.0.0.1", None), ("me:1/secret@127.0.0.1", None), ("127.0.0.1", "secret\nx")],
)
def test_malformed_credentials_are_refused_without_being_shown(url, token):
    with pytest.raises(BadInputError) as refusal:
        ImportSource(url, token)
    assert "secret" not in str(refusal.value)
