"""Keeps the passwords and signatures in URLs out of what is shown."""

import re

MASK = "<secret>"

# A password may hold any character, so all up to the last @ goes.
_CREDENTIALS = re.compile(r"(?<=://).*@", re.DOTALL)
_QUERY = re.compile(r"(://[^\s?]*\?)\S+")


def masked(text: str) -> str:
    """For a URL, or a message that quotes one."""
    return _QUERY.sub(rf"\1{MASK}", _CREDENTIALS.sub(f"{MASK}@", text))
