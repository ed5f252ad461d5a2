"""The server's side of a query's channels. Credentials and the network stay here."""

import logging
import socket
import threading
from contextlib import suppress

import orjson

from promlake.common.errors import ExecutionError, PromlakeError
from promlake.query.sql.files.listing import Listing

from .channel import CHANNELS, Message, receive, send

logger = logging.getLogger(__name__)

_MAX_CALL_BYTES = 4096


class Broker:
    """Serves one run of one query, and then closes the listing.

    DuckDB keeps only the text of an error, so `error` has the first one as it was raised.
    """

    def __init__(self, listing: Listing, control: socket.socket) -> None:
        self.error: PromlakeError | None = None
        self._listing = listing
        pairs = [socket.socketpair() for _ in range(CHANNELS)]
        self._channels = [ours for ours, _ in pairs]
        with suppress(ConnectionError):  # The runner will find that the worker has died.
            socket.send_fds(control, [b"c"], [theirs.fileno() for _, theirs in pairs])
        for _, theirs in pairs:
            theirs.close()
        threading.Thread(target=self._serve_all, name="promlake-sql-broker", daemon=True).start()

    def close(self) -> None:
        """Does not wait for a request that is under way."""
        self._listing.cancel()
        for channel in self._channels:
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)

    def _serve_all(self) -> None:
        threads = [threading.Thread(target=self._serve, args=[one], daemon=True) for one in self._channels]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self._listing.close()

    def _serve(self, channel: socket.socket) -> None:
        with channel, suppress(OSError):
            while True:
                send(channel, *self._answer(receive(channel, _MAX_CALL_BYTES)[1]))

    def _answer(self, call: bytes) -> tuple[Message, bytes]:
        try:
            answer = self._listing.ask(*orjson.loads(call))
            return (
                (Message.BYTES, answer) if isinstance(answer, bytes) else (Message.JSON, orjson.dumps(answer))
            )
        except FileNotFoundError as error:
            return Message.MISSING, str(error.filename or error).encode()
        except PromlakeError as error:
            self.error = self.error or error
        except Exception:
            logger.exception("Could not serve a SQL query's files")
            self.error = self.error or ExecutionError("a file could not be read; the server's log says why")
        return Message.FAILED, str(self.error).encode()
