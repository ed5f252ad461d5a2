import os
import signal
import sys
import time
from http.client import IncompleteRead

import psutil
import pytest

from tests.support.raw_http import connect, read_reply
from tests.support.remote_write import body, headers, write
from tests.support.server import Server
from tests.support.waiting import wait_for

# Some minutes of work, without any stored data.
SLOW_QUERY = "query=quantile_over_time(0.5,vector(time())[100d:1m])&start=0&end=660000&step=60"


def sample(name):
    return [({"__name__": name}, [(int(time.time() * 1000), 1.0)])]


def start_slow_query(server):
    connection = connect(server.url)
    connection.sendall(f"GET /api/v1/query_range?{SLOW_QUERY} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    wait_for(lambda: is_running_slow_query(server))
    return connection


def is_running_slow_query(server):
    return "quantile_over_time" in server.get("/api/v1/status/running_queries").text


def test_a_first_start_is_healthy_and_stoppable_while_it_compiles(tmp_path):
    empty_cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    server = Server(tmp_path / "data", env=empty_cache, python=sys.executable).start(wait=False)
    try:
        assert server.get("/-/healthy").status_code == 200
        compilers = wait_for(lambda: psutil.Process(server.pid).children() or server.process.poll())
        assert "Compiling" in server.log, server.log
        assert server.get("/-/healthy").status_code == 200
        for reply in (server.get("/-/ready"), server.get("/api/v1/labels"), server.post("/api/v1/write")):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert "compiling" in reply.text
    finally:
        status = server.stop()
    assert status == 0
    assert not any(compiler.is_running() for compiler in compilers)


def test_a_restart_after_kill_compiles_nothing_and_has_every_sample(tmp_path):
    with Server(tmp_path, env={"PROMLAKE_RETENSION": "1d"}, python=sys.executable) as server:
        assert "PROMLAKE_RETENSION is not a setting" in server.log
        write(server.url, sample("acknowledged"))
        server.kill()
        first_run = len(server.log)
        server.start()
        assert server.query("acknowledged")["result"]
        assert "Compiling" not in server.log[first_run:]
        mapped = " ".join(region.path for region in psutil.Process(server.pid).memory_maps())
        assert "pyarrow" in mapped
        assert not any(library in mapped for library in ("duckdb", "polars", "_upb"))


def test_sigterm_finishes_a_write_in_hand_and_cuts_off_a_long_read(tmp_path):
    content = body(sample("drained"))
    fields = headers() | {"Host": "localhost", "Content-Length": len(content)}
    head = "POST /api/v1/write HTTP/1.1\r\n" + "".join(
        f"{name}: {value}\r\n" for name, value in fields.items()
    )
    with Server(tmp_path, "--shutdown-timeout", "3s") as server:
        with connect(server.url) as writer:
            writer.sendall(head.encode() + b"\r\n" + content[:5])
            with start_slow_query(server) as reader:
                server.process.terminate()
                wait_for(lambda: "Stopping" in server.log)
                writer.sendall(content[5:])
                assert read_reply(writer)[0] == 204
                assert reader.recv(1) == b""
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        server.start()
        assert server.query("drained")["result"]


def test_hanging_up_cancels_a_query(server):
    start_slow_query(server).close()
    wait_for(lambda: not is_running_slow_query(server), 10)
    assert 'code="499",handler="/api/v1/query_range"' in server.get("/metrics").text


def test_a_reload_applies_everything_or_nothing(tmp_path):
    config, rules = tmp_path / "promlake.yaml", tmp_path / "rules.yml"
    rules.write_text("groups: [{name: first, rules: [{record: r, expr: up}]}]")
    config.write_text("rules: rules.yml")

    def state():
        groups = [group["name"] for group in server.get("/api/v1/rules").json()["data"]["groups"]]
        is_blocked = server.get("/api/v1/query", {"query": "costly"}).status_code != 200
        return groups, is_blocked, server.data("/api/v1/status/runtimeinfo")["reloadConfigSuccess"]

    with Server(tmp_path / "data", "--config", config) as server:
        config.write_text("rules: rules.yml\nblocked_reads: [{pattern: costly}]\nretention: 7d")
        rules.write_text("groups: [{nmae: second}]")
        reply = server.post("/-/reload")
        assert reply.status_code == 500 and "rules.yml:1: " in reply.text
        assert state() == (["first"], False, False)
        assert "promlake_config_last_reload_successful 0" in server.get("/metrics").text

        rules.write_text("groups: [{name: second, rules: [{record: r, expr: up}]}]")
        os.kill(server.pid, signal.SIGHUP)
        wait_for(lambda: "Reloaded" in server.log)
        assert state() == (["second"], True, True)
        assert server.data("/api/v1/status/flags")["retention"] == "30d"
        assert server.post("/-/reload").text == "retention changes at the next restart\n"

        (tmp_path / "auth.yaml").write_text("clients: [{name: ops, token: t, scopes: [admin]}]")
        config.write_text("auth_file: auth.yaml")
        assert server.post("/-/reload").status_code == 200
        config.write_text("")
        assert "takes a restart" in server.post("/-/reload", headers={"Authorization": "Bearer t"}).text
        assert server.get("/metrics").status_code == 401


def test_a_reply_that_fails_midway_cannot_pass_as_whole(tmp_path):
    series = [({"__name__": "wide", "n": str(n)}, [(0, 0.123456789)]) for n in range(200)]
    target = "/api/v1/query_range?query=wide&start=0&end=200&step=0.02"
    with Server(tmp_path, "--retention", "0", "--slow-reader-timeout", "200ms") as server:
        write(server.url, series)
        with connect(server.url) as connection:
            connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            wait_for(lambda: "Broke off a reply" in server.log)
            with pytest.raises((IncompleteRead, ConnectionResetError)):
                read_reply(connection)
        assert "Traceback" not in server.log and "A request failed" not in server.log
