"""The JSON around every answer of Prometheus's HTTP API."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson


@dataclass(slots=True)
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
        ending = b',"warnings":%b' % orjson.dumps(list(self.warnings)) if self.warnings else b""
        yield ending + (b',"infos":%b}' % orjson.dumps(list(self.infos)) if self.infos else b"}")
