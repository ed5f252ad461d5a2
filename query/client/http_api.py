"""Calls to a server's HTTP API, with its errors raised as promlake's own."""

from collections.abc import Mapping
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
from promlake.query.sql.messages import INCOMPLETE_HEADER, TRUNCATED_HEADER, Format, Summary

_CONNECT_SECONDS = 10


class HttpApi:
    """A name and password go in the URL. `ca_file` holds the certificates to trust."""

    def __init__(
        self, url: str, token: str | None = None, timeout_seconds: float = 300, ca_file: str | None = None
    ) -> None:
        timeout = httpx.Timeout(timeout_seconds, connect=_CONNECT_SECONDS)
        self._http, self._shown_url = open_client(url, token, timeout, ca_file)

    def close(self) -> None:
        self._http.close()

    def sql(self, query: str, limit: int = 0) -> tuple[pa.Table, Summary]:
        """The caller must heed the summary."""
        form = {"query": query, "format": Format.ARROW, "limit": str(limit), "allow_partial": "true"}
        response = self._post("sql", form)
        summary = Summary(response.headers.get(TRUNCATED_HEADER), response.headers.get(INCOMPLETE_HEADER))
        try:
            return pa.ipc.open_stream(response.content).read_all(), summary
        except (pa.ArrowException, OSError):
            raise self._unexpected(response) from None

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

    def _post(self, endpoint: str, form: Mapping[str, str]) -> httpx.Response:
        try:
            response = self._http.post(f"api/v1/{endpoint}", data=form)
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
            f"{response.text[:200]!r}). Check the URL."
        )


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        value = orjson.loads(response.content)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}
