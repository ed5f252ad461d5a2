"""What an operator does with a real server and its directory."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from promlake.common.durable import folder_bytes
from promlake.common.units import HOUR_MS, MIB
from tests.storage.helpers import MIDNIGHT_MS, open_store, read_glob, series
from tests.storage.helpers import write as append
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for

NOW_MS = int(time.time()) * 1000


def promlake(*arguments):
    command = [sys.executable, "-m", "promlake.server", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def stored(server, selector="m"):
    result = server.query(f"sum(count_over_time({selector}[1d]))", NOW_MS / 1000)["result"]
    return int(result[0]["value"][1]) if result else 0


def request(number, rng, pods=10, samples=100):
    # Too old for hot copies, whose removal would free the disk that a test has filled.
    times_ms = [NOW_MS - 12 * HOUR_MS + number * samples + i for i in range(samples)]
    return [
        ({"__name__": "m", "pod": str(pod)}, [(ts_ms, rng.random()) for ts_ms in times_ms])
        for pod in range(pods)
    ]


@pytest.fixture
def small_disk(disk_of_size):
    return disk_of_size(8 * MIB)


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        for _ in range(10_000):
            file.write(bytes(4096))


def test_a_full_disk(small_disk):
    rng = random.Random(1)
    with Server(small_disk / "data", "--head-samples", 5000) as server:
        for number in range(7):
            write(server.url, request(number, rng))
        for number, restart in ((7, False), (8, True)):
            wait_for(lambda: len(list(small_disk.glob("data/log/*"))) <= 1)
            fill(small_disk / "ballast")
            if restart:
                server.kill()
                server.start()
            refused = write(server.url, request(number, rng), check=False)
            assert (
                refused.status_code == 503
                and "No space left" in refused.text
                and "Retry-After" in refused.headers
            )
            assert server.post("/api/v1/admin/flush").status_code == 503
            assert server.get("/-/ready").status_code == 200 and stored(server) == number * 1000
            (small_disk / "ballast").unlink()
            write(server.url, request(number, rng))
        server.flush()
        assert stored(server) == len(read_glob(small_disk / "data")) == 9000
    assert promlake("check", "--data-dir", small_disk / "data").returncode == 0


@pytest.mark.parametrize("publish", ["flush", "flush_head"])
def test_a_lower_size_limit_frees_a_full_disk_and_takes_no_more_than_it_must(small_disk, publish):
    data, rng = small_disk / "data", random.Random(3)
    with open_store(data) as store:
        for hour in range(10):
            start_ms = MIDNIGHT_MS + hour * HOUR_MS
            append(store, [(series("m"), start_ms + i, rng.random()) for i in range(5000)])
        getattr(store, publish)()
    limit_bytes = folder_bytes(data) * 3 // 4
    fill(small_disk / "ballast")
    with Server(data, "--retention", 0, "--retention-size", limit_bytes) as server:
        wait_for(lambda: write(server.url, request(0, rng, 1, 1), check=False).is_success)
        span = {"match[]": "m", "start": MIDNIGHT_MS / 1000, "end": MIDNIGHT_MS / 1000 + 1}
        wait_for(lambda: not server.data("/api/v1/series", span))
        (kept,) = server.query("count_over_time(m[1d])", MIDNIGHT_MS / 1000 + 36_000)["result"]
        assert kept["value"][1] == "30000"
    assert promlake("check", "--data-dir", data).returncode == 0


def test_snapshot_restore_delete_and_the_tools(tmp_path):
    data, restored, rng = tmp_path / "data", tmp_path / "restored", random.Random(2)
    with Server(data, "--enable-admin-api") as server:
        write(server.url, request(0, rng))
        server.flush()
        write(server.url, request(1, rng))
        name = server.data("/api/v1/admin/tsdb/snapshot")["name"]
        assert server.post("/api/v1/admin/tsdb/delete_series", {"match[]": '{pod="3"}'}).status_code == 204
        assert stored(server) == 1800
        assert server.data("/api/v1/sql", {"query": "SELECT count(*) FROM samples"})["rows"] == [[1800]]
        wait_for(lambda: "promlake_pending_tombstones 0.0" in server.get("/metrics").text)
        assert len(read_glob(data)) == 1800
        (day,) = json.loads(promlake("info", "--data-dir", data, "--json").stdout)["days"]
        assert sum(partition["rows"] for partition in day["partitions"]) == 1800
        assert "1,800 samples" in promlake("info", "--data-dir", data).stdout
        assert "in use by another" in promlake("check", "--data-dir", data, "--repair").stderr
    shutil.copytree(data / "snapshots" / name, restored)
    with Server(restored) as server:
        assert stored(server) == 2000
        (path,) = restored.glob("samples/*/*/*")
    os.truncate(path, 100)
    found = promlake("check", "--data-dir", restored)
    assert found.returncode == 1 and path.name in found.stdout and "--repair" in found.stdout
    assert promlake("check", "--data-dir", restored, "--repair").returncode == 0
    with Server(restored) as server:
        reply = server.get("/api/v1/query", {"query": "count_over_time(m[1d])"}).json()
        assert "may be incomplete" in reply["warnings"][0] and stored(server) == 1000


@pytest.mark.parametrize("command", ["check", "info"])
def test_the_tools_name_a_wrong_directory(tmp_path, command):
    outcome = promlake(command, "--data-dir", tmp_path / "absent")
    assert (
        outcome.returncode == 1
        and "no data directory" in outcome.stderr
        and "Traceback" not in outcome.stderr
    )
