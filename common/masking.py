"""Keeps the passwords and signatures in URLs out of what is shown."""

import re

MASK = "<secret>"

# A URL that was taken for a path has lost one of its two slashes.
_AFTER_SCHEME = r"(?:://|(?<=[a-z0-9]):/)"
# A password may hold any character, so all up to the last @ goes.
_CREDENTIALS = re.compile(rf"({_AFTER_SCHEME}).*@", re.DOTALL)
_QUERY = re.compile(rf"({_AFTER_SCHEME}[^\s?]*\?)\S+")


def masked(text: str) -> str:
    """For a URL, or a message that quotes one."""
    return _QUERY.sub(rf"\1{MASK}", _CREDENTIALS.sub(rf"\1{MASK}@", text))
