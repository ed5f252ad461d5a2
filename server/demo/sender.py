"""Sends a fleet's requests as Prometheus does: shards side by side, each in order, retrying a 5xx."""

import functools
import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

from promlake.common.errors import PromlakeError
from promlake.common.units import now_ms

from .fleet import EncodedRequest, Fleet, Round

_HEAD = (
    "POST {} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\nContent-Type: application/x-protobuf\r\n"
    "Content-Encoding: snappy\r\nX-Prometheus-Remote-Write-Version: 0.1.0\r\n\r\n"
)
_USUAL_REPLY_BYTES = 1024
_TIMEOUT_SECONDS = 120
# How long to go on retrying: a server that is overloaded gets longer than one that is not there.
_OVERLOAD_SECONDS = 300
_ABSENCE_SECONDS = 30


class WriteFailedError(PromlakeError):
    """A request was refused, or the server stayed away for too long."""


@dataclass
class Totals:
    samples: int = 0  # Acknowledged ones.
    requests: int = 0
    body_bytes: int = 0
    retries: int = 0
    max_lag_ms: int = 0  # How long after it was due a live request was acknowledged.
    last_lag_ms: int = 0


class Sender:
    """Once `stopped` is set, the sending methods return early. A write that fails sets it."""

    def __init__(self, write_url: str, stopped: threading.Event | None = None) -> None:
        self.totals = Totals()
        self.stopped = stopped or threading.Event()
        self._url = urlsplit(write_url)
        self._lock = threading.Lock()

    def send_history(
        self, fleet: Fleet, end_ms: int, on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Everything up to `end_ms`, as fast as possible, with many samples in each series' entry."""
        self.send([iter([fleet.metadata()])])
        while (scrapes := (end_ms - fleet.now_ms) // fleet.interval_ms) > 0 and not self.stopped.is_set():
            self.send(fleet.scrape(scrapes))
            on_progress()

    def send_live(self, fleet: Fleet, clock_ms: Callable[[], int] = now_ms) -> None:
        """Scrape after scrape, in real time, until stopped."""
        while not self.stopped.is_set():
            self.send(fleet.scrape(), clock_ms)

    def send(self, requests: Round, clock_ms: Callable[[], int] | None = None) -> None:
        """With a clock, each request waits until it is due."""
        with ThreadPoolExecutor(len(requests), "shard") as pool:
            try:
                for shard in [pool.submit(self._send_shard, shard, clock_ms) for shard in requests]:
                    shard.result()
            except BaseException:
                self.stopped.set()
                raise

    def _send_shard(self, requests: Iterable[EncodedRequest], clock_ms: Callable[[], int] | None) -> None:
        connection = http.client.HTTPConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        try:
            upcoming = iter(requests)
            request = next(upcoming, None)
            while request is not None:
                paced = clock_ms if request.due_ms else None
                if self.stopped.wait(max(request.due_ms - paced(), 0) / 1000 if paced else 0):
                    return
                # Made while the server works. A real sender has cores of its own for that.
                following = functools.cache(functools.partial(next, upcoming, None))
                if not self._post(connection, request.body, following):
                    return
                with self._lock:
                    self.totals.samples += request.samples
                    self.totals.requests += 1
                    self.totals.body_bytes += len(request.body)
                    if paced:
                        self.totals.last_lag_ms = paced() - request.due_ms
                        self.totals.max_lag_ms = max(self.totals.max_lag_ms, self.totals.last_lag_ms)
                request = following()
        finally:
            connection.close()

    def _post(
        self, connection: http.client.HTTPConnection, body: bytes, meanwhile: Callable[[], object]
    ) -> bool:
        """Whether it was acknowledged before the sender was stopped."""
        failing_since, pause_seconds = None, 0.03
        while True:
            reused = connection.sock is not None
            try:
                connection.send(_HEAD.format(self._url.path, self._url.netloc, len(body)).encode() + body)
                meanwhile()
                status, text = _read_reply(connection.sock)
                problem = f"{status} {text}"
                if status < 300:
                    return True
                if status < 500:
                    raise WriteFailedError(f"{self._url.geturl()} refused a write: {problem}")
                patience_seconds = _OVERLOAD_SECONDS
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if reused:  # The server may close a connection that has been idle.
                    continue
                problem, patience_seconds = str(error), _ABSENCE_SECONDS
            failing_since = failing_since or time.monotonic()
            if time.monotonic() > failing_since + patience_seconds:
                raise WriteFailedError(f"{self._url.geturl()} takes no writes: {problem}")
            with self._lock:
                self.totals.retries += 1
            if self.stopped.wait(pause_seconds):
                return False
            pause_seconds = min(pause_seconds * 2, 0.25)


def _read_reply(connection: socket.socket) -> tuple[int, str]:
    """The usual one is not parsed, which would take CPU that the server under test needs."""
    start = connection.recv(_USUAL_REPLY_BYTES, socket.MSG_PEEK)
    if start.startswith(b"HTTP/1.1 204 ") and start.endswith(b"\r\n\r\n"):
        connection.recv(len(start))
        return 204, ""
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()[:1000].decode(errors="replace").strip()
