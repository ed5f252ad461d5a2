"""The one form of a message between promlake's processes, over a pipe, a socket or HTTP.

A frame is two sizes, then its kind and fields as JSON, then a body of raw bytes. Decoding runs no code of the
sender's, and a receiver that does not trust the sender says how large a frame may be.
Threads that share a descriptor must take turns. This module imports little, so that a child starts quickly.
"""

import io
import math
import os
import select
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

_SIZES = struct.Struct("<IQ")  # Of the JSON, and of the body.
_READ_BYTES = 2**20
_POLL_MS = 20


class BadFrameError(ConnectionError):
    """What arrived is not a frame, or is larger than allowed."""


class Frame(NamedTuple):
    kind: str
    fields: Any = None
    body: bytes = b""


def encode(frame: Frame) -> bytes:
    return b"".join([_head_of(frame), frame.body])


def decode(content: bytes) -> Frame:
    stream = io.BytesIO(content)
    frame = _parse(stream.read, len(content) - _SIZES.size)
    if stream.read(1):
        raise BadFrameError("there are bytes after its end")
    return frame


def send(descriptor: int, frame: Frame, checkpoint: Callable[[], None] | None = None) -> None:
    """`checkpoint` is as for `receive`, and needs a descriptor that does not block."""
    writable = select.poll()
    writable.register(descriptor, select.POLLOUT)
    for unsent in (memoryview(_head_of(frame)), memoryview(frame.body)):
        while unsent:
            if checkpoint is not None:
                checkpoint()
                if not writable.poll(_POLL_MS):
                    continue
            unsent = unsent[os.write(descriptor, unsent) :]


def receive(
    descriptor: int, max_bytes: float = math.inf, checkpoint: Callable[[], None] | None = None
) -> Frame:
    """Raises ConnectionError if the sender has left. `checkpoint` is called often, and may raise to stop."""
    readable = select.poll()
    readable.register(descriptor, select.POLLIN)

    def read_exactly(size: int) -> bytes:
        content = io.BytesIO()
        while lacking := size - content.tell():
            if checkpoint is not None:
                checkpoint()
                if not readable.poll(_POLL_MS):
                    continue
            if not content.write(os.read(descriptor, min(lacking, _READ_BYTES))):
                raise ConnectionError("the other process has left")
        return content.getvalue()

    return _parse(read_exactly, max_bytes)


def _head_of(frame: Frame) -> bytes:
    text = orjson.dumps([frame.kind, frame.fields])
    return _SIZES.pack(len(text), len(frame.body)) + text


def _parse(read: Callable[[int], bytes], max_bytes: float) -> Frame:
    if len(sizes := read(_SIZES.size)) < _SIZES.size:
        raise BadFrameError("it is too short")
    text_bytes, body_bytes = _SIZES.unpack(sizes)
    if text_bytes + body_bytes > max_bytes:
        raise BadFrameError(f"it claims a size of more than {max_bytes:,} bytes")
    try:
        match orjson.loads(read(text_bytes)):
            case [str(kind), fields]:
                return Frame(kind, fields, read(body_bytes))
    except orjson.JSONDecodeError:
        pass
    raise BadFrameError("it does not start with a kind and fields in JSON")
