"""`promlake import` from a directory that real Prometheus wrote and was killed in."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from promlake.ingest.history import writes
from promlake.ingest.history.tsdb import block, head, head_chunks, index, log, scratch
from tests.ingest.tsdb.directories import END_MS, MINUTE_MS, START_MS, read, replayed, served, write_directory
from tests.support.forking import Forked, run_promlake
from tests.support.peers import Prometheus
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT
from tests.support.server import Server
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("prometheus"))


@pytest.fixture(scope="module")
def expected(written, tmp_path_factory):
    """What Prometheus has after a replay. Values are as sent: its remote read loses -0 and bounds."""
    data, sent = written
    kept = replayed(data, tmp_path_factory.mktemp("replayed"))
    assert 10_000 < len(kept) < len(sent)
    return {key: sent[key] for key in kept}


@pytest.fixture
def data(written, tmp_path, monkeypatch):
    """A copy, at ./data."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(written[0], tmp_path / "data")


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("promlake")) as server:
        yield server


def state_of(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


def blocks_of(data):
    """Each one's folder and description, oldest first."""
    found = [(path.parent, json.loads(path.read_text())) for path in data.glob("*/meta.json")]
    return sorted(found, key=lambda one: (one[1]["minTime"], "hints" in one[1]["compaction"]))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x55
    path.write_bytes(content)


def test_the_directory_has_every_kind_of_file(data):
    assert len({"hints" in meta["compaction"] for _, meta in blocks_of(data)}) == 2
    assert any(meta["stats"].get("numTombstones") for _, meta in blocks_of(data))
    for pattern in ("wal/checkpoint.*/0*", "wbl/0*", "chunks_head/0*"):
        assert any(any(path.read_bytes()[8:]) for path in data.glob(pattern)), pattern
    first_bytes = (path.read_bytes()[:1] for path in data.glob("wal/0*"))
    assert {byte[0] >> 3 for byte in first_bytes if byte} == {0, 1, 2}, "plain, snappy and zstd"


def test_every_sample_is_copied_once_and_the_source_is_untouched(data, expected, server, monkeypatch):
    before = state_of(data)
    first = run_promlake("import", "./data", "--url", server.url)
    assert first.returncode == 0, first.stderr
    assert f"Copied {len(expected):,} samples from" in first.stdout and "3 exemplars" in first.stdout
    assert "Left out" not in first.stdout and "dropped" not in first.stdout

    monkeypatch.chdir(data)
    again = run_promlake("import", ".", "--url", server.url)
    assert again.returncode == 0, again.stderr
    assert "Copied 0 samples from" in again.stdout and f"Left out {len(expected):,} " in again.stdout

    assert served(server.url) == expected
    times = {"start": START_MS / 1000, "end": END_MS / 1000}
    [found] = server.data("/api/v1/query_exemplars", {"query": "wait_sum", **times})
    assert [(one["labels"], one["value"]) for one in found["exemplars"]] == [
        ({"trace_id": f"t{i}"}, value) for i, value in enumerate(["0", "0.5", "1"])
    ]
    described = server.get("/api/v1/metadata").json()["data"]["wait"]
    assert described == [{"type": "histogram", "help": "How long.", "unit": "seconds"}]
    assert state_of(data) == before
    assert list(data.parent.iterdir()) == [data]


def test_a_killed_import_resumes_with_its_range_selector_and_labels(data, expected, server, tmp_path):
    start_ms, end_ms = START_MS + 7 * MINUTE_MS, END_MS - 2 * MINUTE_MS
    arguments = ["import", "data", "--url", server.url, "--match", '{__name__=~"mixed|noise|counted"}']
    arguments += ["--start", str(start_ms // 1000), "--end", str(end_ms // 1000)]
    arguments += ["--external-label", "job=added", "--external-label", "a=b=c"]
    slow = Forked([*arguments, "--samples-per-second", "1"], dict(os.environ), os.devnull, os.devnull)
    wait_for(lambda: list(tmp_path.glob("*.json")) or slow.poll() is not None)
    slow.kill()
    slow.wait()
    wanted = {
        (tuple(sorted(({b"job": b"added", b"a": b"b=c"} | dict(labels)).items())), ts_ms): value
        for (labels, ts_ms), value in expected.items()
        if start_ms <= ts_ms <= end_ms and labels[0][1] in (b"mixed", b"noise", b"counted")
    }
    assert 0 < len(served(server.url)) < len(wanted)

    resumed = run_promlake(*arguments)
    assert (resumed.returncode, "resuming" in resumed.stderr) == (0, True), resumed.stderr
    assert f"Copied {len(wanted):,} samples" in resumed.stdout and "Left out" not in resumed.stdout
    assert served(server.url) == wanted


def test_what_is_unreadable_or_refused_is_named_and_the_rest_is_stored(data, expected, server):
    folder, meta = blocks_of(data)[0]
    (folder / "index").write_bytes(b"")
    write(server.url, [({"__name__": "wait_sum"}, [(END_MS, 2)])])
    run = run_promlake("import", "data", "--url", server.url)
    stored = served(server.url)
    lost_ms = [ts_ms for _, ts_ms in expected.keys() - stored.keys()]
    assert meta["minTime"] <= min(lost_ms) and max(lost_ms) < meta["maxTime"]
    assert (run.returncode, run.stdout) == (1, "")
    assert f"stored {len(stored) - 1:,} samples, but 1 samples were not stored" in run.stderr
    assert f"{folder}: left out: its index is cut off" in run.stderr


def test_small_buffers_change_nothing(data, expected, monkeypatch):
    for module, name, size in [
        (scratch, "_RUN_BYTES", 20_000),
        (scratch, "_TABLE_ROWS", 100),
        (block, "CHUNKS_PER_BATCH", 200),
        (head, "CHUNKS_PER_BATCH", 1),
        (head_chunks, "_READ_BYTES", 8000),
        (index, "_READ_BYTES", 8000),
        (log, "_BATCH_BYTES", 32 * 1024),
        (writes, "_WRITE_BYTES", 50_000),
    ]:
        monkeypatch.setattr(module, name, size)
    assert read(data) == (expected, set())


@pytest.mark.parametrize("lost", ["first", "middle", "all"])
def test_the_log_makes_up_for_lost_head_chunks(data, expected, lost):
    files = sorted(data.glob("chunks_head/*"))
    assert len(files) >= 3
    for path in {"first": files[:-2], "middle": files[-2:-1], "all": files}[lost]:
        path.unlink()
    assert read(data) == (expected, set())


def test_a_torn_last_record_is_no_damage(data, expected):
    with max(data.glob("wal/0*")).open("ab") as segment:
        segment.write(b"\x01\x00\x40torn")
    assert read(data) == (expected, set())


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda data: flip(blocks_of(data)[0][0] / "chunks/000001", 100), "000001: some chunks are damaged"),
        (lambda data: (blocks_of(data)[0][0] / "chunks/000001").unlink(), "000001: No such file"),
        (lambda data: flip(blocks_of(data)[0][0] / "index", 20), "symbols are damaged"),
        (lambda data: (blocks_of(data)[0][0] / "meta.json").write_text("{"), "meta.json is damaged"),
        (lambda data: flip(blocks_of(data)[0][0] / "tombstones", 6), "tombstones are damaged"),
        (lambda data: flip(max(data.glob("wal/0*")), 100), "some records are damaged"),
        (lambda data: sorted(data.glob("wal/0*"))[-2].unlink(), "are missing"),
        (lambda data: shutil.rmtree(data / "wal"), "series that the log does not name"),
    ],
)
def test_damage_is_named_and_invents_nothing(data, written, expected, harm, said):
    harm(data)
    found, damage = read(data)
    assert any(said in text for text in damage), damage
    assert 0.5 * len(expected) < len(found) < len(expected)
    assert all(written[1][key] == value for key, value in found.items())


