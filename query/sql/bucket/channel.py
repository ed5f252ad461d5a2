"""How a confined query asks the server about files: over sockets that it was handed, one call at a time each.

A call is JSON: a method's name and its arguments. This is the query's side; `broker` is the server's.
"""

import queue
import socket
from enum import IntEnum
from typing import Any

import orjson

from promlake.common.errors import RetryLaterError
from promlake.query.sql.files.listing import missing_file
from promlake.query.sql.messages import FRAME_HEADER

# How many reads of one query can wait for the network at once.
CHANNELS = 8


class Message(IntEnum):
    JSON = 1
    BYTES = 2
    MISSING = 3
    FAILED = 4


class Channels:
    """Thread-safe."""

    def __init__(self, control: socket.socket) -> None:
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        for descriptor in socket.recv_fds(control, 1, CHANNELS)[1]:
            self._idle.put(socket.socket(fileno=descriptor))
        control.close()  # It will carry the next query's.

    def ask(self, method: str, *arguments: object) -> Any:
        channel = self._idle.get()
        try:
            send(channel, Message.JSON, orjson.dumps([method, *arguments]))
            kind, body = receive(channel)
        finally:
            self._idle.put(channel)
        if kind is Message.MISSING:
            raise missing_file(body.decode())
        if kind is Message.FAILED:
            raise RetryLaterError(body.decode())
        return orjson.loads(body) if kind is Message.JSON else body


def send(channel: socket.socket, kind: Message, body: bytes) -> None:
    channel.sendall(FRAME_HEADER.pack(kind, len(body)) + body)


def receive(channel: socket.socket, max_bytes: int = 2**32) -> tuple[Message, bytes]:
    kind, size = FRAME_HEADER.unpack(_exactly(channel, FRAME_HEADER.size))
    if size > max_bytes or kind not in list(Message):
        raise ConnectionError("the other side does not keep to the protocol")
    return Message(kind), _exactly(channel, size)


def _exactly(channel: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(channel.recv(size, socket.MSG_WAITALL))
        if not pieces[-1]:
            raise ConnectionError("the other side has left")
        size -= len(pieces[-1])
    return b"".join(pieces)
