"""A stop must end, whatever a connection is doing at that moment."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import uvloop

from promlake.server.http.server import HttpServer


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
