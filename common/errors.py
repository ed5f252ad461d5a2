"""Errors, typed by what the caller should do next. The server maps each to one HTTP status."""

import errno
import resource


class PromlakeError(Exception):
    """Its message is for users: it names the cause and the remedy."""


class BadInputError(PromlakeError):
    """The request is malformed; sending it again will not help."""


class UnsupportedMediaError(BadInputError):
    """The body's content type or encoding is not one that promlake reads."""


class TooLargeError(BadInputError):
    """The request is past a limit on size. It is a 400, except where a protocol asks for 413."""


class ExecutionError(PromlakeError):
    """A well-formed query has no answer, such as a join with duplicate series."""


class SamplesExpiredError(ExecutionError):
    """A read needs samples of which only hourly rollups are left."""


class OverLimitError(ExecutionError):
    """A read is too large to serve; it must be narrowed, or the limit raised."""


class RetryLaterError(PromlakeError):
    """Overload or a fault that may pass, such as a full disk."""

    def __init__(self, message: str, retry_after_seconds: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class UnreachableError(RetryLaterError):
    """A writer or the bucket has failed. The message names it."""


class RateLimitedError(RetryLaterError):
    """This client has spent its budget for reads."""


class IncompleteAnswerError(PromlakeError):
    """Samples may be missing from an answer that has no place for a warning."""


class QueryTimeoutError(PromlakeError):
    """A read ran past its deadline."""


class QueryCancelledError(PromlakeError):
    """The client left, or an admin cancelled the read."""


class DataDirectoryError(PromlakeError):
    """The data directory cannot be opened: in use, missing, or in a newer format."""


class DamagedFileError(PromlakeError):
    """A stored file failed its checksum or could not be parsed."""


def open_files_remedy(error: BaseException) -> str | None:
    """If the cause is a lack of descriptors, and so no fault of the disk."""
    number = error.errno if isinstance(error, OSError) else None
    if number == errno.EMFILE:
        return f"Raise the limit on open files (ulimit -n is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]})"
    return "Raise the system's limit on open files (fs.file-max)" if number == errno.ENFILE else None
