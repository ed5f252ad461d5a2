"""Reads what a store said from the library's error, which has it only as text."""

import html
import re
from typing import NamedTuple

from promlake.common.masking import masked

_REPLY = re.compile(r"status code: ((\d{3})[^:\n]*):(.*)", re.DOTALL)
# Stores answer in XML, and some token services in JSON. Their other fields may repeat a token or a signature.
_CODE = re.compile(r'<Code>(\w+)<|"error": *"(\w+)"')
_REASON = re.compile(r'<Message>([^<\n]*)|"error_description": *"([^"\\]*)')
_DETAILS = re.compile(r"<Details>([^<\n]*)")
# What stores answer when the condition of a write does not hold.
_RACE_CODES = (
    "PreconditionFailed",
    "ConditionalRequestConflict",
    "NoSuchKey",
    "ConditionNotMet",
    "BlobAlreadyExists",
)


class Fault(NamedTuple):
    """`status` is 0 if the store did not answer. `text` is one line, and holds no secret."""

    status: int
    code: str
    text: str

    @property
    def is_lost_race(self) -> bool:
        """For a write. Azure also gives 409 and 412 for a blob that is archived, immutable or leased."""
        return self.code in _RACE_CODES if self.code else self.status != 409


def fault_of(error: Exception) -> Fault:
    message = str(error).partition("\nDebug source:")[0].strip()
    reply = _REPLY.search(message)
    if reply is None:
        return Fault(0, "", _shown(message.partition("\n")[0]))
    code, reason, details = (_field(pattern, reply[3]) for pattern in (_CODE, _REASON, _DETAILS))
    said = (reply[1], code, _shown(f"{reason} {details}".strip()))
    return Fault(int(reply[2]), code, ": ".join(filter(None, said)))


def _field(pattern: re.Pattern[str], body: str) -> str:
    found = pattern.search(body)
    return html.unescape(found[found.lastindex or 0]) if found else ""


def _shown(line: str) -> str:
    """Without the passwords and the queries of URLs, where a signature could be."""
    return "".join(filter(str.isprintable, re.sub(r"\?\S+", "", masked(line))))[:400]
