"""A stop must end, whatever a connection is doing at that moment."""

import asyncio
import socket
import ssl
import time
from types import SimpleNamespace

import pytest
import uvloop

from promlake.server.http import protocol
from promlake.server.http.server import HttpServer
from tests.support.certificates import make_certificate
from tests.support.raw_http import read_reply


@pytest.mark.parametrize("turns", range(8))
def test_a_connection_that_is_just_being_accepted_does_not_hold_up_the_stop(turns):
    async def stop_after_turns_of_the_loop(listener):
        server = HttpServer(SimpleNamespace(access=SimpleNamespace(tls=None), handle=None), listener)
        serving = asyncio.create_task(server.serve())
        await asyncio.sleep(0)
        with socket.create_connection(listener.getsockname()):
            for _ in range(turns):
                await asyncio.sleep(0)
            async with asyncio.timeout(60):
                server.stop()
                await serving
        assert not server.connections

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(stop_after_turns_of_the_loop(listener))


def test_a_slow_client_on_tls_gets_all_of_the_reply_that_was_in_hand_at_the_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "_TLS_GOODBYE_SECONDS", 0)
    certificate, key = make_certificate(tmp_path)
    tls, body = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), bytes(16_000_000)
    tls.load_cert_chain(certificate, key)

    def ask(address):
        plain, trust = socket.create_connection(address, 60), ssl.create_default_context(cafile=certificate)
        with trust.wrap_socket(plain, server_hostname=address[0]) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
            time.sleep(0.2)
            return read_reply(connection)

    async def stop_while_answering(listener):
        async def handle(exchange):
            server.stop()
            while exchange.keeps_alive:
                await asyncio.sleep(0)
            exchange.send_whole(200, b"", body)

        server = HttpServer(SimpleNamespace(access=SimpleNamespace(tls=tls), handle=handle), listener)
        return await asyncio.gather(asyncio.to_thread(ask, listener.getsockname()), server.serve())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (status, received), _ = uvloop.run(stop_while_answering(listener))
    assert (status, len(received)) == (200, len(body))
