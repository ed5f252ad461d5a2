"""Prometheus's remote read, answered with the response type SAMPLES."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import cramjam
import numpy as np
import orjson
import re2

from promlake.common.arrays import offsets_of, ranges_within
from promlake.common.errors import BadInputError, OverLimitError
from promlake.common.units import MAX_TIME_MS, MIB, MIN_TIME_MS, format_bytes
from promlake.model.matchers import Matcher, MatchOp
from promlake.model.tables import Table
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.guard.refusals import check_reply_bytes
from promlake.query.meter import Cost, Meter

from .completeness import only_if_complete
from .external_labels import with_external_labels
from .remote_read_encoding import encode_series, varint

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader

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
_SAMPLES_RESPONSE = 0
_OPERATORS = (MatchOp.EQUAL, MatchOp.NOT_EQUAL, MatchOp.REGEX, MatchOp.NOT_REGEX)
_VARINT, _LENGTH_DELIMITED = 0, 2
_RESULTS_KEY = b"\x0a"


class _Query(NamedTuple):
    start_ms: int
    end_ms: int
    matchers: list[tuple[str, MatchOp, str]]


class RemoteRead(Read):
    """Raises BadInputError for a body that is not a Snappy-compressed ReadRequest."""

    # It is compressed already.
    may_compress = False

    def __init__(self, body: bytes, external_labels: Mapping[str, str]) -> None:
        self._external_labels = external_labels
        self._queries = _decode_request(body)
        selectors = (
            ",".join(f"{name}{op}{orjson.dumps(value).decode()}" for name, op, value in query.matchers)
            for query in self._queries
        )
        super().__init__(Kind.REMOTE_READ, " ".join(f"{{{selector}}}" for selector in selectors))

    def parse(self) -> list[SelectorRange]:
        return [
            SelectorRange([self._matcher(*each) for each in query.matchers], query.start_ms, query.end_ms)
            for query in self._queries
        ]

    def estimate(self, attempt: Attempt) -> Cost:
        reader, meter = attempt.reader, attempt.meter
        series = samples = 0
        for selector, start_ms, end_ms in self.ranges:
            if start_ms > end_ms:
                continue
            with meter.holding(reader.count_series([selector], start_ms, end_ms) * _BYTES_PER_SERIES):
                selection = reader.select([selector], start_ms, end_ms)
                series += len(selection)
                samples += selection.estimate_samples(start_ms, end_ms)
        return Cost(series, samples)

    def answer(self, attempt: Attempt) -> Iterator[bytes]:
        return only_if_complete(attempt.reader, self._chunks(attempt.reader, attempt.meter))

    def _chunks(self, reader: Reader, meter: Meter) -> Generator[bytes, None, None]:
        """The reply starts with its own length, so all of it is held, compressed, before any is sent."""
        blocks: list[bytes] = []
        reply_bytes = 0
        for scan in self.ranges:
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

    def _matcher(self, name: str, op: MatchOp, value: str) -> Matcher:
        if op is MatchOp.EQUAL and value and self._external_labels.get(name) == value:
            return Matcher(name, MatchOp.REGEX, "|" + re2.escape(value))
        return Matcher(name, op, value)

    def _encoded_series(self, reader: Reader, scan: SelectorRange, meter: Meter) -> Iterator[memoryview]:
        start_ms, end_ms = scan.start_ms, scan.end_ms
        if start_ms > end_ms:
            return
        selection = reader.select([scan.selector], start_ms, end_ms)
        meter.add_series(len(selection))
        labels = with_external_labels(selection.labels, self._external_labels)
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


def _decode_request(body: bytes) -> list[_Query]:
    from google.protobuf.message import DecodeError

    try:
        if cramjam.snappy.decompress_raw_len(body) > MAX_REQUEST_BYTES:
            raise BadInputError(f"a remote-read request may hold at most {format_bytes(MAX_REQUEST_BYTES)}")
        request = _Fields(bytes(cramjam.snappy.decompress_raw(body)))
        queries = [_decode_query(_Fields(message)) for message in request.repeated(1, _LENGTH_DELIMITED)]
    except (cramjam.DecompressionError, DecodeError, UnicodeDecodeError, IndexError):
        raise BadInputError("the body is not a remote-read request, compressed as a Snappy block") from None
    if sum(len(query.matchers) for query in queries) > MAX_REPEATS:
        raise _too_many()
    accepted = [*request.repeated(2, _VARINT), *b"".join(request.repeated(2, _LENGTH_DELIMITED))]
    if accepted and _SAMPLES_RESPONSE not in accepted:
        raise BadInputError("promlake answers remote read with the response type SAMPLES: turn streaming off")
    return queries


def _decode_query(query: _Fields) -> _Query:
    matchers = [_Fields(message) for message in query.repeated(3, _LENGTH_DELIMITED)]
    return _Query(
        query.time_ms(1),
        query.time_ms(2),
        [(matcher.text(2), _OPERATORS[matcher.number(1)], matcher.text(3)) for matcher in matchers],
    )


def _too_many() -> BadInputError:
    return BadInputError(f"a remote-read request may hold at most {MAX_REPEATS:,} queries and matchers")


class _Fields:
    """A message's fields by number. Three small messages do not call for a generated schema."""

    def __init__(self, message: bytes) -> None:
        from google.protobuf.empty_pb2 import Empty
        from google.protobuf.unknown_fields import UnknownFieldSet

        self._fields: Any = UnknownFieldSet(Empty.FromString(message))
        if len(self._fields) > MAX_REPEATS:
            raise _too_many()

    def repeated(self, number: int, wire_type: int) -> list[Any]:
        return [
            field.data
            for field in self._fields
            if (field.field_number, field.wire_type) == (number, wire_type)
        ]

    def number(self, number: int) -> int:
        return [0, *self.repeated(number, _VARINT)][-1]

    def time_ms(self, number: int) -> int:
        signed = (self.number(number) + 2**63) % 2**64 - 2**63
        return max(MIN_TIME_MS, min(signed, MAX_TIME_MS))

    def text(self, number: int) -> str:
        return [b"", *self.repeated(number, _LENGTH_DELIMITED)][-1].decode()
