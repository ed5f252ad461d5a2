"""The one place where errors become HTTP replies, in Prometheus's shape."""

import math
from typing import NamedTuple

import orjson

from promlake.common.errors import (
    BadInputError,
    ExecutionError,
    IncompleteAnswerError,
    PromlakeError,
    QueryCancelledError,
    QueryTimeoutError,
    RateLimitedError,
    RetryLaterError,
    UnsupportedMediaError,
    open_files_remedy,
)

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"


class UnauthenticatedError(PromlakeError):
    """The request has no valid credentials."""


class ForbiddenError(PromlakeError):
    """The client may not do this."""


class NotFoundError(PromlakeError):
    """No such route, or no such thing behind it."""


class WrongMethodError(PromlakeError):
    """The route exists, for another HTTP method."""


class DisabledError(PromlakeError):
    """A setting must turn this route on."""


_STATUS_AND_TYPE: dict[type, tuple[int, str]] = {
    BadInputError: (400, "bad_data"),
    UnauthenticatedError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    WrongMethodError: (405, "bad_data"),
    UnsupportedMediaError: (415, "bad_data"),
    ExecutionError: (422, "execution"),
    RateLimitedError: (429, "too_many_requests"),
    QueryCancelledError: (499, "canceled"),
    DisabledError: (500, "unavailable"),
    RetryLaterError: (503, "unavailable"),
    IncompleteAnswerError: (503, "incomplete"),
    QueryTimeoutError: (503, "timeout"),
    BaseException: (500, "internal"),
}


class SmallReply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def text_reply(status: int, text: str) -> SmallReply:
    return SmallReply(status, {"content-type": TEXT}, text.encode(errors="replace") + b"\n")


def error_reply(error: BaseException, *, as_text: bool = False) -> SmallReply:
    """Senders and scrapers put a reply into their logs as it is, so they get plain text."""
    if remedy := open_files_remedy(error.__cause__ or error):
        error = RetryLaterError(f"The server has too many open files. {remedy}, or try again.")
    status, kind = next(_STATUS_AND_TYPE[cls] for cls in type(error).__mro__ if cls in _STATUS_AND_TYPE)
    message = str(error)
    if not isinstance(error, PromlakeError):
        message = f"internal error ({type(error).__name__}); the server's log has the details"
    if as_text:
        reply = text_reply(status, message)
    else:
        body = {"status": "error", "errorType": kind, "error": message.encode(errors="replace").decode()}
        reply = SmallReply(status, {"content-type": JSON}, orjson.dumps(body))
    if isinstance(error, RetryLaterError):
        reply.headers["retry-after"] = str(max(1, math.ceil(error.retry_after_seconds)))
    if isinstance(error, UnauthenticatedError):
        reply.headers["www-authenticate"] = 'Basic realm="promlake", charset="UTF-8"'
    return reply
