"""Timeouts, hang-ups, slow readers and admins, and the record of who did it, on a real server."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlencode, urlsplit

import pytest

from tests.query.guard.support import END, ENDLESS, START, fleet, metric, reconfigure
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for

PANEL = {"X-Dashboard-Uid": "fleet", "X-Panel-Id": "7", "X-Panel-Title": "<b>GPUs", "X-Grafana-User": "ann"}
# About 40 MB, far more than the sockets' buffers hold.
LONG_REPLY = ("/api/v1/query_range", {"query": "gpu_util", "start": START, "end": END, "step": 0.5})


def running(server):
    return server.data("/api/v1/status/running_queries")


def is_idle(server):
    busy = metric(server, "promlake_reads_running") + metric(server, "promlake_read_memory_bytes")
    return not busy and not running(server)


def send_raw(server, path, params):
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    connection.sendall(f"GET {path}?{urlencode(params)} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n".encode())
    return closing(connection)


@pytest.mark.parametrize(
    ("settings", "params"), [({}, {"timeout": "100ms"}), ({"query_timeout": "100ms"}, {"timeout": "1h"})]
)
def test_the_shorter_timeout_stops_the_work(server, settings, params):
    reconfigure(server, **settings)
    reply = server.get("/api/v1/query", {"query": ENDLESS, **params})
    assert (reply.status_code, reply.json()["errorType"]) == (503, "timeout")
    assert "100ms" in reply.json()["error"]
    wait_for(lambda: is_idle(server))


def test_hanging_up_stops_the_work(server):
    cancelled = metric(server, "promlake_reads_total", outcome="cancelled")
    with send_raw(server, "/api/v1/query", {"query": ENDLESS}):
        wait_for(lambda: any(read["samplesScanned"] for read in running(server)))
        assert not is_idle(server)
    wait_for(lambda: is_idle(server))
    with send_raw(server, *LONG_REPLY) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: is_idle(server))
    assert metric(server, "promlake_reads_total", outcome="cancelled") == cancelled + 2


def test_a_reader_that_stalls_is_cut_off_and_can_tell(server):
    reconfigure(server, slow_reader_timeout="300ms")
    with send_raw(server, *LONG_REPLY) as connection:
        wait_for(lambda: metric(server, "promlake_reads_total", outcome="slow_reader"))
        wait_for(lambda: is_idle(server))
        received = b""
        with suppress(ConnectionResetError):
            while piece := connection.recv(1 << 20):
                received += piece
    assert not received.endswith(b"\r\n0\r\n\r\n")


def test_a_reader_may_stall_for_as_long_as_the_setting_says(tmp_path):
    # The connection's own patience, shortened here so that the test need not outlast it.
    launcher = tmp_path / "python"
    launcher.write_text(
        f"#!{sys.executable}\nimport runpy, sys\nfrom promlake.server.http.protocol import Connection\n"
        "Connection.write_stall_seconds = 0.05\ndel sys.argv[1:3]\n"
        "runpy.run_module('promlake.server', run_name='__main__')\n"
    )
    launcher.chmod(0o755)
    flags = ("--retention", "0", "--slow-reader-timeout", "1s")
    with Server(tmp_path / "data", *flags, python=launcher) as server:
        write(server.url, fleet())
        with send_raw(server, *LONG_REPLY):
            wait_for(lambda: metric(server, "promlake_reads_total"))
        assert metric(server, "promlake_reads_total", outcome="slow_reader") == 1


def test_an_admin_finds_and_cancels_a_query_which_is_then_ranked_and_logged(server):
    reconfigure(server, slow_query_threshold="1ms")
    query = ENDLESS + "\n# a second line"
    with ThreadPoolExecutor(2) as pool:
        request = ("/api/v1/query", {"query": query, "time": END})
        replies = [pool.submit(server.get, *request, headers=PANEL) for _ in range(2)]
        wait_for(lambda: [read["samplesScanned"] > 0 for read in running(server)] == [True, True])
        read = running(server)[0]
        assert (read["query"], read["kind"]) == (query, "query")
        client = {"address": "127.0.0.1", "user": "ann", "dashboard": "fleet", "panel": "7"}
        assert client.items() <= read["client"].items()
        assert server.post("/api/v1/admin/cancel_query", {"id": read["id"]}).status_code == 200
        for reply in replies:
            assert (reply.result().status_code, reply.result().json()["errorType"]) == (499, "canceled")
    wait_for(lambda: is_idle(server))
    assert server.post("/api/v1/admin/cancel_query", {"id": read["id"]}).status_code == 404

    ranked = server.data("/api/v1/status/expensive_queries", {"limit": 0})
    assert ranked == sorted(ranked, key=lambda entry: -entry["costSeconds"])
    entry = next(entry for entry in ranked if entry["query"] == query)
    assert (entry["lastOutcome"], entry["client"]["panelTitle"]) == ("cancelled", "<b>GPUs")
    logged = [
        json.loads(line.partition("slow query: ")[2])
        for line in server.log.splitlines()
        if "slow query: " in line
    ]
    assert any(line["query"] == query and line["client"]["panel"] == "7" for line in logged)


def test_the_most_refused_come_first_with_their_reason(server):
    reconfigure(server, max_lookup_series=10, repeat_delay="0")
    for _ in range(30):
        assert server.get("/api/v1/series", {"match[]": '{gpu!=""}'}, headers=PANEL).status_code == 422
    [top] = server.data("/api/v1/status/refused_queries", {"limit": 1})
    assert (top["query"], top["count"], top["client"]["dashboard"]) == ('{gpu!=""}', 30, "fleet")
    assert "max_lookup_series" in top["lastError"]
    assert metric(server, "promlake_top_client_refusals", dashboard="fleet", user="ann") == 30
