"""HTTP/1.1 as clients and proxies speak it, on a raw connection."""

import asyncio
import json
import random
import socket
from types import SimpleNamespace

import pytest
import uvloop

from promlake.server.http.exchange import header_lines
from promlake.server.http.server import HttpServer
from tests.support.raw_http import connect

FORM = b"POST /api/v1/query HTTP/1.1\r\nContent-Type: application/x-www-form-urlencoded\r\n"
READY = b"GET /-/ready HTTP/1.1\r\n\r\n"


def next_reply(stream, has_body=True):
    """Unlike http.client's, it takes nothing of the reply that follows."""
    status, lines = int(stream.readline().split()[1]), iter(stream.readline, b"\r\n")
    headers = dict(line.decode().rstrip().split(": ", 1) for line in lines)
    return status, headers, stream.read(int(headers.get("content-length", 0)) * has_body)


def value_of(reply):
    return json.loads(reply[2])["data"]["result"][1]


@pytest.fixture
def wire(server):
    with connect(server.url) as connection, connection.makefile("rb") as stream:
        yield connection.sendall, stream


def test_requests_are_answered_in_order_however_they_are_cut(wire):
    (send, stream), chance, requests = wire, random.Random(1), []
    for number in range(60):
        # The longest go to a thread, and must not be overtaken.
        form = b"query=%d%b" % (number, b"+" * chance.choice([0, 0, 5000]))
        chunks = b"3\r\n%b\r\n%x\r\n%b\r\n0\r\n" % (form[:3], len(form) - 3, form[3:])
        ways = [
            b"GET /api/v1/qu%%65ry?%b HTTP/1.1\r\n\r\n" % form,
            b"\r\nGET http://localhost/api/v1/query?%b HTTP/1.1\r\n\r\n" % form,
            FORM + b"CONTENT-length: %d \r\n\r\n%b" % (len(form), form),
            FORM + b"Transfer-Encoding: chunked\r\n\r\n%bHost: trailer.example\r\n\r\n" % chunks,
        ]
        requests.append(chance.choice(ways))
    rest = b"".join(requests)
    while rest:
        size = chance.choice([1, 7, 300, 9000])
        send(rest[:size])
        rest = rest[size:]
    assert [value_of(next_reply(stream)) for _ in requests] == [str(number) for number in range(60)]


def test_a_long_reply_to_http_1_0_has_no_chunks(wire):
    send, stream = wire
    query = b"%20or%20".join(b'label_replace(vector(time()),"a","%d","","")' % n for n in range(3))
    send(b"GET /api/v1/query_range?query=%b&start=0&end=10000&step=1 HTTP/1.0\r\n\r\n" % query)
    status, headers, _ = next_reply(stream)
    assert status == 200 and not {"transfer-encoding", "content-length"} & headers.keys()
    assert [len(each["values"]) for each in json.load(stream)["data"]["result"]] == [10_001] * 3


def test_a_body_is_asked_for_only_if_it_is_wanted(wire):
    send, stream = wire
    send(FORM + b"Expect: 100-continue\r\nContent-Length: 7\r\n\r\n")
    assert next_reply(stream)[0] == 100
    send(b"query=7")
    assert value_of(next_reply(stream)) == "7"
    send(FORM + b"Expect: 100-continue\r\nContent-Length: 7000000000\r\n\r\n")
    status, headers, _ = next_reply(stream)
    assert (status, headers["connection"], stream.read()) == (400, "close", b"")


@pytest.mark.parametrize("is_body_late", [False, True])
@pytest.mark.parametrize(
    ("framing", "body"),
    [(b"Content-Length: 7", b"query=7"), (b"Transfer-Encoding: chunked", b"7\r\nquery=7\r\n0\r\n\r\n")],
)
def test_an_offer_of_http_2_as_java_makes_it_is_ignored(wire, framing, body, is_body_late):
    send, stream = wire
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    head = FORM.replace(b"query", b"qu%65ry?time=5") + offer + framing
    if is_body_late:
        send(head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert next_reply(stream)[0] == 100
        send(body)
    else:
        send(head + b"\r\n\r\n" + body)
    assert json.loads(next_reply(stream)[2])["data"]["result"] == [5, "7"]


def test_a_refused_body_and_a_head_request_leave_the_connection_usable(wire):
    send, stream = wire
    send(FORM + b"Host: stranger.example\r\nContent-Length: 3000000\r\n\r\n" + bytes(3_000_000))
    send(b"HEAD /-/ready HTTP/1.1\r\n\r\n" + READY)
    assert next_reply(stream)[0] == 403
    assert next_reply(stream, has_body=False)[0] == 200
    status, headers, body = next_reply(stream)
    assert (status, body) == (200, b"promlake is ready.\n") and headers["date"].endswith("GMT")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /-/ready HTTP/1.0\r\n\r\n", 200),
        (b"GET /-/ready HTTP/1.1\r\nConnection: close\r\n\r\n", 200),
        (b"GET /-/ready HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", 200),
        (FORM + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 7\r\n\r\nquery=1", 200),
        (b"CONNECT /-/ready HTTP/1.1\r\n\r\n", 400),
        (FORM + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (FORM + b"Transfer-Encoding: chunked\r\n\r\nno size\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
    ],
)
def test_these_get_one_reply_and_end_their_connection(server, wire, sent, status):
    send, stream = wire
    send(sent + READY)
    found, headers, _ = next_reply(stream)
    assert (found, headers["connection"], stream.read()) == (status, "close", b"")
    assert "Traceback" not in server.log


def test_no_header_of_a_reply_can_hold_another():
    with pytest.raises(ValueError, match="control character"):
        header_lines([(b"location", b"/\r\nset-cookie: a")])


def reply_of(handle, request):
    """From a server that has only this handler."""

    async def read(listener):
        server = HttpServer(SimpleNamespace(access=SimpleNamespace(tls=None), handle=handle), listener)
        serving = asyncio.create_task(server.serve())
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(request)
        try:
            return await reader.read()
        finally:
            writer.close()
            server.stop()
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return uvloop.run(read(listener))


def test_a_fault_outside_any_route_is_answered_with_500():
    async def handle(exchange):
        raise KeyError("a fault")

    reply = reply_of(handle, b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert reply.startswith(b"HTTP/1.1 500 Internal Server Error\r\n")


def test_half_a_reply_to_http_1_0_cannot_pass_as_whole():
    async def handle(exchange):
        exchange.begin_chunks(b"")
        await exchange.send_chunk(b"half")

    with pytest.raises(ConnectionResetError):
        reply_of(handle, b"GET / HTTP/1.0\r\n\r\n")
