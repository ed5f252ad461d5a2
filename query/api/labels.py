"""The names of labels, and the values of one."""

from collections.abc import Iterator, Sequence

import orjson
import pyarrow as pa

from promlake.common.arrays import ranges_within, string_buffers
from promlake.common.units import KIB
from promlake.model.labels.column import text_size
from promlake.query.guard.read import Attempt, Kind
from promlake.query.guard.refusals import check_reply_bytes

from .envelope import Envelope
from .lookups import Lookup

_CHUNK_BYTES = 128 * KIB


class LabelNamesLookup(Lookup):
    may_be_tiny = True

    def __init__(self, matches: Sequence[str], start_ms: int, end_ms: int, limit: int = 0) -> None:
        super().__init__(Kind.LABEL_NAMES, matches, start_ms, end_ms, limit)

    def answer(self, attempt: Attempt) -> Envelope:
        attempt.meter.add_series(attempt.series)
        names = attempt.reader.label_names(self._selectors, self._start_ms, self._end_ms)
        return Envelope.around(names[: self._limit or None], self._warnings(attempt, len(names)))


class LabelValuesLookup(Lookup):
    may_be_tiny = True

    def __init__(
        self,
        name: str,
        matches: Sequence[str],
        start_ms: int,
        end_ms: int,
        limit: int = 0,
        kind: Kind = Kind.LABEL_VALUES,
    ) -> None:
        super().__init__(kind, matches, start_ms, end_ms, limit, label=name)

    def answer(self, attempt: Attempt) -> Envelope:
        attempt.meter.add_series(attempt.series)
        values = attempt.reader.label_values(self._label, self._selectors, self._start_ms, self._end_ms)
        size_bytes, kept = text_size(values), values
        attempt.meter.reserve(size_bytes)
        if 0 < self._limit < len(values):
            size_bytes = text_size(kept := values[: self._limit])
        check_reply_bytes(size_bytes - len(kept), attempt.settings.max_reply_size)
        if size_bytes <= _CHUNK_BYTES:
            return Envelope.around(kept.to_pylist(), self._warnings(attempt, len(values)))
        return Envelope(lambda: _string_chunks(kept), self._warnings(attempt, len(values)))


def _string_chunks(strings: pa.StringArray) -> Iterator[bytes]:
    yield b"["
    for first, end in ranges_within(string_buffers(strings)[0], _CHUNK_BYTES):
        yield b"," * (first > 0) + orjson.dumps(strings[first:end].to_pylist())[1:-1]
    yield b"]"
