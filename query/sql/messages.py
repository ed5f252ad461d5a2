"""What the server and a SQL worker say to each other.

The server sends a `Request` as one line of JSON. The worker answers in frames: STARTED, then either FAILED,
or RESULT, any number of DATA, and DONE.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum, StrEnum

FRAME_HEADER = struct.Struct("<BI")
MAX_FRAME_BYTES = 2**20
# The HTTP headers that carry a `Summary`.
TRUNCATED_HEADER = "X-Promlake-Truncated"
INCOMPLETE_HEADER = "X-Promlake-Incomplete"


class IncompleteAnswerWarning(UserWarning):
    """The rows may not be all, which the caller has chosen to accept."""


class Frame(IntEnum):
    STARTED = 1  # The query's process id, in digits.
    RESULT = 2  # JSON: a `Summary`.
    DATA = 3
    DONE = 4
    FAILED = 5  # JSON: a `Failure` and a message.


class Failure(StrEnum):
    BAD_INPUT = "bad_input"
    EXECUTION = "execution"
    INCOMPLETE = "incomplete"
    MEMORY = "memory"
    FILE = "file"  # Most likely one that was replaced meanwhile.


class Origin(StrEnum):
    """Where a worker's rows are."""

    DIRECTORY = "directory"
    TIERED = "tiered"  # A data directory and its bucket.
    LAKE = "lake"  # A bucket and all its writers.


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"
    ARROW = "arrow"
    PARQUET = "parquet"

    @property
    def media_type(self) -> str:
        return {
            "json": "application/json",
            "csv": "text/csv; charset=utf-8",
            "arrow": "application/vnd.apache.arrow.stream",
            "parquet": "application/vnd.apache.parquet",
        }[self]


@dataclass(frozen=True, slots=True)
class Request:
    query: str
    format: Format
    max_rows: int
    max_memory_bytes: int
    threads: int
    allow_partial: bool


@dataclass(frozen=True, slots=True)
class Summary:
    """Why a result may be incomplete: it was cut, or it has gaps, as from an absent writer."""

    truncation: str | None = None
    gaps: str | None = None

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.truncation, self.gaps) if text]

    @property
    def refusal(self) -> str:
        return f"The answer may be incomplete, so none is given: {'; '.join(self.warnings)}"
