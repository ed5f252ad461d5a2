"""An import from a running Prometheus: oldest window first, in small reads."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from promlake.common.units import MIB
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.matchers import Selector

from .endpoints import ImportSource, ImportTarget
from .progress import Progress
from .slices import SeriesGroup, series_groups
from .span import TimeSpan

_READ_BYTES = 8 * MIB


@dataclass
class Importer:
    source: ImportSource
    target: ImportTarget
    selector: Selector
    progress_file: Path
    series_per_read: int
    samples_per_second: int
    # Until a read shows otherwise, assume a sample every second.
    _bytes_per_series_ms: float = 0.02

    def run(self, progress: Progress, report: Callable[[float], None]) -> None:
        """Updates `progress`, and calls `report` with the fraction that is done."""
        total_ms = progress.end_ms + 1 - progress.start_ms
        while progress.next_ms <= progress.end_ms:
            window = TimeSpan(progress.next_ms, progress.end_ms).first_window()
            groups = series_groups(
                self.source, self.selector, window, self.series_per_read, progress.instance
            )
            for group in groups:
                self._copy(group, window, progress)
                progress.instance = group.resume_from
                progress.save(self.progress_file)
                done_ms = window.start_ms + group.fraction * (window.end_ms + 1 - window.start_ms)
                report((done_ms - progress.start_ms) / total_ms)
            progress.next_ms, progress.instance = window.end_ms + 1, ""
            report((progress.next_ms - progress.start_ms) / total_ms)
        self.progress_file.unlink(missing_ok=True)

    def _copy(self, group: SeriesGroup, window: TimeSpan, progress: Progress) -> None:
        start_ms = window.start_ms
        while start_ms <= window.end_ms:
            read_ms = int(_READ_BYTES / self._bytes_per_series_ms / group.series)
            length_ms = max(read_ms - 2 * LONGEST_SPACING_MS, LONGEST_SPACING_MS)
            span = TimeSpan(start_ms, min(start_ms + length_ms - 1, window.end_ms))
            began = time.monotonic()
            wider = span.with_neighbours()
            series = self.source.read(group.selector, wider)
            read_seconds, samples = time.monotonic() - began, 0
            for written in self.target.fill_gaps(series, span):
                samples += written.stored + written.overlapping
                progress.count(written)
            if series:
                # Quick to believe that the data is denser, and slow to believe that it is sparser.
                seen = len(series) / group.series / (wider.end_ms + 1 - wider.start_ms)
                self._bytes_per_series_ms = max(min(seen, 1.0), 0.8 * self._bytes_per_series_ms)
            # The source rests at least as long as it worked.
            due = began + max(2 * read_seconds, samples / self.samples_per_second)
            time.sleep(max(due - time.monotonic(), 0))
            start_ms = span.end_ms + 1
