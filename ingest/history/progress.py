"""An import's place, which is kept in a file so that it can resume."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from promlake.common.durable import read_document, write_document
from promlake.common.errors import BadInputError, PromlakeError

from .endpoints import Written
from .span import TimeSpan

_DOCUMENT = ("import", 1)


@dataclass
class Progress:
    """Everything before `next_ms` is copied. In the window from there, so are the instances of a server
    before `instance`, or the series of a directory up to the one with `key`, which is hexadecimal.

    `samples` were stored. `overlapping` ones were not, since promlake had them or their twins. They
    include what an interrupted run stored after it last saved its place. `sent` is known for a directory.
    """

    start_ms: int
    end_ms: int
    next_ms: int
    instance: str = ""
    key: str = ""
    sent: int = 0
    samples: int = 0
    exemplars: int = 0
    overlapping: int = 0
    refused_requests: int = 0
    first_refusal: str | None = None
    damage: list[str] = field(default_factory=list)

    @classmethod
    def resumed_or_new(cls, path: Path, span: TimeSpan) -> Self:
        """An interrupted import goes on with the range that it started with."""
        try:
            return cls(**read_document(path, *_DOCUMENT))
        except FileNotFoundError:
            if span.end_ms < span.start_ms:
                raise BadInputError("--end is before --start") from None
            return cls(span.start_ms, span.end_ms, span.start_ms)

    def count(self, written: Written, are_exemplars: bool = False) -> None:
        if are_exemplars:
            self.exemplars += written.stored
        else:
            self.samples += written.stored
            self.overlapping += written.overlapping
        if written.refusal is not None:
            self.refused_requests += 1
            self.first_refusal = self.first_refusal or written.refusal

    def save(self, path: Path) -> None:
        try:
            write_document(path, *_DOCUMENT, asdict(self))
        except OSError as error:
            raise PromlakeError(
                f"cannot keep the import's place in {path}: {error.strerror}. Run it from a folder that you "
                "can write to"
            ) from None
