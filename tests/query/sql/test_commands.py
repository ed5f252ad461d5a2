"""`promlake sql` and `promlake query`, as real processes."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.forking import run_promlake
from tests.support.peers import free_port
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for

PROMLAKE = [sys.executable, "-m", "promlake.server"]
NOISY = "\x1b[31m[bold]red\n\x9b"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    (root / "auth.yaml").write_text("clients: [{name: ada, token: made-up, scopes: [read, write, sql]}]")
    flags = ("--retention", "0", "--sql-max-rows", "3", "--auth-file", root / "auth.yaml")
    with Server(root / "data", *flags) as running:
        series = [({"__name__": "m", "k": k}, [(1000, 1), (2000, 2.5)]) for k in ("=SUM(A1)", NOISY)]
        write(running.url, series, extra_headers={"Authorization": "Bearer made-up"})
        yield running


@pytest.fixture(params=["directory", "url"])
def source(server, request):
    if request.param == "url":
        return ["--url", server.url, "--token", "made-up"]
    return ["--data-dir", server.data_dir]


def test_sql_prints_a_table_that_a_terminal_cannot_obey(source):
    done = run_promlake(
        "sql",
        *source,
        "SELECT k, sum(value) AS total, NULL AS x FROM metric_table('m') GROUP BY k ORDER BY k",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "k                            total  x",
        "───────────────────────────  ─────  ────",
        r"\u001b[31m[bold]red\n\u009b    3.5  NULL",
        "=SUM(A1)                       3.5  NULL",
        "(2 rows)",
    ]


def test_sql_from_standard_input_into_a_file(source, tmp_path):
    command = [*PROMLAKE, "sql", *source, "-o", tmp_path / "out.parquet"]
    done = subprocess.run(command, input=b"SELECT k FROM metric_table('m') WHERE value = 1")
    assert done.returncode == 0
    assert sorted(pq.read_table(tmp_path / "out.parquet")["k"].to_pylist()) == [NOISY, "=SUM(A1)"]
    assert os.listdir(tmp_path) == ["out.parquet"]


def test_promql_as_csv_and_json(source):
    done = run_promlake(
        "query", *source, 'm{k=~"=.*"}', "--start", "1", "--end", "2", "--step", "1s", "-f", "csv"
    )
    assert done.stdout.splitlines() == [
        "__name__,k,ts,value",
        'm,"\'=SUM(A1)",1970-01-01T00:00:01Z,1.0',
        'm,"\'=SUM(A1)",1970-01-01T00:00:02Z,2.5',
    ]
    done = run_promlake("query", *source, "sum(m)", "--time", "1970-01-01T00:00:02Z", "-f", "json")
    result = [{"metric": {}, "value": [2, "5"]}]
    assert json.loads(done.stdout) == {
        "status": "success",
        "data": {"resultType": "vector", "result": result},
    }


def test_exit_codes(server, tmp_path):
    local, remote = ["-d", server.data_dir], ["-u", server.url, "--token", "made-up"]
    for arguments, code, message in [
        (["sql", *local, "SELECT nope"], 2, "nope"),
        (["sql", *remote, "SELECT nope"], 2, "nope"),
        (["sql", *local, "SELECT metric::INT FROM samples", "-o", tmp_path / "out.csv"], 1, "Conversion"),
        (["sql", *remote, "FROM samples"], 3, "cut at 3 rows"),
        (["sql", "-u", server.url, "SELECT 1"], 1, "bearer token"),
        (["sql", "-d", tmp_path / "missing", "SELECT 1"], 1, "no data directory"),
        (["sql", *local, "SELECT 1", "-o", tmp_path / "missing/out.csv"], 1, "cannot write"),
        (["query", *local, "sum("], 2, "parse error"),
        (["query", *remote, "m", "--time", "yesterday"], 2, "--time"),
        (["query", "-u", f"127.0.0.1:{free_port()}", "m"], 1, "no answer"),
    ]:
        done = run_promlake(*arguments)
        assert (done.returncode, message in done.stderr) == (code, True), (arguments, done.stderr)
        assert "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == []


def test_a_plan_is_printed_as_it_is_drawn(server):
    lines = run_promlake(
        "sql", "-d", server.data_dir, "EXPLAIN SELECT count(*) FROM samples"
    ).stdout.splitlines()
    assert len(lines) > 5 and not any("\\n" in line for line in lines)


def test_a_closed_pipe_ends_it_quietly(server):
    command = [*PROMLAKE, "sql", "-d", server.data_dir, "-f", "csv", "FROM range(100000000)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_prompt_survives_errors_and_interrupts(server):
    terminal, other_end = pty.openpty()
    process = subprocess.Popen(
        [*PROMLAKE, "sql", "-d", server.data_dir],
        stdin=other_end,
        stdout=other_end,
        stderr=other_end,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # Shells ignore it in background jobs.
    )

    def answer(typed, until="promlake> "):
        os.write(terminal, typed.encode())
        seen = b""
        while until.encode() not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 65536)
        return seen.decode()

    def cpu_seconds():
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def wait_until_busy():
        before = cpu_seconds()
        wait_for(lambda: cpu_seconds() > before + 0.2)

    try:
        answer("")
        assert "samples_between" in answer(".help\n")
        answer("SELECT 'é;\n", until="...> ")
        assert r"é;\n4" in answer("' || count(*) AS n FROM samples; -- a comment\n")
        assert "nope" in answer("SELECT nope;\n")
        assert "more rows" in answer("FROM range(100000000000);\n")
        for columns in ("count(*)", "*"):
            endless = f"SELECT {columns} FROM range(1e15::BIGINT) WHERE hash(range) = 1;"
            answer(endless + "\n", until="= 1;")
            wait_until_busy()
            process.send_signal(signal.SIGINT)
            answer("")
        assert "42" in answer("SELECT 6 * 7;\n")
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)
        os.close(other_end)
