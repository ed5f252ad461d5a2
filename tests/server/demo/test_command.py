import os
import re
import shlex
import subprocess
import sys

import httpx

from tests.support.forking import run_promlake
from tests.support.server import START_TIMEOUT_SECONDS
from tests.support.waiting import wait_for

PROMLAKE = [sys.executable, "-m", "promlake.server"]


def test_the_demo_serves_history_and_live_data_and_leaves_nothing_behind(tmp_path):
    real_data, temporary, output = tmp_path / "real", tmp_path / "temporary", tmp_path / "output"
    temporary.mkdir()
    environment = os.environ | {"PROMLAKE_DATA_DIR": str(real_data), "TMPDIR": str(temporary)}
    with output.open("w") as file:
        command = [*PROMLAKE, "demo", "--nodes", "16", "--hours", "1", "--listen", "127.0.0.1:0"]
        demo = subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=file, stderr=file)
    try:
        wait_for(lambda: "Ctrl-C" in output.read_text() or demo.poll() is not None, START_TIMEOUT_SECONDS)
        text = output.read_text()
        assert demo.poll() is None, text
        url = re.search(r"Listening on (\S+)", text)[1]

        def value(query):
            result = httpx.get(f"{url}/api/v1/query", params={"query": query}).json()["data"]["result"]
            return float(result[0]["value"][1]) if result else None

        assert value("count(count by (UUID) (DCGM_FI_DEV_GPU_TEMP))") == 128
        assert value("max(count_over_time(node_load1[2h]))") >= 240
        suggestions = re.findall(r"  (?:uv run )?promlake (.*)", text)
        assert len(suggestions) == 2
        for suggestion in suggestions:
            run = run_promlake(*shlex.split(suggestion))
            assert "foundation" in run.stdout, run.stderr
        latest = value("max(timestamp(node_load1))")
        wait_for(lambda: value("max(timestamp(node_load1))") > latest)
        assert wait_for(lambda: value('up{job="promlake"}')) == 1
    finally:
        demo.terminate()
        status = demo.wait(60)
    assert status == 0, output.read_text()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["output", "temporary"]


def test_the_demo_refuses_a_directory_that_holds_anything(tmp_path):
    (tmp_path / "promlake.json").write_text("{}")
    run = run_promlake("demo", "--data-dir", tmp_path, "--listen", "127.0.0.1:0")
    assert run.returncode == 2
    assert "is not empty" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["promlake.json"]
