"""An HTTP client for a server that a user has named."""

import re
import ssl

import httpx

from .errors import BadInputError


def open_client(
    url: str, token: str | None, timeout: httpx.Timeout, ca_file: str | None = None
) -> tuple[httpx.Client, str]:
    """Also gives the URL without its secrets. A name and password go in the URL."""
    # No message quotes what was given, which may hold a secret.
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise BadInputError("the token is not valid: it must be one line of ASCII, with no space around it")
    url = url if "://" in url else f"http://{url}"
    if re.search(r"(?s)[/?#].*@", url.partition("://")[2]):
        raise BadInputError("the URL is not valid: in a password, write / ? # as %2F %3F %23")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        verify = ssl.create_default_context(cafile=ca_file) if ca_file else True
        client = httpx.Client(base_url=url, headers=headers, timeout=timeout, verify=verify)
    except (httpx.InvalidURL, UnicodeError):
        raise BadInputError("the URL is not valid: check its host and port") from None
    except OSError as error:
        raise BadInputError(f"cannot read certificates from {ca_file}: {error}") from None
    return client, str(client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
