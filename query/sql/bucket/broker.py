"""The server's side of a query's channels. Credentials and the network stay here."""

import logging
import socket
import threading
from contextlib import suppress

from promlake.common import framing
from promlake.common.errors import ExecutionError, PromlakeError
from promlake.common.framing import Frame
from promlake.query.sql.files.listing import Listing

from .channel import CHANNELS, Answer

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
                call = framing.receive(channel.fileno(), _MAX_CALL_BYTES)
                framing.send(channel.fileno(), self._answer(call))

    def _answer(self, call: Frame) -> Frame:
        try:
            answer = self._listing.ask(call.kind, *call.fields)
            if isinstance(answer, bytes):
                return Frame(Answer.BYTES, body=answer)
            return Frame(Answer.VALUE, answer)
        except FileNotFoundError as error:
            return Frame(Answer.MISSING, str(error.filename or error))
        except PromlakeError as error:
            self.error = self.error or error
        except Exception:
            logger.exception("Could not serve a SQL query's files")
            self.error = self.error or ExecutionError("a file could not be read; the server's log says why")
        return Frame(Answer.FAILED, str(self.error))
