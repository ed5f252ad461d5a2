"""How a confined query asks the server about files: over sockets that it was handed, one call at a time each.

A call's kind is a method's name, and its fields are the arguments.
This is the query's side; `broker` is the server's.
"""

import queue
import socket
from enum import StrEnum
from typing import Any

from promlake.common import framing
from promlake.common.errors import RetryLaterError
from promlake.common.framing import Frame
from promlake.query.sql.files.listing import missing_file

# How many reads of one query can wait for the network at once.
CHANNELS = 8


class Answer(StrEnum):
    """The kinds of frame that the server sends."""

    VALUE = "value"
    BYTES = "bytes"
    MISSING = "missing"  # With the file's name.
    FAILED = "failed"  # With the reason.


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
            framing.send(channel.fileno(), Frame(method, arguments))
            answer = framing.receive(channel.fileno())
        finally:
            self._idle.put(channel)
        if answer.kind == Answer.MISSING:
            raise missing_file(answer.fields)
        if answer.kind == Answer.FAILED:
            raise RetryLaterError(answer.fields)
        return answer.body if answer.kind == Answer.BYTES else answer.fields
