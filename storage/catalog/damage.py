"""Damage that was found: the files set aside, and the warnings that queries owe their users.

Each finding is a note in the quarantine folder, so it outlasts a restart until an operator removes it.
"""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, format_time
from promlake.storage.layout import Layout
from promlake.storage.spares import spare_of

logger = logging.getLogger(__name__)

_KIND, _VERSION = "damage", 1
_NOTE = ".note.json"
_MOST_WARNINGS = 5
_Result = TypeVar("_Result")


class Finding(NamedTuple):
    """Rows from `start_ms` to `end_ms` may be missing. The range is empty if nothing was lost."""

    file: str
    reason: str
    start_ms: int
    end_ms: int

    @property
    def loses_data(self) -> bool:
        return self.start_ms <= self.end_ms

    def warning(self) -> str:
        return f"{self.effect()} The file {self.file} {self.reason}: run `promlake check`."

    def effect(self) -> str:
        if not self.loses_data:
            return "That alone loses no samples."
        if Path(self.file).name == Layout(Path()).tombstones.name:
            return "Deleted samples may be back: repeat the latest deletes."
        bounded = self.start_ms > MIN_TIME_MS and self.end_ms < MAX_TIME_MS
        span = f" from {format_time(self.start_ms)} to {format_time(self.end_ms)}" if bounded else ""
        return f"Data{span} may be incomplete."


NOTHING_LOST = (0, -1)


class DamageLog:
    def __init__(self, layout: Layout, *, read_only: bool) -> None:
        self._layout = layout
        self._read_only = read_only
        self._lock = threading.Lock()
        self._unsaved: dict[str, Finding] = {}
        self.findings: dict[str, Finding] = {}
        # Told the earliest time of each new loss.
        self.on_loss: Callable[[int], None] = lambda start_ms: None
        self.refresh()

    def record(self, path: Path, reason: str, span_ms: tuple[int, int]) -> None:
        """Note damage to a file. Moving or copying it to `aside(path)` is the caller's job."""
        name = self.aside(path).name
        finding = Finding(str(path.relative_to(self._layout.root)), reason, *span_ms)
        with self._lock:
            if name in self.findings and (self.findings[name].loses_data or not finding.loses_data):
                return
            self.findings = {**self.findings, name: finding}
            if finding.loses_data:
                self.on_loss(finding.start_ms)
            self._unsaved[name] = finding
            self._save()
        if not self._read_only:
            logger.error("%s %s; see %s. %s", finding.file, reason, self._layout.quarantine, finding.effect())

    def aside(self, path: Path) -> Path:
        return self._layout.quarantine / "_".join(path.relative_to(self._layout.root).parts)

    def set_aside(self, path: Path, reason: str, span_ms: tuple[int, int]) -> None:
        self.record(path, reason, span_ms)
        if not self._read_only and path.exists():
            target = self.aside(path)
            durable.move(path, target.with_suffix(f".{durable.unique_name()}") if target.exists() else target)
            durable.sync(path.parent)

    def keep_copy(self, path: Path) -> None:
        if not self._read_only and path.exists() and not self.aside(path).exists():
            durable.make_folder(self._layout.quarantine)
            durable.link_or_copy(path, self.aside(path))
            durable.sync(self._layout.quarantine)

    def read_state(self, path: Path, read: Callable[[Path], _Result]) -> _Result | None:
        """A state file's contents; None if there is none, or if it is damaged and now set aside."""
        try:
            return read(path)
        except FileNotFoundError:
            return None
        except DamagedFileError:
            self.set_aside(path, "fails its checksum", NOTHING_LOST)
            return None

    def mend_state(self) -> None:
        """Make the two copies of each state file whole and alike. Read-only, only note what neither has."""
        for path in self._layout.kept_twice:
            intact, damaged = [], []
            for copy in (path, spare_of(path)):
                try:
                    durable.verified_document(copy)
                    intact.append(copy)
                except DamagedFileError:
                    damaged.append(copy)
                except FileNotFoundError:
                    continue
            try:
                if intact and not self._read_only:
                    self._restore(path, intact, damaged)
                elif damaged and not intact:
                    span_ms = (MIN_TIME_MS, MAX_TIME_MS) if path == self._layout.tombstones else NOTHING_LOST
                    self.set_aside(path, "is damaged, and has no good spare", span_ms)
                    if spare_of(path) in damaged:
                        self.set_aside(spare_of(path), "fails its checksum", NOTHING_LOST)
            except OSError as error:  # A full disk must not stop a start.
                logger.warning("Could not mend %s, which the next start will do: %s", path, error)

    def _restore(self, path: Path, intact: list[Path], damaged: list[Path]) -> None:
        content = intact[0].read_bytes()
        for copy in damaged:
            self.set_aside(copy, "fails its checksum, and is restored from its other copy", NOTHING_LOST)
        if not damaged and path not in intact:
            logger.warning("%s is missing, and is restored from its spare", path)
        for copy in (path, spare_of(path)):
            if copy not in intact or copy.read_bytes() != content:
                durable.write_file(copy, [content])

    def warnings(self, start_ms: int, end_ms: int) -> list[str]:
        touched = [
            finding
            for finding in self.findings.values()
            if finding.loses_data and finding.start_ms <= end_ms and start_ms <= finding.end_ms
        ]
        return [finding.warning() for finding in touched[:_MOST_WARNINGS]]

    def refresh(self) -> None:
        """Notice notes that an operator removed, and save those that a full disk held up."""
        with self._lock:
            self._save()
            names = [
                name.removesuffix(_NOTE)
                for name in durable.list_names(self._layout.quarantine)
                if name.endswith(_NOTE)
            ]
            self.findings = {
                name: self.findings.get(name) or self._read(name) for name in names
            } | self._unsaved

    def _read(self, name: str) -> Finding:
        try:
            return Finding(**durable.read_document(self._layout.quarantine / (name + _NOTE), _KIND, _VERSION))
        except (DamagedFileError, FileNotFoundError):
            return Finding(name, "was set aside", MIN_TIME_MS, MAX_TIME_MS)

    def _save(self) -> None:
        for name, finding in list({} if self._read_only else self._unsaved.items()):
            try:
                durable.write_document(
                    self._layout.quarantine / (name + _NOTE), _KIND, _VERSION, finding._asdict()
                )
            except OSError as error:
                logger.warning("Could not save the note on %s, and will try again: %s", finding.file, error)
                return
            del self._unsaved[name]
