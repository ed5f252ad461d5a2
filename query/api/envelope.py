"""The JSON around every answer of Prometheus's HTTP API."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson


@dataclass(frozen=True, slots=True)
class Envelope:
    """Each client of a shared run iterates over it, and so calls `data` for chunks of its own."""

    data: Callable[[], Iterable[bytes]]
    warnings: Sequence[str] = ()
    infos: Sequence[str] = ()

    @classmethod
    def around(cls, value: Any, warnings: Sequence[str] = ()) -> "Envelope":
        """For a small value, which is encoded at once."""
        encoded = orjson.dumps(value)
        return cls(lambda: [encoded], warnings)

    def __iter__(self) -> Iterator[bytes]:
        yield b'{"status":"success","data":'
        yield from self.data()
        for name, notes in ((b"warnings", self.warnings), (b"infos", self.infos)):
            if notes:
                yield b',"%b":%b' % (name, orjson.dumps(list(notes)))
        yield b"}"
