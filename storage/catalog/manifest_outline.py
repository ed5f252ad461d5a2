"""A manifest's names and checksums, for a process that does without the kernels which `Manifest` loads."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from promlake.common import durable
from promlake.storage.layout import PARQUET, SERIES
from promlake.storage.parquet.checked_file import Expected

MANIFEST_KIND, MANIFEST_VERSION = "manifest", 1

# A table, an hour of the day, and whether its files are sealed.
FileSet = tuple[str, int, bool]
SERIES_FILES: FileSet = (SERIES, 0, True)


class Outline(NamedTuple):
    """`repeating` are the sets that may hold a row twice, as after a copy of a file was adopted."""

    files: dict[FileSet, dict[str, Expected]]
    repeating: set[FileSet]


class KeyRange(NamedTuple):
    """Of one of an hour's files. One that was found on disk has no `checksum`."""

    first: Any
    last: Any
    level: int
    checksum: int | None


def read_outline(path: Path) -> Outline:
    """A manifest has no size of a series file, so that is 0. An adopted one has no checksum."""
    body = durable.read_document(path, MANIFEST_KIND, MANIFEST_VERSION)
    series = {file["name"] + PARQUET: Expected(0, None, file["checksum"]) for file in body["series"]}
    files = {SERIES_FILES: series}
    key_ranges: dict[FileSet, list[KeyRange]] = {}
    for part in body["parts"]:
        file_set = (part["table"], part["hour"], part["sequence"] == 0)
        files.setdefault(file_set, {})[part["name"]] = Expected(part["bytes"], part["footer_crc32"])
        first, last = part["keys"]
        key_ranges.setdefault(file_set, []).append(KeyRange(first, last, part["level"], part["crc32"]))
    repeating = {file_set for file_set, ranges in key_ranges.items() if may_share_rows(ranges)}
    if any(file.checksum is None for file in series.values()):
        repeating.add(SERIES_FILES)
    return Outline(files, repeating)


def may_share_rows(files: Sequence[KeyRange]) -> bool:
    """Late files overlap the main ones without repeating them, unless one of them was put there by hand."""
    if any(file.checksum is None for file in files):
        files = [file._replace(level=0) for file in files]
    in_order = sorted(files, key=lambda file: (file.level, file.first))
    return any(one.level == later.level and later.first <= one.last for one, later in pairwise(in_order))
