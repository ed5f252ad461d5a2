"""A token or a password that is kept in a file of its own."""

import re
from pathlib import Path

MAX_SECRET_BYTES = 4096

_TOKEN = re.compile(r"[!-~]+")


def read_secret(path: Path) -> str:
    """Raises ValueError with the rest of a sentence about the file, which never quotes it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SECRET_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot be read: {getattr(error, 'strerror', 'not a path')}") from None
    if len(data) > MAX_SECRET_BYTES:
        raise ValueError(f"holds more than {MAX_SECRET_BYTES} bytes; it must hold only the secret")
    secret = data.decode("utf-8-sig", errors="replace").strip()
    if "\ufffd" in secret or "\0" in secret:
        raise ValueError("is not UTF-8 text; save the file as UTF-8")
    if not secret:
        raise ValueError("is empty")
    return secret


def is_token(secret: str) -> bool:
    """One line of ASCII, without spaces."""
    return _TOKEN.fullmatch(secret) is not None
