"""Idle, stalled and trickling clients cost only themselves, also with few open files."""

import contextlib
import itertools
import resource
import select
import sys
import time

import psutil
import pytest

from tests.server.test_lifecycle import SLOW_QUERY
from tests.support.certificates import make_certificate
from tests.support.raw_http import connect, read_reply
from tests.support.remote_write import body, headers
from tests.support.server import Server
from tests.support.waiting import wait_for

MIB = 1 << 20
WRITE_HEAD = b"POST /api/v1/write HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
_numbers = itertools.count()


def python_with_limit(folder, option):
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nulimit {option}\nexec {sys.executable} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture(scope="module")
def confined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confined")
    with Server(folder / "data", python=python_with_limit(folder, "-n 1024")) as server:
        yield server


@contextlib.contextmanager
def crowd(server, count, opening):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server.url)) for _ in range(count)]
        for connection in connections:
            with contextlib.suppress(ConnectionError):
                connection.sendall(opening)
        yield connections


def answered_or_closed(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(0)}
    return [connection for connection in connections if connection.fileno() in ready]


def assert_healthy_clients_are_served(server):
    """Each on a new connection."""
    anew, name = {"Connection": "close"}, f"healthy_{next(_numbers)}"
    content = body([({"__name__": name}, [(int(time.time() * 1000), 1.0)])])
    assert server.post("/api/v1/write", content=content, headers=headers() | anew).status_code == 204
    assert server.post("/api/v1/admin/flush", headers=anew).is_success
    assert server.get("/-/ready", headers=anew).status_code == 200
    reply = server.post("/api/v1/query", {"query": name + " " * MIB}, headers=anew)
    assert reply.json()["data"]["result"][0]["value"][1] == "1"


@pytest.mark.parametrize(
    "opening",
    [b"", b"GET /-/ready HTTP/1.1\r\n\r\n", b"POST /api/v1/wri", WRITE_HEAD % 100 + b"half"],
    ids=["silent", "idle", "in-the-head", "in-the-body"],
)
def test_more_connections_than_files(confined, opening):
    assert_healthy_clients_are_served(confined)
    with crowd(confined, 1010, opening):
        assert_healthy_clients_are_served(confined)
        assert psutil.Process(confined.pid).num_fds() < 700
    assert "(ulimit -n) is 1024" in confined.log
    assert "disk" not in confined.log and "Traceback" not in confined.log


def test_slow_reads_leave_connections_for_writes_and_probes(confined):
    anew = {"Connection": "close"}
    with crowd(confined, 600, f"GET /api/v1/query_range?{SLOW_QUERY} HTTP/1.1\r\n\r\n".encode()):
        wait_for(lambda: "ulimit -n, 1024" in confined.get("/api/v1/labels", headers=anew).text, 20)
        content = body([({"__name__": "beside_reads"}, [(int(time.time() * 1000), 1.0)])])
        assert confined.post("/api/v1/write", content=content, headers=headers() | anew).status_code == 204
        assert confined.get("/-/ready", headers=anew).status_code == 200
    wait_for(lambda: confined.get("/api/v1/labels", headers=anew).is_success)


def test_more_stalled_handshakes_than_files(tmp_path):
    certificate, key = make_certificate(tmp_path)
    flags = ["--tls-cert-file", certificate, "--tls-key-file", key]
    python = python_with_limit(tmp_path, "-n 1024")
    with Server(tmp_path / "data", *flags, ca_file=certificate, python=python) as server:
        assert_healthy_clients_are_served(server)
        with crowd(server, 1010, b"\x16\x03\x01\x02\x00\x01"):
            assert_healthy_clients_are_served(server)
            assert psutil.Process(server.pid).num_fds() < 700
            assert server.stop() == 0
    assert "Traceback" not in server.log


def test_the_soft_limit_is_raised_and_running_out_is_named(tmp_path):
    with Server(tmp_path / "data", python=python_with_limit(tmp_path, "-Sn 256")) as server:
        process = psutil.Process(server.pid)
        soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard > 256
        assert_healthy_clients_are_served(server)
        assert server.get("/-/ready").status_code == 200  # This connection stays open.

        process.rlimit(psutil.RLIMIT_NOFILE, (3, hard))
        content = body([({"__name__": "late"}, [(int(time.time() * 1000), 1.0)])])
        reply = server.post("/api/v1/write", content=content, headers=headers())
        process.rlimit(psutil.RLIMIT_NOFILE, (hard, hard))
        assert reply.status_code == 503
        assert "ulimit -n is 3" in reply.text and "disk" not in reply.text
        assert_healthy_clients_are_served(server)


@pytest.mark.parametrize("path", [b"/api/v1/write", b"/api/v1/query"])
@pytest.mark.parametrize("is_trickling", [False, True])
def test_unfinished_bodies_make_way_and_stay_bounded(confined, path, is_trickling):
    head = (WRITE_HEAD % (2 * MIB)).replace(b"/api/v1/write", path)
    with crowd(confined, 100, head + bytes(MIB)) as connections:
        # No more than 64 MiB is kept.
        dropped = wait_for(lambda: len(found := answered_or_closed(connections)) >= 36 and found)
        for connection in connections * is_trickling:
            connection.sendall(b"\0")
        assert_healthy_clients_are_served(confined)
        status, reason = read_reply(dropped[0])
        assert status == 503 and b"too slowly" in reason


def test_unfinished_heads_make_way(confined):
    with crowd(confined, 70, b"GET /api/v1/query?query=" + b"1" * MIB) as connections:
        wait_for(lambda: len(answered_or_closed(connections)) >= 7)
        with connect(confined.url) as healthy:
            healthy.sendall(b"GET /api/v1/query?query=1&padding=%b HTTP/1.1\r\n\r\n" % (b"1" * 3 * MIB))
            assert read_reply(healthy)[0] == 200
