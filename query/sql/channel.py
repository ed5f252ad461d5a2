"""A confined query's only link to anything: frames to and from the server, over two pipes."""

import threading
from typing import Any

import pyarrow as pa

from promlake.common import framing
from promlake.common.errors import ExecutionError
from promlake.common.framing import Frame

from .messages import Answer, Reply


class Channel:
    """Thread-safe. DuckDB's threads ask, one at a time, while the main thread sends the result."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._asking, self._sending = threading.Lock(), threading.Lock()

    def ask(self, *question: object) -> Any:
        with self._asking:
            self.send(Frame(Reply.QUESTION, question))
            answer = framing.receive(self._incoming)
        if answer.kind == Answer.FAILED:
            raise ExecutionError("the server could not answer")  # It knows why, and will tell the client.
        return (
            pa.ipc.open_stream(answer.body).read_next_batch()
            if answer.kind == Answer.BLOCK
            else answer.fields
        )

    def send(self, frame: Frame) -> None:
        with self._sending:
            framing.send(self._outgoing, frame)

    def send_last(self, frame: Frame) -> None:
        """No question is then left open, whose answer the next query would find."""
        self._asking.acquire()
        self.send(frame)
