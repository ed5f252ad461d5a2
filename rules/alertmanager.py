"""One Alertmanager's HTTP API, with its credentials, certificates and redirects."""

import httpx
import orjson

from .settings import RuleSettings

MAX_REDIRECTS = 10
_QUOTED_BYTES = 300


class AlertmanagerClient:
    """For one thread. The files of credentials are read for each request, so that they can be rotated."""

    def __init__(self, url: str, endpoint: str) -> None:
        self._url = url
        self._endpoint = endpoint
        self._http: httpx.Client | None = None
        self._certificates: list[bytes | None] = []

    def close(self) -> None:
        if self._http is not None:
            self._http.close()

    def post(self, alerts: list[object], settings: RuleSettings) -> tuple[int | None, str]:
        """The status, which is None if Alertmanager was not reached, and a description without secrets."""
        try:
            return self._post(orjson.dumps(alerts), settings)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            return None, str(error) or type(error).__name__

    def _post(self, body: bytes, settings: RuleSettings) -> tuple[int | None, str]:
        """httpx and Prometheus follow a 301 or a 302 with a GET, which would lose the alerts."""
        http, url = self._client_for(settings), httpx.URL(self._endpoint)
        headers = {"Content-Type": "application/json", "User-Agent": "promlake"}
        authorization, secret = settings.alertmanager_credentials(self._url)
        if authorization:
            headers["Authorization"] = authorization
        timeout = settings.alertmanager_timeout.total_seconds()
        for redirects in range(MAX_REDIRECTS + 1):
            with http.stream("POST", url, content=body, headers=headers, timeout=timeout) as reply:
                if reply.next_request is None:
                    if redirects and reply.is_success and "html" in reply.headers.get("content-type", ""):
                        return None, f"it redirects to a web page at {url.host}, perhaps to sign in"
                    answer = _describe(reply, [authorization.partition(" ")[2], secret])
                    if authorization and "Authorization" not in headers and reply.is_error:
                        answer += f", after a redirect to {url.host}, where credentials do not follow"
                    return reply.status_code, answer
            target = reply.next_request.url
            if target.host != url.host or (url.scheme, target.scheme) == ("https", "http"):
                headers.pop("Authorization", None)
            url = target
        return None, f"it redirects more than {MAX_REDIRECTS} times"

    def _client_for(self, settings: RuleSettings) -> httpx.Client:
        files = (
            settings.alertmanager_ca_file,
            settings.alertmanager_cert_file,
            settings.alertmanager_key_file,
        )
        certificates = [path.read_bytes() if path else None for path in files]
        if self._http is None or certificates != self._certificates:
            http = httpx.Client(verify=settings.alertmanager_tls(), trust_env=False)
            self.close()
            self._http, self._certificates = http, certificates
        return self._http


def _describe(reply: httpx.Response, secrets: list[str]) -> str:
    """A proxy's page of errors may repeat the request's headers."""
    start = next(reply.iter_bytes(_QUOTED_BYTES + sum(map(len, secrets))), b"").decode(errors="replace")
    for secret in filter(None, secrets):
        start = start.replace(secret, "*" * len(secret))
    return f"HTTP {reply.status_code} {start[:_QUOTED_BYTES]!r}"
