"""How a query node calls one writer over HTTP."""

import ssl
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from promlake.common.errors import (
    BadInputError,
    DataDirectoryError,
    OverLimitError,
    UnreachableError,
)
from promlake.common.prefetch import awaited, in_background
from promlake.storage.bucket.settings import BucketSettings

from .messages import MEDIA_TYPE, PATH_PREFIX, SAME_RELEASE, Message

_CALLS_AT_ONCE = 64
_CONNECT_SECONDS = 2.0
_CALL_SECONDS = 120.0
_LONG_CALL_SECONDS = 3600.0


class WriterError(UnreachableError):
    pass


class WriterConnections:
    """Shared by the clients of all writers."""

    def __init__(self, settings: BucketSettings) -> None:
        self._token_file = settings.writer_token_file
        try:
            self.headers()
            verify = ssl.create_default_context(cafile=settings.writer_ca_file)
        except (OSError, ValueError) as error:
            raise DataDirectoryError(f"Cannot use writer_token_file or writer_ca_file: {error}") from None
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=_CALLS_AT_ONCE)
        self.http = httpx.Client(verify=verify, trust_env=False, limits=limits)
        self.pool = ThreadPoolExecutor(_CALLS_AT_ONCE, "promlake-writers")

    def headers(self) -> dict[str, str]:
        """The token is read each time, so that it can be rotated."""
        # Compressing would cost the writer more than it saves within a cluster.
        headers = {"accept-encoding": "identity", "content-type": MEDIA_TYPE}
        if self._token_file is not None:
            token = self._token_file.read_text("utf-8-sig").strip()
            if not token or not token.isascii() or not token.isprintable():
                raise ValueError(f"{self._token_file} must hold one token, on one line")
            headers["authorization"] = f"Bearer {token}"
        return headers

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        self.http.close()


@dataclass(frozen=True)
class WriterClient:
    _connections: WriterConnections
    name: str
    url: str

    def request(
        self, method: str, path: str, timeout: float = _CALL_SECONDS, **options: Any
    ) -> httpx.Response:
        """Anything but success raises."""
        try:
            reply = self._connections.http.request(
                method,
                self.url + path,
                headers=self._connections.headers() | options.pop("headers", {}),
                timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
                **options,
            )
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
            raise WriterError(f"{self} is not answering ({error or type(error).__name__})") from None
        if reply.is_success:
            return reply
        reason = reply.text.strip()
        with suppress(ValueError, KeyError, TypeError):
            reason = reply.json()["error"]
        if reply.status_code in (401, 403):
            reason += "; set writer_token_file to a token with the cluster scope"
        if reply.status_code == 400 and SAME_RELEASE not in reason:
            reason = f"{reason[:400]}; {SAME_RELEASE}"
        if reply.status_code == 422:
            raise OverLimitError(f"at {self}: {reason[:1000]}")
        raise WriterError(f"{self} answered {reply.status_code} ({reason[:500]})")

    def call(self, operation: str, message: Message, timeout: float = _CALL_SECONDS) -> Message:
        reply = self.request(
            "POST", PATH_PREFIX + operation, timeout, params={"writer": self.name}, content=message.encode()
        )
        try:
            return Message.decode(reply.content)
        except BadInputError as error:
            raise WriterError(f"{self} gave a wrong answer ({error})") from None

    def start(self, operation: str, message: Message) -> Future[Message]:
        return self._connections.pool.submit(self.call, operation, message)

    def start_long(self, operation: str, message: Message) -> Future[Message]:
        return in_background(lambda: self.call(operation, message, _LONG_CALL_SECONDS), "promlake-writers")

    def ask(self, operation: str, message: Message, checkpoint: Callable[[], None]) -> Message:
        return awaited(self.start(operation, message), checkpoint)

    def __str__(self) -> str:
        return f"the writer {self.name!r} at {self.url}"
