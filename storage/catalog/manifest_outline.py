"""A manifest's names and checksums, for a process that does without the kernels which `Manifest` loads."""

from pathlib import Path

from promlake.common import durable
from promlake.storage.layout import PARQUET, SERIES
from promlake.storage.parquet.checked_file import Expected

MANIFEST_KIND, MANIFEST_VERSION = "manifest", 1

# A table, an hour of the day, and whether its files are sealed.
FileSet = tuple[str, int, bool]
SERIES_FILES: FileSet = (SERIES, 0, True)
Outline = dict[FileSet, dict[str, Expected]]


def read_outline(path: Path) -> Outline:
    """A manifest has no size of a series file, so that is 0."""
    body = durable.read_document(path, MANIFEST_KIND, MANIFEST_VERSION)
    outline = {
        SERIES_FILES: {file["name"] + PARQUET: Expected(0, None, file["checksum"]) for file in body["series"]}
    }
    for part in body["parts"]:
        files = outline.setdefault((part["table"], part["hour"], part["sequence"] == 0), {})
        files[part["name"]] = Expected(part["bytes"], part["footer_crc32"])
    return outline
