"""One query's frames, in the order of their labels, which clients need and storage does not have.

So it goes through the series in passes. Each holds the chunks of as many as fit, read in storage's order.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from promlake.common.arrays import offsets_of, ranges_within
from promlake.common.jit import I64, U8
from promlake.common.units import HOUR_MS, MIB
from promlake.model.labels import LabelTable
from promlake.model.tables import Table
from promlake.query.engine.context import HISTOGRAM_WEIGHT
from promlake.query.engine.labelsets import sorted_order
from promlake.query.meter import Meter
from promlake.storage.read.selection import Selection, as_rows, as_samples

from .frames import encode_chunks, encode_frames

_PASS_BYTES = 64 * MIB
_PIECE_BYTES = MIB // 4
# A noisy sample takes this much of a frame, and four times as much while it is read and encoded.
_SAMPLE_BYTES, _WORKING_COPIES = 10, 4
_LABEL_BYTES, _SERIES_BYTES = 21, 64


class FrameStream:
    def __init__(self, query: int, selection: Selection, labels: LabelTable, meter: Meter) -> None:
        self._query, self._selection, self._labels, self._meter = query, selection, labels, meter
        self._has_histograms = selection.has_rows(Table.HISTOGRAMS)
        # A pass is held twice while its parts are joined.
        self._pass_bytes = min(_PASS_BYTES, meter.memory_limit_bytes // 6)
        self._read_bytes = self._pass_bytes // (2 * _WORKING_COPIES)

    def pieces(self, start_ms: int, end_ms: int) -> Iterator[bytes]:
        if not len(self._selection):
            return
        spans_ms = list(self._spans_ms(start_ms, end_ms))
        series_bytes = self._sample_bytes(start_ms, end_ms) + _SERIES_BYTES
        series_per_pass = max(self._pass_bytes // series_bytes, 1)
        series_per_read = max(self._read_bytes // series_bytes, 1) if len(spans_ms) == 1 else 1
        with self._meter.holding(len(self._selection) * _SERIES_BYTES):
            order, label_bytes = sorted_order(self._labels), self._labels.text_bytes(_LABEL_BYTES)
            for first in range(0, len(order), series_per_pass):
                rows = order[first : first + series_per_pass]
                with ExitStack() as held:
                    starts, lengths, chunks = self._pass(rows, series_per_read, spans_ms, held)
                    sizes = offsets_of(lengths + label_bytes[rows])
                    for low, high in ranges_within(sizes, _PIECE_BYTES):
                        with self._meter.holding(2 * int(sizes[high] - sizes[low])):
                            labels = self._labels.rows(rows[low:high])
                            yield encode_frames(
                                self._query, labels, starts[low:high], lengths[low:high], chunks
                            )

    def _sample_bytes(self, start_ms: int, end_ms: int) -> int:
        """Of an average series."""
        weight = _SAMPLE_BYTES * (HISTOGRAM_WEIGHT if self._has_histograms else 1)
        return weight * self._selection.estimate_samples(start_ms, end_ms) // len(self._selection)

    def _spans_ms(self, start_ms: int, end_ms: int) -> Iterator[tuple[int, int]]:
        """Parts of the range, in each of which one series can be read at once."""
        self._meter.checkpoint()
        sample_bytes = self._sample_bytes(start_ms, end_ms)
        if sample_bytes <= self._read_bytes or end_ms - start_ms < HOUR_MS:
            yield start_ms, end_ms
        else:
            middle_ms = (start_ms + end_ms) // 2
            yield from self._spans_ms(start_ms, middle_ms)
            yield from self._spans_ms(middle_ms + 1, end_ms)

    def _pass(
        self, rows: I64, series_per_read: int, spans_ms: list[tuple[int, int]], held: ExitStack
    ) -> tuple[I64, I64, U8]:
        """Where each row's chunks start, how long they are, and all of them."""
        stored, lengths, parts = np.sort(rows), [], []
        # A read takes in the series between its first and its last too.
        for some in np.split(stored, np.flatnonzero(np.diff(stored // series_per_read)) + 1):
            lengths.append(np.zeros(len(some), np.int64))
            for span_ms in spans_ms:  # If there are several, it is one series.
                sizes, chunks = self._read(some, span_ms)
                held.enter_context(self._meter.holding(2 * len(chunks)))
                lengths[-1] += sizes
                parts.append(chunks)
        offsets, places = offsets_of(np.concatenate(lengths)), np.searchsorted(stored, rows)
        return offsets[places], np.diff(offsets)[places], np.concatenate(parts)

    def _read(self, rows: I64, span_ms: tuple[int, int]) -> tuple[I64, U8]:
        self._meter.checkpoint()
        selection, histograms = self._selection, None
        with self._meter.holding(
            _WORKING_COPIES * int(rows[-1] - rows[0] + 1) * self._sample_bytes(*span_ms)
        ):
            samples = as_samples(selection.assembled_of(Table.SAMPLES, rows, *span_ms))
            if self._has_histograms:
                histograms = as_rows(
                    selection.assembled_of(Table.HISTOGRAMS, rows, *span_ms), Table.HISTOGRAMS
                )
            self._meter.add_samples(len(samples.ts_ms) + (len(histograms.ts_ms) if histograms else 0))
            return encode_chunks(samples, histograms)
