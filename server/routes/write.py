"""Remote write. It is the busiest route by far, so it is outside FastAPI."""

import asyncio
import logging
import time
from urllib.parse import parse_qs

from promlake.common.errors import BadInputError, PromlakeError
from promlake.ingest.teams.gate import Team
from promlake.model.tables import Table
from promlake.server.http.access import WRITE_PATH
from promlake.server.http.bodies import BufferBudget
from promlake.server.http.exchange import ClientLeftError, Exchange
from promlake.server.http.metrics import HttpMetrics
from promlake.server.http.statuses import SmallReply, WrongMethodError, error_reply, text_reply
from promlake.server.services import Services

from .narrowing import labels_to_add

logger = logging.getLogger(__name__)

_WRITTEN_HEADERS = {table: f"x-prometheus-remote-write-{table}-written" for table in Table}
_SHOWN_SELECTOR_CHARACTERS = 300
_VMAGENT_HEADER = b"x-victoriametrics-remote-write-version"


def body_budget(services: Services) -> BufferBudget:
    """Each route has its own, so that one's large bodies never push out the other's."""
    return BufferBudget(
        lambda: services.settings.max_write_body_size,
        lambda size_bytes: services.receiver.check_body_size(size_bytes),
    )


class WriteRoute:
    def __init__(self, services: Services, metrics: HttpMetrics) -> None:
        self._services = services
        self._metrics = metrics
        self._budget = body_budget(services)

    async def handle(self, exchange: Exchange) -> None:
        started = time.perf_counter()
        written: dict[Table, int] = {}
        try:
            reply, written = await self._write(exchange)
        except ClientLeftError:
            return
        except Exception as error:
            if not isinstance(error, PromlakeError):
                logger.exception("A write failed")
            reply = error_reply(error, as_text=True)
        if reply.status == 400 and _VMAGENT_HEADER in exchange.headers:
            # It would take 400 for a refusal of zstd, and send Snappy from then on. 409 only drops the batch.
            reply = reply._replace(status=409)
        for table, header in _WRITTEN_HEADERS.items():
            reply.headers[header] = str(written.get(table, 0))
        exchange.send(reply)
        self._metrics.observe(WRITE_PATH, reply.status, time.perf_counter() - started)

    async def _write(self, exchange: Exchange) -> tuple[SmallReply, dict[Table, int]]:
        headers, options = exchange.headers, exchange.query.split(b"&")
        if b"get_vm_proto_version=1" in options:  # An older vmagent, asking whether it may send zstd.
            return SmallReply(200, {}, b"1"), {}
        if exchange.method != "POST":
            raise WrongMethodError(f"{WRITE_PATH} takes POST, not {exchange.method}")
        receiver, gaps_ms = self._services.receiver, _range_to_fill(exchange.query)
        body = await self._budget.read_body(exchange)
        # From here on, the receiver's own bound on its queue holds.
        self._budget.give_back(len(body))
        stored = receiver.submit(
            body,
            headers.get(b"content-type", b"").decode("latin-1"),
            headers.get(b"content-encoding", b"").decode("latin-1"),
            gaps_ms=gaps_ms,
            team=team_of(exchange),
            extra_labels=labels_to_add(exchange),
        )
        outcome = await asyncio.wrap_future(stored)
        reply = SmallReply(204, {}, b"") if outcome.error is None else text_reply(400, outcome.error)
        if gaps_ms is not None:
            reply.headers["x-promlake-stored"] = str(outcome.stored)
            reply.headers["x-promlake-overlapping"] = str(outcome.overlapping)
        return reply, outcome.written


def team_of(exchange: Exchange) -> Team | None:
    account = exchange.account
    if account.view is None:
        return Team(account.name, (), "", account.max_active_series) if account.max_active_series else None
    text = " or ".join(account.view.filters)[:_SHOWN_SELECTOR_CHARACTERS]
    return Team(account.name, account.view.selectors, text, account.max_active_series)


def _range_to_fill(query: bytes) -> tuple[int, int] | None:
    if b"fill_" not in query:
        return None
    given = parse_qs(query.decode("latin-1"))
    try:
        return int(given["fill_from"][0]), int(given["fill_to"][0])
    except (KeyError, ValueError):
        raise BadInputError("give both fill_from and fill_to, in Unix milliseconds") from None
