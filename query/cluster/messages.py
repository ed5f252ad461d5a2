"""What the server and its Ray driver send each other. Tasks and their results pass through as bytes."""

from typing import NamedTuple

# How often the driver sends its `Capacity`, which also shows that it can still reach the cluster.
REPORT_SECONDS = 0.5


class Submit(NamedTuple):
    number: int
    task: bytes


class Cancel(NamedTuple):
    number: int


class Done(NamedTuple):
    number: int
    result: bytes


class Failed(NamedTuple):
    number: int
    reason: str


class Capacity(NamedTuple):
    cpus: int


class Farewell(NamedTuple):
    reason: str
