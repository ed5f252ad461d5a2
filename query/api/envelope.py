"""The JSON around every answer of Prometheus's HTTP API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from promlake.query.guard.read import Answer

TRUNCATED = "results truncated due to limit"


def enveloped(
    data: Iterable[bytes], warnings: Sequence[str] = (), infos: Sequence[str] = ()
) -> Iterator[bytes]:
    yield b'{"status":"success","data":'
    yield from data
    for name, notes in ((b"warnings", warnings), (b"infos", infos)):
        if notes:
            yield b',"%b":%b' % (name, orjson.dumps(list(notes)))
    yield b"}"


def small_answer(data: Any, warnings: Sequence[str] = ()) -> Answer:
    encoded = orjson.dumps(data)
    return lambda: enveloped([encoded], warnings)
