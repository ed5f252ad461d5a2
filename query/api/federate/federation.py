"""The latest sample of each selected series, for another Prometheus to scrape."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of, offsets_of, ranges_within
from promlake.common.units import MIB, MIN_TIME_MS
from promlake.model.labels import METRIC_NAME
from promlake.model.tables import PAYLOADS, STALE_BITS, Table
from promlake.query.api.completeness import only_if_complete
from promlake.query.api.external_labels import with_external_labels
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.guard.refusals import check_reply_bytes
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse_selector
from promlake.storage.read.reader import Reader, Selection

from .escaping import Escaping
from .families import CUSTOM_BUCKETS_SCHEMA, GAUGE_HINT, Families, SeriesType
from .protobuf import encode_protobuf
from .text import encode_text

_SAMPLES_PER_READ = 1_000_000
_SERIES_PER_CHUNK = 4096
_BYTES_PER_SAMPLE = 16
_BYTES_PER_SERIES = 100
# The quotes, the equals sign and the comma.
_BYTES_PER_LABEL = 4
_LABEL_BYTES_PER_CHUNK = MIB
_NO_SAMPLE = -1


class _Latest(NamedTuple):
    """For each series. `histogram_rows` are places in `histograms`."""

    types: NDArray[np.int8]
    ts_ms: NDArray[np.int64]
    values: NDArray[np.float64]
    histogram_rows: NDArray[np.int64]
    histograms: pa.RecordBatch


class Federation(Read):
    """Text has no form for histograms with exponential buckets. `left_out_series` counts them."""

    def __init__(
        self,
        matches: Sequence[str],
        start_ms: int,
        end_ms: int,
        external_labels: Mapping[str, str],
        escaping: Escaping,
        as_protobuf: bool,
    ) -> None:
        super().__init__(Kind.FEDERATE, " ".join(matches))
        self.left_out_series = 0
        self._matches = matches
        self._start_ms = start_ms
        self._end_ms = end_ms
        self._external_labels = external_labels
        self._escaping = escaping
        self._as_protobuf = as_protobuf

    def parse(self) -> list[SelectorRange]:
        return [SelectorRange(parse_selector(text), self._start_ms, self._end_ms) for text in self._matches]

    def answer(self, attempt: Attempt) -> Iterator[bytes]:
        return only_if_complete(attempt.reader, self._chunks(attempt.reader, attempt.meter))

    def _chunks(self, reader: Reader, meter: Meter) -> Generator[bytes, None, None]:
        if not self.ranges:
            return
        selection = reader.select([each.selector for each in self.ranges], self._start_ms, self._end_ms)
        meter.add_series(len(selection))
        meter.reserve(len(selection) * _BYTES_PER_SERIES)
        latest = self._latest(selection, meter)
        labels = with_external_labels(selection.labels, self._external_labels)
        metrics = labels.column(METRIC_NAME).codes
        is_wanted = (latest.types != _NO_SAMPLE) & (metrics != 0)
        label_bytes = labels.text_bytes(_BYTES_PER_LABEL)
        check_reply_bytes(int(label_bytes[is_wanted].sum()), meter.max_reply_bytes)
        if not self._as_protobuf:
            is_left_out = is_wanted & (latest.types >= SeriesType.NATIVE_HISTOGRAM)
            is_wanted &= ~is_left_out
            self.left_out_series = int(np.count_nonzero(is_left_out))
            if self.left_out_series:
                yield b"# %d native histograms are left out: ask for protobuf.\n" % self.left_out_series
        encode = encode_protobuf if self._as_protobuf else encode_text
        for series_type in SeriesType:
            rows = np.flatnonzero(is_wanted & (latest.types == series_type))
            rows = rows[np.argsort(metrics[rows], kind="stable")]
            starts_metric = np.diff(metrics[rows], prepend=0) != 0
            for first, end in ranges_within(offsets_of(label_bytes[rows]), _LABEL_BYTES_PER_CHUNK):
                meter.checkpoint()
                part = slice(first, end)
                chunk = rows[part]
                histogram_rows = latest.histogram_rows[
                    chunk[:0] if series_type is SeriesType.FLOAT else chunk
                ]
                families = Families.of(
                    series_type,
                    labels.take(chunk),
                    starts_metric[part],
                    latest.ts_ms[chunk],
                    latest.values[chunk],
                    latest.histograms.take(arrow_of(histogram_rows)),
                    self._escaping,
                )
                yield encode(families, meter)

    def _latest(self, selection: Selection, meter: Meter) -> _Latest:
        types = np.full(len(selection), _NO_SAMPLE, np.int8)
        ts_ms, values = np.full(len(selection), MIN_TIME_MS), np.zeros(len(selection), np.float64)
        with meter.holding(_BYTES_PER_SAMPLE * _SAMPLES_PER_READ):
            for first, end in selection.split(self._start_ms, self._end_ms, _SAMPLES_PER_READ):
                meter.checkpoint()
                samples = selection.read(first, end, self._start_ms, self._end_ms)
                meter.add_samples(len(samples.ts_ms))
                present = np.flatnonzero(np.diff(samples.offsets))
                last = samples.offsets[present + 1] - 1
                ts_ms[first + present], values[first + present] = samples.ts_ms[last], samples.values[last]
                types[first + present[samples.values.view(np.int64)[last] != STALE_BITS]] = SeriesType.FLOAT

        histogram_rows = np.zeros(len(selection), np.int64)
        batches, count = [pa.RecordBatch.from_pylist([], PAYLOADS[Table.HISTOGRAMS])], 0
        for first in range(0, len(selection) * selection.has_rows(Table.HISTOGRAMS), _SERIES_PER_CHUNK):
            meter.checkpoint()
            end = min(first + _SERIES_PER_CHUNK, len(selection))
            rows = selection.read_rows(Table.HISTOGRAMS, first, end, self._start_ms, self._end_ms)
            meter.add_samples(len(rows.ts_ms))
            present = np.flatnonzero(np.diff(rows.offsets))
            last = rows.offsets[present + 1] - 1
            # A histogram's stale marker is stored among the floats.
            is_newer = rows.ts_ms[last] > ts_ms[first + present]
            series, last = first + present[is_newer], last[is_newer]
            if len(series):
                batches.append(rows.payload.take(arrow_of(last)))
                meter.reserve(2 * batches[-1].nbytes)
                types[series], ts_ms[series] = _types_of(batches[-1]), rows.ts_ms[last]
                histogram_rows[series] = np.arange(count, count := count + len(series))
        return _Latest(types, ts_ms, values, histogram_rows, pa.concat_batches(batches[1:] or batches))


def _types_of(histograms: pa.RecordBatch) -> NDArray[np.int64]:
    is_gauge = numpy_of(histograms.column("reset_hint"), np.int8) == GAUGE_HINT
    return np.where(
        numpy_of(histograms.column("schema"), np.int32) == CUSTOM_BUCKETS_SCHEMA,
        SeriesType.CLASSIC_HISTOGRAM,
        np.where(is_gauge, SeriesType.NATIVE_GAUGE_HISTOGRAM, SeriesType.NATIVE_HISTOGRAM),
    )
