"""Reads the stored rows back slowly, so that damage is reported while a backup still has a good copy."""

import functools
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import MIB
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.parquet.parts import Footer, Part, read_keyed

_BYTES_A_SECOND = 2 * MIB  # A terabyte in six days.
_PAUSE_SECONDS = 3600.0  # Before each pass.


def verify_part(part: Part, path: Path) -> None:
    footer = Footer.read(part, path)
    if part.checksum is None:
        for group in range(len(footer.row_counts)):
            read_keyed(part, path, footer, group)
    elif durable.file_checksum(path) != part.checksum:
        raise DamagedFileError(f"{path} fails its checksum")


class Scrubber:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._parts: Iterator[Part] = self._one_pass()
        self._due = time.monotonic() + _PAUSE_SECONDS

    def step(self) -> None:
        """Verify one file, if it is time."""
        if time.monotonic() < self._due:
            return
        if (part := next(self._parts, None)) is None:
            self._parts, self._due = self._one_pass(), time.monotonic() + _PAUSE_SECONDS
            return
        self._due = time.monotonic() + part.size_bytes / _BYTES_A_SECOND
        catalog = self._catalog
        with catalog.retirement.reading(), suppress(DamagedFileError):  # That is recorded, for repair.
            if part in catalog.manifest(part.location.hour // 24).all_files():
                catalog.read_local_part(part, functools.partial(verify_part, part))

    def _one_pass(self) -> Iterator[Part]:
        days = list(self._catalog.days)
        for day in random.sample(days, len(days)):  # Or frequent restarts would never reach the last.
            yield from self._catalog.manifest(day).all_files()
