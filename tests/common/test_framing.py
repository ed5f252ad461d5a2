import os
import random
import socket
import struct
import threading
from contextlib import suppress

import pytest

from promlake.common import framing
from promlake.common.framing import BadFrameError, Frame

FRAMES = [Frame("empty"), Frame("é", {"a": [1, None]}, b"\x00\xff"), Frame("large", 7, b"ab" * 2**21)]


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_frames_arrive_whole_and_in_order(ends):
    ours, theirs = ends
    sender = threading.Thread(target=lambda: [framing.send(theirs.fileno(), frame) for frame in FRAMES])
    sender.start()
    assert [framing.receive(ours.fileno(), checkpoint=lambda: None) for _ in FRAMES] == FRAMES
    sender.join()
    assert [framing.decode(framing.encode(frame)) for frame in FRAMES] == FRAMES


@pytest.mark.parametrize("sizes", [(2**32 - 1, 0), (2, 2**64 - 1), (600, 600)])
def test_a_frame_over_the_limit_is_refused_before_it_is_read(ends, sizes):
    ours, theirs = ends
    theirs.sendall(struct.pack("<IQ", *sizes))
    with pytest.raises(BadFrameError, match="1,000 bytes"):
        framing.receive(ours.fileno(), 1000)


def test_a_sender_that_leaves_in_the_middle_is_noticed(ends):
    ours, theirs = ends
    theirs.sendall(framing.encode(FRAMES[1])[:-1])
    theirs.close()
    with pytest.raises(ConnectionError, match="has left"):
        framing.receive(ours.fileno())


def test_a_checkpoint_ends_the_wait_for_a_stalled_sender(ends):
    ours, theirs = ends
    os.write(theirs.fileno(), framing.encode(FRAMES[1])[:-1])
    allowed = iter(range(6))
    with pytest.raises(StopIteration):
        framing.receive(ours.fileno(), checkpoint=lambda: next(allowed))


def test_damaged_bytes_raise_only_the_one_error():
    whole, rng = framing.encode(FRAMES[1]), random.Random(1)
    for content in [whole + b"x", *(whole[:size] for size in range(len(whole)))]:
        with pytest.raises(BadFrameError):
            framing.decode(content)
    for _ in range(2000):
        changed = bytearray(whole)
        changed[rng.randrange(len(whole))] = rng.randrange(256)
        with suppress(BadFrameError):
            assert isinstance(framing.decode(bytes(changed)).kind, str)
