"""The exemplars of the series that an expression selects."""

from collections.abc import Iterator, Sequence

import numpy as np
import orjson

from promlake.common.errors import BadInputError
from promlake.common.numbers import format_value
from promlake.model.tables import Table
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.guard.refusals import check_reply, check_reply_bytes
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Meter
from promlake.query.promql.nodes import VectorSelector, walk
from promlake.storage.read.reader import Selection

from .envelope import Envelope
from .expressions import parse_query
from .lookups import SELECTED_SERIES_BYTES

_SERIES_PER_READ = 2048
_EXEMPLARS_PER_CHUNK = 2048


class Exemplars(Read):
    def __init__(self, text: str, start_ms: int, end_ms: int) -> None:
        if end_ms < start_ms:
            raise BadInputError("end timestamp must not be before start timestamp")
        super().__init__(Kind.EXEMPLARS, text, key=(start_ms, end_ms))
        self._start_ms = start_ms
        self._end_ms = end_ms

    def parse(self) -> Sequence[SelectorRange]:
        selectors = (node for node in walk(parse_query(self.text)) if isinstance(node, VectorSelector))
        return [SelectorRange(selector.matchers, self._start_ms, self._end_ms) for selector in selectors]

    def answer(self, attempt: Attempt) -> Envelope:
        if not self.ranges:
            return Envelope.around([])
        reader, meter, settings = attempt.reader, attempt.meter, attempt.settings
        meter.reserve(attempt.series * SELECTED_SERIES_BYTES)
        selection = reader.select([each.selector for each in self.ranges], self._start_ms, self._end_ms)
        meter.add_series(len(selection))
        chunks, size_bytes = [], 0
        if selection.has_rows(Table.EXEMPLARS):
            for chunk in self._series_chunks(selection, meter, settings):
                meter.checkpoint()
                meter.reserve(len(chunk))
                check_reply_bytes(size_bytes := size_bytes + len(chunk), settings.max_reply_size)
                chunks.append(chunk)
        return Envelope(lambda: [b"[", *chunks, b"]"], reader.warnings)

    def _series_chunks(self, selection: Selection, meter: Meter, settings: GuardSettings) -> Iterator[bytes]:
        """Python runs for each exemplar and each series that has one: they are sparse."""
        series_count = exemplar_count = 0
        for first in range(0, len(selection), _SERIES_PER_READ):
            end = min(first + _SERIES_PER_READ, len(selection))
            rows = selection.read_rows(Table.EXEMPLARS, first, end, self._start_ms, self._end_ms)
            meter.add_samples(len(rows.ts_ms))
            exemplar_count += len(rows.ts_ms)
            present = np.flatnonzero(np.diff(rows.offsets))
            check_reply(series_count + len(present), exemplar_count, settings)
            if not len(present):
                continue
            with meter.holding(rows.payload.nbytes + rows.ts_ms.nbytes):
                for series, labels in zip(
                    present, selection.labels.take(present + first).to_dicts(), strict=True
                ):
                    yield b'%b{"seriesLabels":%b,"exemplars":[' % (
                        b"," * (series_count > 0),
                        orjson.dumps(labels),
                    )
                    series_count += 1
                    start, stop = rows.offsets[series : series + 2].tolist()
                    for row in range(start, stop, _EXEMPLARS_PER_CHUNK):
                        part = slice(row, min(row + _EXEMPLARS_PER_CHUNK, stop))
                        exemplars = [
                            {
                                "labels": dict(exemplar["labels"]),
                                "value": format_value(exemplar["value"]),
                                "timestamp": time_ms / 1000 if time_ms % 1000 else time_ms // 1000,
                            }
                            for exemplar, time_ms in zip(
                                rows.payload[part].to_pylist(), rows.ts_ms[part].tolist(), strict=True
                            )
                        ]
                        yield b"," * (row > start) + orjson.dumps(exemplars)[1:-1]
                    yield b"]}"
