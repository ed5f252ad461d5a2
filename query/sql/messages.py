"""What the server and a SQL worker say to each other.

The server sends a `WorkerRequest`. The worker answers with STARTED, then either FAILED, or RESULT, any
number of DATA, and DONE or FAILED. In between, it may send a QUESTION, for which it awaits an `Answer`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

# A worker runs clients' SQL, so the server takes no larger frame from it.
MAX_FRAME_BYTES = 16 * 2**20
DATA_BYTES = 2**20
# The HTTP headers that carry a `Summary`.
TRUNCATED_HEADER = "X-Promlake-Truncated"
INCOMPLETE_HEADER = "X-Promlake-Incomplete"

# The values for a statement's `?` or `$name`.
Parameters = list[Any] | dict[str, Any] | None


class IncompleteAnswerWarning(UserWarning):
    """The rows may not be all, which the caller has chosen to accept."""


class Reply(StrEnum):
    """The kinds of frame that a worker sends."""

    STARTED = "started"  # With the id of the query's process.
    QUESTION = "question"  # With what a `ReaderSource` is to be asked.
    RESULT = "result"  # With a `Summary`.
    DATA = "data"  # Its body is the next piece of the result.
    DONE = "done"
    FAILED = "failed"  # With the name of an error's class, and its message.


class Answer(StrEnum):
    """The kinds of frame with which the server answers a question."""

    VALUE = "value"
    BLOCK = "block"  # Its body is an Arrow stream of one batch.
    FAILED = "failed"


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
class WorkerRequest:
    """Without `max_rows`, the result streams."""

    query: str
    parameters: Parameters
    format: Format
    max_rows: int | None
    max_memory_bytes: int
    max_spill_bytes: int
    threads: int
    allow_partial: bool


@dataclass(frozen=True, slots=True)
class Summary:
    """Why a result may be incomplete: it was cut, or it has gaps, as from an absent writer."""

    truncation: str | None = None
    gaps: str | None = None

    @classmethod
    def of_gaps(cls, gaps: Sequence[str]) -> Self:
        return cls(gaps="; ".join(gaps) or None)

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.truncation, self.gaps) if text]

    @property
    def refusal(self) -> str:
        return f"The answer may be incomplete, so none is given: {'; '.join(self.warnings)}"
