"""Who may call what. The path alone decides, so a new route is closed until a client has a scope."""

import base64
import functools
import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from promlake.server.settings import Settings, split_address

from .credentials import ANYONE, Account, Credentials, Permission
from .listener import tls_context
from .statuses import ForbiddenError, UnauthenticatedError
from .team_routes import keeps_to_view

WRITE_PATH = "/api/v1/write"
OTLP_PATH = "/api/v1/otlp/v1/metrics"

_HOST = re.compile(r"\[([0-9a-f:.]+)\](?::[0-9]*)?|([\w.-]+?)\.?(?::[0-9]*)?", re.ASCII)
_MAX_HOST_BYTES = 300


def permission_for(path: str) -> Permission:
    if path in (WRITE_PATH, OTLP_PATH):
        return Permission.WRITE
    if path.startswith(("/api/v1/admin/", "/-/")):
        return Permission.ADMIN
    if path.startswith("/api/v1/writer/"):
        return Permission.CLUSTER
    return Permission.SQL if path.startswith("/api/v1/sql") else Permission.READ


class Access:
    """Raises ConfigError if the file of credentials, or the certificate, is wrong."""

    def __init__(self, settings: Settings, is_loopback: bool = True) -> None:
        self.tls = tls_context(settings)
        self.is_loopback = is_loopback
        self._credentials = Credentials(settings.auth_file) if settings.auth_file else None
        self._external_host = urlsplit(settings.external_url or "").netloc.lower()
        self.path_prefix = unquote(urlsplit(settings.external_url or "").path)
        urls = (settings.external_url, settings.advertise_url)
        names = (split_address(settings.listen)[0], *(urlsplit(url or "").hostname for url in urls))
        self._own_names = {name.lower().rstrip(".") for name in (*names, *settings.allowed_hosts) if name}
        # On other interfaces, senders use names that this server cannot know.
        self._checks_host = bool(settings.allowed_hosts) or (is_loopback and self._credentials is None)

    def check_host(self, headers: Mapping[bytes, bytes]) -> None:
        """A stranger can point a name of theirs at this address, and their page may then read replies."""
        if self._checks_host and not self._is_own_host(headers):
            raise _foreign_host(headers)

    def admit(self, path: str, headers: Mapping[bytes, bytes]) -> Account:
        needed = permission_for(path)
        if needed in (Permission.ADMIN, Permission.WRITE, Permission.CLUSTER):
            self._refuse_other_origins(headers)
        if self._credentials is None:
            return ANYONE
        account = _authenticate(self._credentials, headers.get(b"authorization", b""))
        if needed not in account.permissions:
            raise ForbiddenError(f"{account.name} lacks the {needed} scope: add it in auth_file, and reload")
        if account.view is not None and not keeps_to_view(path):
            raise ForbiddenError(
                f"{account.name} has a selector, and {path[:200]} cannot be limited to its series: "
                "use a client without one"
            )
        return account

    @property
    def accounts(self) -> list[Account]:
        """One for each name."""
        return list(self._credentials.by_name.values()) if self._credentials else []

    def _refuse_other_origins(self, headers: Mapping[bytes, bytes]) -> None:
        """Browsers set these two headers, and a page cannot change them. Other clients send neither."""
        site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
        if site is None and origin is None:
            return
        host = headers.get(b"host", b"").decode("latin-1").lower()
        origin_host = (origin or b"").decode("latin-1").lower().partition("://")[2]
        if origin_host and origin_host == self._external_host:
            return
        if not (site in (b"same-origin", b"none") if site else origin_host == host):
            raise ForbiddenError("a web page from another origin may not make this call")
        if self._credentials is None and not self._is_own_host(headers):
            raise _foreign_host(headers)

    def _is_own_host(self, headers: Mapping[bytes, bytes]) -> bool:
        # A browser always sends the header.
        host = headers.get(b"host", b"localhost")
        if len(host) > _MAX_HOST_BYTES:
            return False
        name = _name_in(host)
        return name in self._own_names or _is_nobodys_name(name)


def _foreign_host(headers: Mapping[bytes, bytes]) -> ForbiddenError:
    host = headers[b"host"][:100].decode("latin-1")
    return ForbiddenError(
        f"the Host header {host!r} is not a name of this server. Use localhost or its IP address. Behind a "
        "reverse proxy, set external_url to the address that people use, or add the name to allowed_hosts."
    )


def _authenticate(credentials: Credentials, authorization: bytes) -> Account:
    scheme, _, secret = authorization.partition(b" ")
    if scheme.lower() == b"bearer":
        account = credentials.by_token(secret.strip())
    elif scheme.lower() == b"basic":
        try:
            pair = base64.b64decode(secret)
        except ValueError:
            pair = b""
        # A token also serves as a password, since that is all a browser's dialog can ask for.
        account = credentials.by_password(pair) or credentials.by_token(pair.partition(b":")[2])
    else:
        raise UnauthenticatedError("this server needs a bearer token, or a name and password")
    if account is None:
        raise UnauthenticatedError("these credentials are not in the server's auth_file")
    return account


@functools.lru_cache(maxsize=256)
def _name_in(host: bytes) -> str:
    found = _HOST.fullmatch(host.decode("latin-1").lower())
    return (found[1] or found[2]) if found else ""


@functools.lru_cache(maxsize=256)
def _is_nobodys_name(name: str) -> bool:
    """No DNS server decides where it leads."""
    try:
        return name == "localhost" or ipaddress.ip_address(name) is not None
    except ValueError:
        return False
