"""For formats that have no place for the store's warnings, in which an incomplete answer would look whole."""

from collections.abc import Generator, Iterator
from contextlib import closing

from promlake.common.errors import IncompleteAnswerError
from promlake.storage.read.reader import Reader


def only_if_complete(reader: Reader, chunks: Generator[bytes, None, None]) -> Iterator[bytes]:
    """Fails at the reader's first warning, also if that appears while the body is being sent."""
    with closing(chunks):
        for chunk in chunks:
            require_complete(reader)
            yield chunk
    require_complete(reader)


def require_complete(reader: Reader) -> None:
    if warnings := reader.warnings:
        raise IncompleteAnswerError(f"The answer may be incomplete, so none is given. {' '.join(warnings)}")
