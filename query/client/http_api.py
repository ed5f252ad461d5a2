"""Calls to a server's HTTP API, with its errors raised as promlake's own."""

import io
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import httpx
import orjson
import pyarrow as pa

from promlake.common.errors import (
    BadInputError,
    ExecutionError,
    IncompleteAnswerError,
    PromlakeError,
    RetryLaterError,
)
from promlake.common.http_client import open_client
from promlake.query.sql.messages import INCOMPLETE_HEADER, TRUNCATED_HEADER, Format, Parameters, Summary

_CONNECT_SECONDS = 10
_BROKEN_OFF = (
    "The answer was broken off: the query failed or timed out after its first rows, or the connection was "
    "lost. The server's log says which."
)


class HttpApi:
    """A name and password go in the URL. `ca_file` holds the certificates to trust."""

    def __init__(
        self, url: str, token: str | None = None, timeout_seconds: float = 300, ca_file: str | None = None
    ) -> None:
        timeout = httpx.Timeout(timeout_seconds, connect=_CONNECT_SECONDS)
        self._http, self._shown_url = open_client(url, token, timeout, ca_file)

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def sql(
        self, query: str, parameters: Parameters, limit: int = 0
    ) -> Iterator[tuple[pa.RecordBatchReader, Summary]]:
        """The rows come as they are read. The caller must heed the summary."""
        with self.sql_reply(query, parameters, Format.ARROW, limit) as (pieces, summary):
            yield pa.ipc.open_stream(io.BufferedReader(_PiecesFile(pieces))), summary

    @contextmanager
    def sql_reply(
        self, query: str, parameters: Parameters, wanted: Format, limit: int = 0
    ) -> Iterator[tuple[Iterator[bytes], Summary]]:
        """The pieces of its body end in an error if it was broken off."""
        form = {"query": query, "format": wanted, "limit": str(limit), "allow_partial": "true"}
        if parameters:
            form["parameters"] = _json_of(parameters)
        with closing(self._post("sql", form, stream=True)) as response:
            if response.headers.get("Content-Type") != wanted.media_type:
                raise self._unexpected(response)
            headers = response.headers
            yield _pieces_of(response), Summary(headers.get(TRUNCATED_HEADER), headers.get(INCOMPLETE_HEADER))

    def promql(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """The whole reply: of a range query if there is a `step`, else of an instant query."""
        response = self._post("query_range" if "step" in parameters else "query", parameters)
        if "data" not in (reply := _json_object(response)):
            raise self._unexpected(response)
        return reply

    def data(self, endpoint: str, form: Mapping[str, Any]) -> Any:
        """That field of the reply from any other endpoint."""
        response = self._post(endpoint, form)
        if "data" not in (reply := _json_object(response)):
            raise self._unexpected(response)
        return reply["data"]

    def _post(self, endpoint: str, form: Mapping[str, str], stream: bool = False) -> httpx.Response:
        try:
            response = self._http.send(
                self._http.build_request("POST", f"api/v1/{endpoint}", data=form), stream=stream
            )
            if response.status_code != 200:
                response.read()
        except httpx.HTTPError as error:
            raise PromlakeError(
                f"no answer from {self._shown_url}: {error}. Check the URL, and that the server is running."
            ) from None
        if response.status_code == 200:
            return response
        if (message := _json_object(response).get("error")) is None:
            raise self._unexpected(response)
        if _json_object(response).get("errorType") == "incomplete":
            raise IncompleteAnswerError(message)
        if response.status_code in (429, 503):
            wait = response.headers.get("Retry-After", "")
            raise RetryLaterError(message, float(wait) if wait.isdecimal() else 1.0)
        raise {400: BadInputError, 422: ExecutionError}.get(response.status_code, PromlakeError)(message)

    def _unexpected(self, response: httpx.Response) -> PromlakeError:
        return PromlakeError(
            f"{self._shown_url} does not answer as promlake does (HTTP {response.status_code}: "
            f"{response.read()[:200].decode(errors='replace')!r}). Check the URL."
        )


class _PiecesFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._unread = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Arrow stops reading at its stream's last mark. It would take an earlier end for that mark."""
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        if not self._unread:
            raise IncompleteAnswerError(_BROKEN_OFF)
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size


def _pieces_of(response: httpx.Response) -> Iterator[bytes]:
    try:
        yield from filter(None, response.iter_bytes())
    except httpx.HTTPError:
        raise IncompleteAnswerError(_BROKEN_OFF) from None


def _json_of(parameters: Parameters) -> str:
    """A datetime without a zone is in UTC."""
    try:
        return orjson.dumps(parameters, option=orjson.OPT_NAIVE_UTC | orjson.OPT_SERIALIZE_NUMPY).decode()
    except orjson.JSONEncodeError as error:
        raise BadInputError(f"a parameter must be a number, text, time or list: {error}") from None


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        value = orjson.loads(response.content)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}
