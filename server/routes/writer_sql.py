"""A writer's calls for the SQL of query nodes: lease a snapshot, ask about its files, and end the lease."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from fastapi import APIRouter, Request, Response

from promlake.common.errors import BadInputError, IncompleteAnswerError
from promlake.query.meter import Meter
from promlake.storage.bucket.calls.messages import PATH_PREFIX, Message
from promlake.storage.read.reader import Reader

from .requests import services_of
from .writer import answer_with, require_writer, serve_call

if TYPE_CHECKING:
    from promlake.query.sql.bucket.leases import Leases

router = APIRouter()

_MAX_NAME_CHARACTERS = 64


@router.post(PATH_PREFIX + "sql/open")
async def open_lease(request: Request) -> Response:
    leases, name, _ = await _read_call(request)

    def work(reader: Reader, meter: Meter) -> Message:
        # The log's records, and one hour of them as columns. The log's own bound covers any more.
        with meter.holding(min(2 * leases.log_bytes(), meter.memory_limit_bytes // 2)):
            leases.open(name)
        return Message({})

    return await serve_call(request, "sql/open", work)


@router.post(PATH_PREFIX + "sql/ask")
async def ask(request: Request) -> Response:
    leases, name, header = await _read_call(request)

    def work(reader: Reader, meter: Meter) -> Message:
        try:
            answer = leases.ask(name, *header["call"])
        except FileNotFoundError as error:
            return Message({"missing": str(error.filename)})
        except IncompleteAnswerError as error:
            return Message({"damage": str(error)})
        except (LookupError, ValueError, TypeError, OverflowError) as error:
            raise BadInputError(f"the message is not a question about files: {error!r:.200}") from None
        if isinstance(answer, bytes):
            return Message({}, {"content": np.frombuffer(answer, np.uint8)})
        return Message({"answer": answer})

    return await serve_call(request, "sql/ask", work)


@router.post(PATH_PREFIX + "sql/end")
async def end_lease(request: Request) -> Response:
    leases, name, _ = await _read_call(request)
    await asyncio.to_thread(leases.end, name)  # Not behind the guard, which could refuse it.
    return answer_with()


async def _read_call(request: Request) -> tuple["Leases", str, Mapping]:
    require_writer(request)
    leases, header = services_of(request).sql.leases, Message.decode(await request.body()).header
    assert leases is not None
    name = header.get("lease")
    if not isinstance(name, str) or len(name) > _MAX_NAME_CHARACTERS:
        raise BadInputError("the message does not name a lease")
    return leases, name, dict(header)
