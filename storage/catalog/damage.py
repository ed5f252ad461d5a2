"""Damage that was found, and the warnings that queries owe their users.

`DamageLog` reads the notes in `quarantine/`, and keeps its own findings in memory. `Quarantine`, which only
the directory's owner makes, also saves them, so that they last until an operator removes them. Any thread
may record a finding; a lock guards the changes, and `findings` is replaced whole.
"""

import filecmp
import logging
import re
import threading
from collections.abc import Callable
from contextlib import suppress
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
_NAMED_FILE = re.compile(r"The file (?!log/(?!\S+\.log ))")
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


def names_a_file(warning: str) -> bool:
    """What a writer lost with its disk is noted under a name in `log/` that no file ever had."""
    return _NAMED_FILE.search(warning) is not None


NOTHING_LOST = (0, -1)
NO_GOOD_SPARE = "is damaged, and has no good spare"


class DamageLog:
    def __init__(self, layout: Layout, *, with_notes: bool = True) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self.findings: dict[str, Finding] = {}
        if with_notes:
            self.findings = self._noted()
        self._unsaved: dict[str, Finding] = {}  # Those that have no note in `quarantine/`.
        # Told the earliest time of each new loss.
        self.on_loss: Callable[[int], None] = lambda start_ms: None

    def record(self, path: Path, reason: str, span_ms: tuple[int, int]) -> None:
        """Note damage to a file, which stays where it is."""
        name = self.aside(path).name
        finding = Finding(str(path.relative_to(self._layout.root)), reason, *span_ms)
        with self._lock:
            if name in self.findings and (self.findings[name].loses_data or not finding.loses_data):
                return
            self.findings = {**self.findings, name: finding}
            if finding.loses_data:
                self.on_loss(finding.start_ms)
            self._unsaved[name] = finding
            self._keep(path, finding)

    def aside(self, path: Path) -> Path:
        return self._layout.quarantine / "_".join(path.relative_to(self._layout.root).parts)

    def warnings(self, start_ms: int, end_ms: int) -> list[str]:
        touched = [
            finding
            for finding in self.findings.values()
            if finding.loses_data and finding.start_ms <= end_ms and start_ms <= finding.end_ms
        ]
        return [finding.warning() for finding in touched[:_MOST_WARNINGS]]

    def refresh(self) -> None:
        """Notice the notes that were added or removed."""
        with self._lock:
            self.findings = self._noted() | self._unsaved

    def record_lost_state(self) -> None:
        """Note the state files of which neither copy is intact."""
        for path in self._layout.kept_twice:
            intact, damaged = _copies_of(path)
            if damaged and not intact:
                span_ms = (MIN_TIME_MS, MAX_TIME_MS) if path == self._layout.tombstones else NOTHING_LOST
                self.record(path, NO_GOOD_SPARE, span_ms)

    def _keep(self, path: Path, finding: Finding) -> None:
        """Called under the lock for each new finding."""

    def _noted(self) -> dict[str, Finding]:
        notes = (name for name in durable.list_names(self._layout.quarantine) if name.endswith(_NOTE))
        names = (note.removesuffix(_NOTE) for note in notes)
        return {name: self.findings.get(name) or self._read(name) for name in names}

    def _read(self, name: str) -> Finding:
        try:
            return Finding(**durable.read_document(self._layout.quarantine / (name + _NOTE), _KIND, _VERSION))
        except (DamagedFileError, FileNotFoundError):
            return Finding(name, "was set aside", MIN_TIME_MS, MAX_TIME_MS)


class Quarantine(DamageLog):
    def refresh(self) -> None:
        """Also save the notes that a full disk held up."""
        with self._lock:
            self._save()
        super().refresh()

    def keep_copy(self, path: Path) -> None:
        if path.is_file() and not self.aside(path).exists():
            durable.make_folder(self._layout.quarantine)
            durable.link_or_copy(path, self.aside(path))
            durable.sync(self._layout.quarantine)

    def set_aside(self, path: Path, reason: str, span_ms: tuple[int, int] = NOTHING_LOST) -> None:
        self.record(path, reason, span_ms)
        self.take_out(path)

    def take_out(self, path: Path) -> None:
        """Move a file that has been recorded into the quarantine."""
        if not path.exists():
            return
        target = self.aside(path)
        if not target.exists():
            durable.move(path, target)
        elif filecmp.cmp(path, target, shallow=False):
            path.unlink()
        else:
            durable.move(path, target.with_suffix(f".{durable.unique_name()}"))
        durable.sync(path.parent)

    def read_state(self, path: Path, read: Callable[[Path], _Result]) -> _Result | None:
        """A state file's contents; None if there is none, or if it is damaged and now set aside."""
        try:
            return read(path)
        except FileNotFoundError:
            return None
        except DamagedFileError:
            self.set_aside(path, "fails its checksum")
            return None

    def mend_state(self) -> None:
        """Make the two copies of each state file whole and alike."""
        self.record_lost_state()
        for path in self._layout.kept_twice:
            intact, damaged = _copies_of(path)
            reason = "fails its checksum" + (", and is restored from its other copy" if intact else "")
            try:
                for copy in damaged:
                    self.set_aside(copy, reason)
                if intact and not damaged and path not in intact:
                    logger.warning("%s is missing, and is restored from its spare", path)
                for copy in (path, spare_of(path)) if intact else ():
                    if copy not in intact or copy.read_bytes() != intact[0].read_bytes():
                        durable.write_file(copy, [intact[0].read_bytes()])
            except OSError as error:  # A full disk must not stop a start.
                logger.warning("Could not mend %s, which the next start will do: %s", path, error)

    def _keep(self, path: Path, finding: Finding) -> None:
        logger.error(
            "%s %s; see %s. %s", finding.file, finding.reason, self._layout.quarantine, finding.effect()
        )
        self._save()
        # A flush may replace the file before it is repaired. On a full disk, the note alone has to do.
        with suppress(OSError):
            self.keep_copy(path)

    def _save(self) -> None:
        for name, finding in list(self._unsaved.items()):
            try:
                durable.write_document(
                    self._layout.quarantine / (name + _NOTE), _KIND, _VERSION, finding._asdict()
                )
            except OSError as error:
                logger.warning("Could not save the note on %s, and will try again: %s", finding.file, error)
                return
            del self._unsaved[name]


def _copies_of(path: Path) -> tuple[list[Path], list[Path]]:
    """Of a state file and its spare, those that are intact and those that are damaged."""
    intact, damaged = [], []
    for copy in (path, spare_of(path)):
        try:
            durable.verified_document(copy)
            intact.append(copy)
        except DamagedFileError:
            damaged.append(copy)
        except FileNotFoundError:
            continue
    return intact, damaged
