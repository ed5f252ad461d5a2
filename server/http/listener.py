"""The listening socket, and its TLS."""

import errno
import ipaddress
import socket
import ssl

from promlake.common.errors import PromlakeError
from promlake.common.yaml_source import ConfigError
from promlake.server.settings import Settings, split_address

_BACKLOG = 2048


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = {
            errno.EADDRINUSE: "the port is in use; stop what is using it, or choose another with --listen",
            errno.EADDRNOTAVAIL: "this machine has no such address; correct --listen",
            errno.EACCES: "ports below 1024 need privileges; choose another with --listen",
        }.get(error.errno or 0, f"{error.strerror}; correct --listen")
        raise PromlakeError(f"cannot listen on {address}: {reason}") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def exposure_warning(listener: socket.socket, settings: Settings) -> str | None:
    if is_loopback(listener):
        return None
    if settings.auth_file is None:
        return (
            f"NO AUTHENTICATION: anyone who can reach {settings.listen} can read and write all metrics, "
            "and run SQL. Set --auth-file, or listen on 127.0.0.1."
        )
    if settings.tls_cert_file is None:
        return (
            f"Credentials reach {settings.listen} unencrypted. Set --tls-cert-file, unless a proxy adds TLS."
        )
    return None


def url_of(listener: socket.socket, settings: Settings) -> str:
    """Where this machine reaches the server."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "127.0.0.1"
    scheme = "https" if settings.tls_cert_file else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def advertised_url(settings: Settings, own_url: str) -> str:
    """Where other machines reach the server."""
    if settings.advertise_url or split_address(settings.listen)[0] not in ("", "0.0.0.0", "::"):
        return settings.advertise_url or own_url
    return own_url.replace("127.0.0.1", socket.gethostname())


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """Raises ConfigError."""
    if settings.tls_cert_file is None:
        return None
    for name in ("tls_cert_file", "tls_key_file"):
        if (path := getattr(settings, name)) is not None:
            try:
                path.open("rb").close()
            except OSError as error:
                raise ConfigError(f"{name}: {path} cannot be read: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    except ssl.SSLError:
        raise ConfigError(
            "tls_cert_file and tls_key_file must hold a certificate and its own key, in PEM form and without "
            "a passphrase"
        ) from None
    return context
