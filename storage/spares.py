"""Small files that nothing could rebuild exactly, such as deletes and manifests, have a copy in `spare/`."""

from pathlib import Path
from typing import Any

from promlake.common import durable
from promlake.common.errors import DamagedFileError

SPARE = "spare"


def spare_of(path: Path) -> Path:
    return path.parent.with_name(SPARE) / path.name


def write_both(path: Path, content: bytes) -> None:
    durable.write_copies([path, spare_of(path)], [content])


def read_either(path: Path, kind: str, version: int) -> Any:
    """The document's body. Raises FileNotFoundError only if there is no trace of either copy."""
    try:
        return durable.read_document(path, kind, version)
    except (FileNotFoundError, DamagedFileError) as error:
        try:
            return durable.read_document(spare_of(path), kind, version)
        except FileNotFoundError:
            raise error from None
