"""The import itself: oldest window first, in small reads, with its place kept in a file."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from promlake.common.durable import read_document, write_document
from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.units import HOUR_MS, MIB, format_duration, format_time
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.matchers import Selector

from .endpoints import ImportSource, ImportTarget, TimeSpan
from .slices import SeriesGroup, series_groups

# Prometheus's smallest block, so that a read opens one.
_WINDOW_MS = 2 * HOUR_MS
_READ_BYTES = 8 * MIB
_DOCUMENT = ("import", 1)


@dataclass
class Progress:
    """Everything before `next_ms` is copied; in the window from there, the instances before `instance`.

    `samples` were stored. `overlapping` ones were not, since promlake had them or their twins. They
    include what an interrupted run stored after it last saved its place.
    """

    start_ms: int
    end_ms: int
    next_ms: int
    instance: str = ""
    samples: int = 0
    overlapping: int = 0
    refused_requests: int = 0
    first_refusal: str | None = None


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

    def begin(self, span: TimeSpan, now_ms: int) -> Progress:
        """An interrupted import goes on with the range that it started with."""
        try:
            progress = Progress(**read_document(self.progress_file, *_DOCUMENT))
        except FileNotFoundError:
            progress = Progress(span.start_ms, span.end_ms, span.start_ms)
        if progress.end_ms < progress.start_ms:
            raise BadInputError("--end is before --start")
        retention_ms = self.target.retention_ms()
        if retention_ms and progress.next_ms < now_ms - retention_ms:
            raise BadInputError(
                f"the range starts at {format_time(progress.next_ms)}, but {self.target.name} keeps only "
                f"{format_duration(retention_ms)}. Start after {format_time(now_ms - retention_ms)}, or "
                "raise its retention"
            )
        return progress

    def run(self, progress: Progress, report: Callable[[float], None]) -> None:
        """Updates `progress`, and calls `report` with the fraction that is done."""
        total_ms = progress.end_ms + 1 - progress.start_ms
        while progress.next_ms <= progress.end_ms:
            window_end_ms = (progress.next_ms // _WINDOW_MS + 1) * _WINDOW_MS - 1
            window = TimeSpan(progress.next_ms, min(window_end_ms, progress.end_ms))
            groups = series_groups(
                self.source, self.selector, window, self.series_per_read, progress.instance
            )
            for group in groups:
                self._copy(group, window, progress)
                progress.instance = group.resume_from
                self._save(progress)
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
            # The HA rule judges a sample by its neighbours.
            wider = TimeSpan(span.start_ms - LONGEST_SPACING_MS, span.end_ms + LONGEST_SPACING_MS)
            series = self.source.read(group.selector, wider)
            read_seconds, samples = time.monotonic() - began, 0
            for stored, overlapping, refusal in self.target.fill_gaps(series, span):
                samples += stored + overlapping
                progress.samples += stored
                progress.overlapping += overlapping
                if refusal is not None:
                    progress.refused_requests += 1
                    progress.first_refusal = progress.first_refusal or refusal
            if series:
                # Quick to believe that the data is denser, and slow to believe that it is sparser.
                seen = len(series) / group.series / (wider.end_ms + 1 - wider.start_ms)
                self._bytes_per_series_ms = max(min(seen, 1.0), 0.8 * self._bytes_per_series_ms)
            # The source rests at least as long as it worked.
            due = began + max(2 * read_seconds, samples / self.samples_per_second)
            time.sleep(max(due - time.monotonic(), 0))
            start_ms = span.end_ms + 1

    def _save(self, progress: Progress) -> None:
        try:
            write_document(self.progress_file, *_DOCUMENT, asdict(progress))
        except OSError as error:
            raise PromlakeError(
                f"cannot keep the import's place in {self.progress_file}: {error.strerror}. Run it from a "
                "folder that you can write to"
            ) from None
