"""OTLP over HTTP. Like remote write, it is outside FastAPI."""

import asyncio
import logging
import time

import orjson

from promlake.common.errors import (
    BadInputError,
    PromlakeError,
    RetryLaterError,
    TooLargeError,
    UnsupportedMediaError,
)
from promlake.common.units import KIB
from promlake.ingest.otlp import wire
from promlake.ingest.otlp.translator import Translated
from promlake.model.tables import Table
from promlake.server.http.access import OTLP_PATH
from promlake.server.http.exchange import ClientLeftError, Exchange
from promlake.server.http.metrics import HttpMetrics
from promlake.server.http.statuses import JSON, SmallReply, WrongMethodError, error_reply
from promlake.server.services import Services

from .narrowing import labels_to_add
from .write import body_budget, team_of

logger = logging.getLogger(__name__)

_PROTOBUF = "application/x-protobuf"
# What a request is charged however small it is, so that the queue has a bounded length.
_MIN_REQUEST_BYTES = 4 * KIB


class OtlpRoute:
    def __init__(self, services: Services, metrics: HttpMetrics) -> None:
        self._services = services
        self._metrics = metrics
        self._budget = body_budget(services)
        self._queued_bytes = 0

    async def handle(self, exchange: Exchange) -> None:
        started, headers = time.perf_counter(), exchange.headers
        media_type = headers.get(b"content-type", b"").decode("latin-1").partition(";")[0].strip().lower()
        try:
            rejected, message = await self._export(exchange, media_type)
            reply = _success(rejected, message, media_type == JSON)
        except ClientLeftError:
            return
        except Exception as error:
            if not isinstance(error, PromlakeError):
                logger.exception("An OTLP request failed")
            reply = _failure(error, media_type == JSON)
        exchange.send(reply)
        self._metrics.observe(OTLP_PATH, reply.status, time.perf_counter() - started)

    async def _export(self, exchange: Exchange, media_type: str) -> tuple[int, str]:
        """How many data points were refused, and why."""
        if exchange.method != "POST":
            raise WrongMethodError(f"{OTLP_PATH} takes POST, not {exchange.method}")
        encoding = exchange.headers.get(b"content-encoding", b"").decode("latin-1").strip().lower()
        if media_type not in (_PROTOBUF, JSON):
            raise UnsupportedMediaError(
                f"Content-Type must be {_PROTOBUF} or {JSON}, not {media_type[:100]!r}"
            )
        if encoding not in ("", "identity", "gzip"):
            raise UnsupportedMediaError(f"Content-Encoding must be gzip or absent, not {encoding[:100]!r}")
        body = await self._budget.read_body(exchange)
        self._budget.give_back(len(body))
        size_bytes, settings = max(len(body), _MIN_REQUEST_BYTES), self._services.settings
        if self._queued_bytes and self._queued_bytes + size_bytes > settings.max_write_queue_size // 4:
            raise RetryLaterError("OTLP requests arrive faster than they are stored. Send the request again")
        self._queued_bytes += size_bytes
        try:
            translated = await self._translate(body, media_type == JSON, encoding == "gzip")
            return await self._store(translated, exchange)
        finally:
            self._queued_bytes -= size_bytes

    async def _translate(self, body: bytes, is_json: bool, is_gzip: bool) -> Translated:
        services = self._services
        try:
            return await asyncio.wrap_future(
                services.translator.submit(body, is_json, is_gzip, services.settings)
            )
        except BadInputError as error:
            services.receiver.note_failure(error)
            raise

    async def _store(self, translated: Translated, exchange: Exchange) -> tuple[int, str]:
        for refusal in translated.refusals:
            self._services.receiver.note_refusal(refusal)
        held_bytes = sum(map(len, translated.bodies + translated.info_bodies))
        self._queued_bytes += held_bytes
        try:
            # Together, so that they can share a write to the disk.
            (written, errors), (_, info_errors) = await asyncio.gather(
                self._submit(translated.bodies, exchange), self._submit(translated.info_bodies, exchange)
            )
        finally:
            self._queued_bytes -= held_bytes
        lines = [*(refusal.line for refusal in translated.refusals), *errors, *info_errors]
        if lines and not written:  # Some SDKs never show a partial success.
            raise BadInputError("\n".join(lines))
        rejected = sum(refusal.points for refusal in translated.refusals) + translated.samples - written
        return min(rejected, translated.points), "\n".join(lines)

    async def _submit(self, bodies: list[bytes], exchange: Exchange) -> tuple[int, list[str]]:
        """How many samples were written, and why the others were not."""
        team, extra_labels, written, errors = team_of(exchange), labels_to_add(exchange), 0, []
        for body in bodies:  # In turn, so that remote write comes in between.
            stored = self._services.receiver.submit(body, "", "snappy", team=team, extra_labels=extra_labels)
            outcome = await asyncio.wrap_future(stored)
            written += outcome.written[Table.SAMPLES] + outcome.written[Table.HISTOGRAMS]
            errors += [outcome.error] if outcome.error else []
        return written, errors


def _success(rejected: int, message: str, is_json: bool) -> SmallReply:
    """An ExportMetricsServiceResponse."""
    if is_json:
        partial = {"rejectedDataPoints": str(rejected), "errorMessage": message}
        return SmallReply(
            200, {"content-type": JSON}, orjson.dumps({"partialSuccess": partial} if message else {})
        )
    partial_fields = b"\x08" + wire.varint(rejected) + wire.delimited(2, message.encode())
    return SmallReply(200, {"content-type": _PROTOBUF}, wire.delimited(1, partial_fields) if message else b"")


def _failure(error: Exception, is_json: bool) -> SmallReply:
    """A google.rpc.Status, whose code OTLP does not use."""
    status, headers, text = error_reply(error, as_text=True)
    message = text.removesuffix(b"\n")
    body = orjson.dumps({"message": message.decode()}) if is_json else wire.delimited(2, message)
    headers["content-type"] = JSON if is_json else _PROTOBUF
    return SmallReply(413 if isinstance(error, TooLargeError) else status, headers, body)
