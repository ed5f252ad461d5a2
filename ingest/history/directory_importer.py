"""An import from a data directory: oldest window first, and in each one every series once, whole."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.allocator import return_free_memory
from promlake.common.errors import BadInputError
from promlake.common.units import format_time, now_ms
from promlake.model.matchers import Selector

from .endpoints import ImportTarget
from .progress import Progress
from .span import WINDOW_MS, TimeSpan
from .tsdb.directory import Directory
from .tsdb.keys import selected
from .tsdb.scratch import Scratch
from .writes import Write, metadata_writes, writes_of


@dataclass
class DirectoryImporter:
    """`show` is told the stage and the fraction of it that is done; `warn`, each new damage."""

    path: Path
    target: ImportTarget
    selector: Selector
    external_labels: Mapping[str, str]
    progress_file: Path
    samples_per_second: int | None
    show: Callable[[str, float], None]
    warn: Callable[[str], None]

    def run(self, progress: Progress) -> None:
        def report(damage: str) -> None:
            if damage not in progress.damage:
                progress.damage.append(damage)
                self.warn(damage)

        began_ms, left = now_ms(), TimeSpan(progress.next_ms, progress.end_ms)
        try:
            with tempfile.TemporaryFile(dir=self.progress_file.parent) as file:
                directory = Directory(self.path, Scratch(file), report)
                self._require_retention(_windows(directory, left), began_ms)  # Before a long replay.
                directory.head.replay(
                    left,
                    lambda keys: selected(keys, self.selector),
                    lambda done: self.show("reading the log", done),
                )
                windows = _windows(directory, left)
                self._require_retention(windows, began_ms)
                self._copy(directory, windows, progress)
        except OSError as error:
            raise BadInputError(
                f"cannot use {error.filename}: {error.strerror}. The import must be able to read "
                f"{self.path}, and to write to the current folder"
            ) from None
        self.progress_file.unlink(missing_ok=True)

    def _require_retention(self, windows: list[TimeSpan], began_ms: int) -> None:
        self.target.require_retention(windows[0].start_ms if windows else began_ms, began_ms)

    def _copy(self, directory: Directory, windows: list[TimeSpan], progress: Progress) -> None:
        if windows and not progress.sent:
            progress.start_ms = windows[0].start_ms
        for number, window in enumerate(windows):
            return_free_memory()
            if window.start_ms != progress.next_ms:
                progress.next_ms, progress.key = window.start_ms, ""
            for write in _one_ahead(self._writes(directory, window, bytes.fromhex(progress.key))):
                began = time.monotonic()
                progress.count(self.target.write(write.body, write.span), write.are_exemplars)
                progress.sent += 0 if write.are_exemplars else write.points
                if write.last_key is not None:
                    progress.key = write.last_key.hex()
                    progress.save(self.progress_file)
                self.show(f"at {format_time(window.start_ms)}", number / len(windows))
                if self.samples_per_second:
                    time.sleep(max(began + write.points / self.samples_per_second - time.monotonic(), 0))
        for body in metadata_writes(directory.head.metadata):
            progress.count(self.target.write(body, TimeSpan(0, 0)))
        if windows:
            progress.end_ms = windows[-1].end_ms
        self.show("done", 1)

    def _writes(self, directory: Directory, window: TimeSpan, copied_key: bytes) -> Iterator[Write]:
        def wanted(keys: pa.LargeBinaryArray) -> NDArray[np.bool_]:
            is_left = pc.greater(keys, pa.scalar(copied_key, pa.large_binary()))
            return selected(keys, self.selector) & is_left.to_numpy(zero_copy_only=False)

        return writes_of(directory.series(window.with_neighbours(), wanted), window, self.external_labels)


def _windows(directory: Directory, wanted: TimeSpan) -> list[TimeSpan]:
    """Those in which the directory has samples, each cut to where they start and end."""
    windows: dict[int, TimeSpan] = {}
    for span in directory.spans():
        left = span.within(wanted)
        while left.start_ms <= left.end_ms:
            part = left.first_window()
            known = windows.get(part.start_ms // WINDOW_MS, part)
            windows[part.start_ms // WINDOW_MS] = TimeSpan(min(*known, *part), max(*known, *part))
            left = TimeSpan(part.end_ms + 1, left.end_ms)
    return sorted(windows.values())


def _one_ahead(writes: Iterator[Write]) -> Iterator[Write]:
    """Reads the next while the server stores this one."""
    with ThreadPoolExecutor(1, "promlake-import") as reader:
        following = reader.submit(next, writes, None)
        while (write := following.result()) is not None:
            following = reader.submit(next, writes, None)
            yield write