def test_mistakes_are_refused_before_anything_is_sent(data, tmp_path):
    with Server(tmp_path / "lake", "--retention", "3h") as server, Prometheus(tmp_path / "live"):
        for arguments, said in [
            ("./absent", "is not a directory"),
            ("live", f"Try {tmp_path}/live/data"),
            ("live/data", "a Prometheus is using"),
            ("data", "keeps only 3h"),
            ("data --external-label cluster", "NAME=VALUE"),
        ]:
            run = run_promlake("import", *arguments.split(), "--url", server.url)
            assert (run.returncode, said in run.stderr) == (2, True), run.stderr
        assert served(server.url) == {}


def test_either_remedy_for_a_short_retention_works_as_printed(data, tmp_path):
    arguments = ["import", "data", "--match", "constant", "--url"]
    with Server(tmp_path / "lake", "--retention", "5h") as server:
        said = run_promlake(*arguments, server.url).stderr
        longer, later = (re.search(rf"--{flag} \S+", said)[0].split() for flag in ("retention", "start"))
        assert (run := run_promlake(*arguments, server.url, *later)).returncode == 0, run.stderr
    with Server(tmp_path / "lake", *longer) as server:
        assert (run := run_promlake(*arguments, server.url)).returncode == 0, run.stderr
        assert "Copied 0 " not in run.stdout and "Left out" in run.stdout


def test_damaged_files_stay_within_bounds(data):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.ingest.tsdb.fuzz", data, "40"],
        cwd=CHECKOUT,
        # Compiling is most of this test's time, and is quicker without the optimiser.
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    outcomes = json.loads(finished.stdout)
    assert len(outcomes) == 6 and min(outcomes.values()) > 2, outcomes
