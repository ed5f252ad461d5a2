"""The two servers of an import."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import cramjam
import httpx
import orjson
from google.protobuf.message import DecodeError

from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.http_client import open_client
from promlake.common.units import DAY_MS, MIB, SECOND_MS, format_duration, format_time, parse_duration_ms
from promlake.model.matchers import Selector
from promlake.model.read_messages import OPERATORS, ReadMatcher, ReadQuery, ReadReply, ReadRequest, SeriesList

from .span import TimeSpan

_RETRY_PAUSES_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60)
_TIMEOUT_SECONDS = 120
_WRITE_BYTES = 4 * MIB
_PROTOBUF = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
_OPERATOR_NUMBERS = {operator: number for number, operator in OPERATORS.items()}


class Written(NamedTuple):
    """Of one request: the samples stored, those that were there already, and why some were refused."""

    stored: int
    overlapping: int
    refusal: str | None


class _Endpoint:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._client, self.name = open_client(url, token and token.strip(), httpx.Timeout(_TIMEOUT_SECONDS))
        self._has_answered = False

    def close(self) -> None:
        self._client.close()

    def _send(self, method: str, path: str, *, also_accept: int = 200, **options: Any) -> httpx.Response:
        """Waits out a restart or an overload, but not a server that never answered."""
        pauses = iter(_RETRY_PAUSES_SECONDS)
        while True:
            try:
                reply = self._client.request(method, path, **options)
            except httpx.HTTPError as error:
                trouble, may_pass = f"could not be reached: {error}", self._has_answered
            else:
                self._has_answered = True
                if reply.is_success or reply.status_code == also_accept:
                    return reply
                trouble = f"answered {reply.status_code}: {reply.text[:500].strip()}"
                may_pass = reply.is_server_error or reply.status_code == 429
            if not may_pass or (pause := next(pauses, None)) is None:
                raise PromlakeError(f"{self.name}{path} {trouble}")
            time.sleep(pause)

    def _data(self, method: str, path: str, **options: Any) -> Any:
        try:
            return orjson.loads(self._send(method, path, **options).content)["data"]
        except (ValueError, KeyError, TypeError):
            raise PromlakeError(f"{self.name}{path} is not a Prometheus API: check the URL") from None


class ImportSource(_Endpoint):
    def count_series(self, selector: Selector, span: TimeSpan, limit: int) -> int:
        """May stop counting at `limit`."""
        return len(
            self._data("POST", "/api/v1/series", data=_lookup(selector, span) | {"limit": limit}) or ()
        )

    def label_names(self, selector: Selector, span: TimeSpan) -> list[str]:
        return self._data("POST", "/api/v1/labels", data=_lookup(selector, span)) or []

    def label_values(self, name: str, selector: Selector, span: TimeSpan) -> list[str]:
        path = f"/api/v1/label/{quote(name, safe='')}/values"
        return self._data("GET", path, params=_lookup(selector, span)) or []

    def read(self, selector: Selector, span: TimeSpan) -> bytes:
        """A SeriesList, with the source's external labels added, as its remote write does."""
        query = ReadQuery(start_ms=span.start_ms, end_ms=span.end_ms)
        for matcher in selector:
            message = ReadMatcher(
                operator=_OPERATOR_NUMBERS[matcher.op], name=matcher.name, value=matcher.value
            )
            query.matchers.append(message.SerializeToString())
        request = ReadRequest(queries=[query.SerializeToString()])
        headers = _PROTOBUF | {"X-Prometheus-Remote-Read-Version": "0.1.0", "Accept-Encoding": "snappy"}
        reply = self._send("POST", "/api/v1/read", content=_compressed(request), headers=headers)
        with suppress(cramjam.DecompressionError, DecodeError):
            return b"".join(ReadReply.FromString(bytes(cramjam.snappy.decompress_raw(reply.content))).results)
        raise PromlakeError(f"{self.name} did not answer in the remote-read format: check the URL")


class ImportTarget(_Endpoint):
    def require_retention(self, start_ms: int, now_ms: int) -> None:
        """Raises unless it would keep samples from `start_ms` on."""
        try:
            retention_ms = parse_duration_ms(
                self._data("GET", "/api/v1/status/runtimeinfo")["storageRetention"]
            )
        except (ValueError, KeyError, TypeError):
            raise PromlakeError(f"{self.name} does not tell its retention: is it a promlake?") from None
        if retention_ms and start_ms < now_ms - retention_ms:
            # Both leave a margin, since the oldest samples go on ageing until they are copied.
            needed_days, fitting_ms = (now_ms - start_ms) // DAY_MS + 2, retention_ms - retention_ms // 30
            raise BadInputError(
                f"the range starts at {format_time(start_ms)}, but {self.name} keeps only "
                f"{format_duration(retention_ms)}. Start it with --retention {needed_days}d or more, "
                f"or leave out the oldest samples with --start now-{format_duration(fitting_ms)}"
            )

    def fill_gaps(self, series: bytes, span: TimeSpan) -> Iterator[Written]:
        """Writes a SeriesList of any size."""
        return (self.write(_compressed(part), span) for part in _parts(series))

    def write(self, body: bytes, span: TimeSpan) -> Written:
        """The samples outside the span are not stored: they show how far apart those at its ends are."""
        options = {"params": {"fill_from": span.start_ms, "fill_to": span.end_ms}, "headers": _PROTOBUF}
        reply = self._send("POST", "/api/v1/write", also_accept=400, content=body, **options)
        stored, overlapping = (
            int(reply.headers.get(f"X-Promlake-{n}", 0)) for n in ("Stored", "Overlapping")
        )
        return Written(stored, overlapping, None if reply.is_success else reply.text.strip())


def selector_text(selector: Selector) -> str:
    def quoted(text: str) -> str:
        return orjson.dumps(text).decode()

    # Prometheus 2 does not read quoted names.
    names = (m.name if m.name.isascii() and m.name.isidentifier() else quoted(m.name) for m in selector)
    return "{" + ",".join(f"{n}{m.op}{quoted(m.value)}" for n, m in zip(names, selector, strict=True)) + "}"


def _lookup(selector: Selector, span: TimeSpan) -> dict[str, Any]:
    # A second to spare, since Prometheus may round fractions down.
    start, end = span.start_ms // SECOND_MS, span.end_ms // SECOND_MS + 1
    return {"match[]": selector_text(selector), "start": start, "end": end}


def _parts(series: bytes) -> Iterator[Any]:
    """Cuts a SeriesList into ones that a write may hold."""
    part, part_bytes = SeriesList(), 0
    for one in SeriesList.FromString(series).series:
        if part_bytes and part_bytes + len(one) > _WRITE_BYTES:
            yield part
            part, part_bytes = SeriesList(), 0
        part.series.append(one)
        part_bytes += len(one)
    if part_bytes:
        yield part


def _compressed(message: Any) -> bytes:
    return bytes(cramjam.snappy.compress_raw(message.SerializeToString()))
