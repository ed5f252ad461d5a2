"""Prometheus's remote read, answered with one message of samples or with a stream of chunks."""

from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

import cramjam
import numpy as np
import orjson

from promlake.common.arrays import offsets_of, ranges_within
from promlake.common.errors import BadInputError, OverLimitError
from promlake.common.protobuf_writing import varint
from promlake.common.units import MAX_TIME_MS, MIB, MIN_TIME_MS, format_bytes
from promlake.model.labels import LabelTable
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.model.tables import Table
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.guard.refusals import check_reply_bytes
from promlake.query.meter import Cost, Meter
from promlake.storage.read.reader import Reader, Selection

from .chunks.stream import FrameStream
from .completeness import only_if_complete
from .external_labels import stored_selectors, with_external_labels
from .remote_read_encoding import encode_series

MAX_REQUEST_BYTES = 4 * MIB
MAX_REPEATS = 1000
# What protobuf libraries accept as one message.
MAX_REPLY_BYTES = 2**31 - 1

_SAMPLES_PER_READ = 500_000
# As read, encoded and compressed.
_BYTES_PER_SAMPLE = 64
_BYTES_PER_SERIES = 64
# Of a label's three nested messages.
_BYTES_PER_LABEL = 21
_LABEL_BYTES_PER_READ = 4 * MIB
_RESULTS_KEY = b"\x0a"


class _Query(NamedTuple):
    start_ms: int
    end_ms: int
    matchers: list[tuple[str, MatchOp, str]]


class _Scan(NamedTuple):
    selectors: list[Selector]
    start_ms: int
    end_ms: int


class RemoteRead(Read):
    """Raises BadInputError for a body that is not a Snappy-compressed ReadRequest."""

    # It is compressed already.
    may_compress = False

    def __init__(self, body: bytes, external_labels: Mapping[str, str]) -> None:
        self._external_labels = external_labels
        self._queries, self.is_streamed = _decode_request(body)
        self._scans: list[_Scan] = []
        selectors = (
            ",".join(f"{name}{op}{orjson.dumps(value).decode()}" for name, op, value in query.matchers)
            for query in self._queries
        )
        super().__init__(Kind.REMOTE_READ, " ".join(f"{{{selector}}}" for selector in selectors))

    def parse(self) -> list[SelectorRange]:
        self._scans = [
            _Scan(
                stored_selectors([Matcher(*each) for each in matchers], self._external_labels),
                start_ms,
                end_ms,
            )
            for start_ms, end_ms, matchers in self._queries
        ]
        return [SelectorRange(each, *span_ms) for selectors, *span_ms in self._scans for each in selectors]

    def estimate(self, attempt: Attempt) -> Cost:
        reader, meter = attempt.reader, attempt.meter
        series = samples = 0
        for selectors, start_ms, end_ms in self._scans:
            if start_ms > end_ms:
                continue
            with meter.holding(reader.count_series(selectors, start_ms, end_ms) * _BYTES_PER_SERIES):
                selection = reader.select(selectors, start_ms, end_ms)
                selection.require_samples(start_ms, end_ms)
                series += len(selection)
                samples += selection.estimate_samples(start_ms, end_ms)
        return Cost(series, samples)

    def answer(self, attempt: Attempt) -> Iterator[bytes]:
        encode = self._frames if self.is_streamed else self._message
        return only_if_complete(attempt.reader, encode(attempt.reader, attempt.meter))

    def _message(self, reader: Reader, meter: Meter) -> Generator[bytes, None, None]:
        """The reply starts with its own length, so all of it is held, compressed, before any is sent."""
        blocks: list[bytes] = []
        reply_bytes = 0
        for scan in self._scans:
            result_blocks, result_bytes = [], 0
            for encoded in self._encoded_series(reader, scan, meter):
                result_bytes += len(encoded)
                check_reply_bytes(reply_bytes + result_bytes, meter.max_reply_bytes)
                if reply_bytes + result_bytes > MAX_REPLY_BYTES:
                    raise OverLimitError(
                        "A remote-read reply cannot exceed 2GiB. Shorten the range or add a label filter."
                    )
                result_blocks.append(_snappy_elements(encoded))
                meter.reserve(len(result_blocks[-1]))
            opening = _RESULTS_KEY + varint(result_bytes)
            blocks += [_snappy_elements(opening), *result_blocks]
            reply_bytes += len(opening) + result_bytes
        yield varint(reply_bytes)
        yield from blocks

    def _frames(self, reader: Reader, meter: Meter) -> Generator[bytes, None, None]:
        for number, scan in enumerate(self._scans):
            if scan.start_ms <= scan.end_ms:
                stream = FrameStream(number, *self._select(reader, scan, meter), meter)
                yield from stream.pieces(scan.start_ms, scan.end_ms)

    def _select(self, reader: Reader, scan: _Scan, meter: Meter) -> tuple[Selection, LabelTable]:
        selection = reader.select(*scan)
        selection.require_samples(scan.start_ms, scan.end_ms)
        meter.add_series(len(selection))
        return selection, with_external_labels(selection.labels, self._external_labels)

    def _encoded_series(self, reader: Reader, scan: _Scan, meter: Meter) -> Iterator[memoryview]:
        start_ms, end_ms = scan.start_ms, scan.end_ms
        if start_ms > end_ms:
            return
        selection, labels = self._select(reader, scan, meter)
        has_histograms = selection.has_rows(Table.HISTOGRAMS)
        working_samples = min(_SAMPLES_PER_READ, selection.estimate_samples(start_ms, end_ms))
        with meter.holding(len(selection) * _BYTES_PER_SERIES + _BYTES_PER_SAMPLE * working_samples):
            label_offsets = offsets_of(labels.text_bytes(_BYTES_PER_LABEL))
            for base, stop in selection.split(start_ms, end_ms, _SAMPLES_PER_READ):
                for low, high in ranges_within(label_offsets[base : stop + 1], _LABEL_BYTES_PER_READ):
                    meter.checkpoint()
                    first, end = base + low, base + high
                    place = (first, end, start_ms, end_ms)
                    samples = selection.read(*place)
                    histograms = selection.read_rows(Table.HISTOGRAMS, *place) if has_histograms else None
                    meter.add_samples(len(samples.ts_ms) + (len(histograms.ts_ms) if histograms else 0))
                    with meter.holding(3 * int(label_offsets[end] - label_offsets[first])):
                        encoded = encode_series(labels.rows(np.arange(first, end)), samples, histograms)
                    yield encoded


