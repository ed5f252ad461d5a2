"""Small files that nothing could rebuild exactly, such as deletes and manifests, have a copy in `spare/`."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from promlake.common import durable
from promlake.common.errors import DamagedFileError

SPARE = "spare"

_Result = TypeVar("_Result")


def spare_of(path: Path) -> Path:
    return path.parent.with_name(SPARE) / path.name


def write_both(path: Path, content: bytes) -> None:
    durable.write_copies([path, spare_of(path)], [content])


def read_either(path: Path, read: Callable[[Path], _Result]) -> _Result:
    """Raises FileNotFoundError only if there is no trace of either copy."""
    try:
        return read(path)
    except (FileNotFoundError, DamagedFileError) as error:
        try:
            return read(spare_of(path))
        except FileNotFoundError:
            raise error from None
