"""Saves a result."""

import os
from collections.abc import Iterable
from pathlib import Path

from promlake.common.errors import PromlakeError


def write_file(path: Path, pieces: Iterable[bytes]) -> None:
    """A query that fails halfway leaves no half of a file."""
    is_stream = path.is_relative_to("/dev/fd") or path.parent == Path("/dev")
    is_special = is_stream or (path.exists() and not path.is_file())
    target = Path(os.path.realpath(path))
    unfinished = path if is_special else target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with unfinished.open("wb") as file:
            file.writelines(pieces)
        if not is_special:
            unfinished.replace(target)
    except OSError as error:
        if error.errno is None:  # Arrow's wrapper around a query's own error.
            raise
        raise PromlakeError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not is_special and unfinished.exists():
            unfinished.unlink()
