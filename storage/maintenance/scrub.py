"""Reads the stored files back slowly, so that damage is reported while a backup still has a good copy."""

import functools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import MIB
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.index.index import SeriesIndex
from promlake.storage.parquet.parts import Footer, Part, read_keyed

from .repair import repair_segment

_BYTES_A_SERIES = 100  # Roughly, in its index and its public file.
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
    def __init__(self, catalog: Catalog, index: SeriesIndex) -> None:
        self._catalog, self._index = catalog, index
        self._checks = self._one_pass()
        self._due = time.monotonic() + _PAUSE_SECONDS

    def step(self) -> None:
        """Verify one file or segment, if it is time."""
        if time.monotonic() < self._due:
            return
        size_bytes, verify = next(self._checks, (0, None))
        if verify is None:
            self._checks, self._due = self._one_pass(), time.monotonic() + _PAUSE_SECONDS
            return
        self._due = time.monotonic() + size_bytes / _BYTES_A_SECOND
        verify()

    def _one_pass(self) -> Iterator[tuple[int, Callable[[], None]]]:
        catalog, days = self._catalog, list(self._catalog.days)
        for day in random.sample(days, len(days)):  # Or frequent restarts would never reach the last.
            for part in catalog.manifest(day).all_files():
                yield part.size_bytes, functools.partial(self._verify_part, part)
            for file in catalog.manifest(day).series:
                repair = functools.partial(repair_segment, catalog, self._index, day, file.name)
                yield file.series * _BYTES_A_SERIES, repair

    def _verify_part(self, part: Part) -> None:
        catalog = self._catalog
        with catalog.retirement.reading(), suppress(DamagedFileError):  # That is recorded, for repair.
            if part in catalog.manifest(part.location.hour // 24).all_files():
                catalog.read_local_part(part, functools.partial(verify_part, part))