def _snappy_elements(data: bytes | memoryview) -> bytes:
    """A Snappy block without its length. Elements only refer backwards, so they can follow any others."""
    return bytes(memoryview(cramjam.snappy.compress_raw(data))[len(varint(len(data))) :])


def _decode_request(body: bytes) -> tuple[list[_Query], bool]:
    """The queries, and whether to stream the reply."""
    # Few servers are read this way, and the others need not load protobuf.
    from google.protobuf.message import DecodeError

    from promlake.model.read_messages import (
        OPERATORS,
        SAMPLES_REPLY,
        STREAMED_REPLY,
        ReadMatcher,
        ReadQuery,
        ReadRequest,
    )

    try:
        if cramjam.snappy.decompress_raw_len(body) > MAX_REQUEST_BYTES:
            raise BadInputError(f"a remote-read request may hold at most {format_bytes(MAX_REQUEST_BYTES)}")
        request = ReadRequest.FromString(bytes(cramjam.snappy.decompress_raw(body)))
        _check_repeats(len(request.queries))
        messages = list(map(ReadQuery.FromString, request.queries))
        _check_repeats(sum(len(message.matchers) for message in messages))
        queries = [
            _Query(
                _in_range(query.start_ms),
                _in_range(query.end_ms),
                [
                    (m.name, OPERATORS[m.operator], m.value)
                    for m in map(ReadMatcher.FromString, query.matchers)
                ],
            )
            for query in messages
        ]
    except (cramjam.DecompressionError, DecodeError, KeyError):
        raise BadInputError("the body is not a remote-read request, compressed as a Snappy block") from None
    _check_repeats(len(request.accepted_replies))
    for accepted in request.accepted_replies or [SAMPLES_REPLY]:
        if accepted in (SAMPLES_REPLY, STREAMED_REPLY):
            return queries, accepted == STREAMED_REPLY
    raise BadInputError("a remote-read request must accept the response type SAMPLES or STREAMED_XOR_CHUNKS")


def _check_repeats(count: int) -> None:
    if count > MAX_REPEATS:
        raise BadInputError(f"a remote-read request may hold at most {MAX_REPEATS:,} queries and matchers")


def _in_range(ts_ms: int) -> int:
    return max(MIN_TIME_MS, min(ts_ms, MAX_TIME_MS))
