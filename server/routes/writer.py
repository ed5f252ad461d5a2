"""A writer's calls for query nodes. Their reads were priced there, and here meet only the caps."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Depends, Request, Response

from promlake.common.errors import BadInputError
from promlake.common.units import MIN_TIME_MS
from promlake.query.api.forwarded import ForwardedCall
from promlake.query.meter import Meter
from promlake.server.http.statuses import NotFoundError
from promlake.storage.bucket.calls.answers import ReadCall
from promlake.storage.bucket.calls.messages import MEDIA_TYPE, PATH_PREFIX, Message
from promlake.storage.read.reader import Reader
from promlake.storage.read.stored_reader import StoredReader

from .admin import require_admin_api
from .replies import ReplyResponse
from .requests import client_of, services_of

if TYPE_CHECKING:
    from promlake.storage.bucket.query_node.merged_store import MergedStore
    from promlake.storage.store import Store


async def _require_writer(request: Request) -> None:
    """Also that it is the one meant: an address can pass to another server."""
    settings = services_of(request).settings
    if settings.object_store is None or settings.role != "writer":
        raise NotFoundError("this server is not a writer of a bucket: see object_store and role")
    if request.query_params.get("writer", settings.writer_id) != settings.writer_id:
        raise NotFoundError(
            f"this server is the writer {settings.writer_id!r}: check the other's advertise_url"
        )


router = APIRouter(prefix=PATH_PREFIX.rstrip("/"), dependencies=[Depends(_require_writer)])


@router.post("/status")
async def status(request: Request) -> Response:
    services, body = services_of(request), await request.body()

    def work(reader: Reader, meter: Meter) -> Message:
        asked = Message.decode(body).header
        document = services.writer_document()
        earliest_ms = MIN_TIME_MS
        if asked.get("session") == document.session and isinstance(asked.get("count"), int):
            earliest_ms = reader.changes.earliest_ms_since(asked["count"])
        header = {
            "document": document.to_body(),
            "count": reader.change_count,
            "earliest_changed_ms": earliest_ms,
        }
        return Message(header)

    return await _serve_call(request, "status", work)


@router.post("/write")
async def write(request: Request) -> Response:
    """The results of a query node's rules, as remote write 1.0."""
    stored = services_of(request).receiver.submit(await request.body(), "", "snappy", from_rule=True)
    return _answer_with(refusal=(await asyncio.wrap_future(stored)).error)


@router.post("/replaced")
async def replaced(request: Request) -> Response:
    """For a writer that is cut off from the bucket, and so cannot see there that its name was taken."""
    notice = Message.decode(await request.body()).header
    successor_url, session = str(notice.get("successor_url"))[:200], str(notice.get("session"))

    def work(store: Any) -> None:
        store.bucket_link.claim.yield_to(successor_url, session)

    await services_of(request).maintain(work)
    return _answer_with()


@router.post("/flush")
async def flush(request: Request) -> Response:
    await services_of(request).maintain(lambda store: store.flush())
    return _answer_with()


@router.post("/delete")
async def delete(request: Request) -> Response:
    require_admin_api(request)
    body = await request.body()

    def work(store: "Store | MergedStore") -> None:
        message = Message.decode(body)
        try:
            selectors, (start_ms, end_ms) = message.selectors(), message.span_ms()
        except (LookupError, ValueError, TypeError, AttributeError):
            raise BadInputError("the message is not a call to delete") from None
        store.delete_series(selectors, start_ms, end_ms)

    await services_of(request).maintain(work)
    return _answer_with()


@router.post("/clean")
async def clean(request: Request) -> Response:
    require_admin_api(request)
    await services_of(request).maintain(lambda store: store.clean_tombstones())
    return _answer_with()


@router.post("/{operation}")
async def read(request: Request, operation: str) -> Response:
    body = await request.body()

    def work(reader: Reader, meter: Meter) -> Message:
        def charge(series: int, size_bytes: int) -> None:
            meter.add_series(series)
            meter.reserve(size_bytes)

        assert isinstance(reader, StoredReader)
        return ReadCall(operation, body).answer(reader, charge)

    return await _serve_call(request, operation[:100], work)


async def _serve_call(request: Request, name: str, work: Callable[[Reader, Meter], Message]) -> Response:
    call = ForwardedCall(name, lambda reader, meter: work(reader, meter).encode())
    return ReplyResponse(await services_of(request).reads.serve(client_of(request), call), MEDIA_TYPE)


def _answer_with(**header: Any) -> Response:
    return Response(Message(header).encode(), media_type=MEDIA_TYPE)
