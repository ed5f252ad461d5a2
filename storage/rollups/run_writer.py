"""Carries out a job: writes one run from sealed parts and older runs, holding a row group of each."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import offsets_of
from promlake.common.units import HOUR_MS, now_ms
from promlake.model.key_streams import Block, Share, side_by_side
from promlake.model.keys import Keys
from promlake.model.rollups import cuts_of, summarise
from promlake.model.rows import Assembled, Samples, assemble
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.rollup_listing import RollupFile, RollupRun, mask_of
from promlake.storage.parquet.parts import Footer, Part, PartFile, read_keyed, runs_of

from .files import COLUMNS, RollupWriter, as_rows, read_group
from .plan import Job

# For each of some series, the hours of the day that a delete takes.
DeletedHours = Callable[[Keys], NDArray[np.int64]]

_COUNT = COLUMNS.index("count")
_ROWS_A_STEP = 48 * 1024
_LEAST_SAMPLES_A_BUCKET = 2
_Result = TypeVar("_Result")


class SupersededError(Exception):
    """What a job reads or replaces has changed."""


@dataclass(eq=False)
class RunWriter:
    """It holds no lock, and keeps replaced files on the disk for no longer than one read."""

    catalog: Catalog
    job: Job
    checkpoint: Callable[[], None]
    deleted_hours: DeletedHours | None = None

    def __post_init__(self) -> None:
        self._fitted: object = None

    def require_fit(self) -> None:
        if (manifest := self.catalog.manifest(self.job.day)) is not self._fitted:
            if not self.job.fits(manifest):
                raise SupersededError
            self._fitted = manifest

    def write(self, staged: Path) -> RollupRun:
        job = self.job
        is_wanted = job.sources and job.most_bytes and not self._is_too_sparse()
        files = self._write_files(staged) if is_wanted else ()
        if not files or durable.folder_bytes(staged) > job.most_bytes:
            files = ()
            for name in durable.list_names(staged):
                durable.remove(staged / name)
        return RollupRun(job.width_ms, job.metric, job.sources, files, now_ms())

    def _write_files(self, staged: Path) -> tuple[RollupFile, ...]:
        """It gives up as soon as they are too large."""
        job = self.job
        writer = RollupWriter(job.day, job.width_ms, job.metric, mask_of(job.sources), staged)
        try:
            for keys, rows in self._blocks():
                writer.add(keys, rows)
                if job.metric is not None and durable.folder_bytes(staged) > job.most_bytes:
                    return ()
            return writer.finish_run()
        finally:
            writer.abandon()

    def _is_too_sparse(self) -> bool:
        """Judged by the first series of each hour."""
        if self.job.metric is None or any(hours for _, hours in self.job.replaced):
            return False
        firsts = (
            block for hour in self.job.summarised for block in itertools.islice(self._summaries(hour), 1)
        )
        return all(rows.cells[:, _COUNT].mean() < _LEAST_SAMPLES_A_BUCKET for _, rows in firsts)

    def _blocks(self) -> Iterator[Block]:
        job = self.job
        copied = [(run, hours) for run, hours in job.replaced if hours]
        fresh = [self._summaries(hour) for hour in job.summarised]
        if len(fresh) == 1 and not copied:
            yield from fresh[0]
            return
        streams = [*(self._groups(run.files, read_group) for run, _ in copied), *fresh]
        taken_hours = np.array([*(hours for _, hours in copied), *(1 << hour for hour in job.summarised)])
        is_contested = any(hours & mask_of(job.summarised) for _, hours in copied)
        for keys, shares in side_by_side(streams, _ROWS_A_STEP * job.width_ms // HOUR_MS // len(job.sources)):
            stream, series, ts_ms, cells = _joined(shares)
            hour = ts_ms // HOUR_MS % 24
            wanted = taken_hours[stream]
            if self.deleted_hours is not None:
                wanted &= ~self.deleted_hours(keys)[series]
            rows, slots = np.flatnonzero(wanted >> hour & 1), series * 24 + hour
            if is_contested:
                rows = rows[_fuller(slots[rows], stream[rows] >= len(copied), cells[rows, _COUNT])]
            rows = rows[np.argsort(slots[rows], kind="stable")]
            offsets = offsets_of(np.bincount(series[rows], minlength=len(keys)))
            yield keys, Assembled(offsets, ts_ms[rows], cells.take(rows, axis=0), None)

    def _summaries(self, hour_of_day: int) -> Iterator[Block]:
        job = self.job
        cuts_ms = cuts_of(job.width_ms, [job.day * 24 + hour_of_day])
        for keys, (offsets, ts_ms, cells, _) in self._samples(job.summarised[hour_of_day]):
            yield keys, as_rows(summarise(Samples(offsets, ts_ms, cells.view(np.float64)), cuts_ms))

    def _samples(self, parts: Sequence[Part]) -> Iterator[Block]:
        streams = [self._groups(run, read_keyed) for run in runs_of(parts)]
        if len(streams) == 1:
            yield from streams[0]
            return
        for keys, shares in side_by_side(streams):
            yield keys, assemble([share.piece for share in shares], len(keys))[0]

    def _groups(self, files: Iterable[Part], read: Callable[..., Block]) -> Iterator[Block]:
        """Of the job's metric, if it has one."""
        metric = self.job.metric
        for file in files:
            if metric is None or file.first_key[0] <= metric <= file.last_key[0]:
                footer = self._read(file, functools.partial(Footer.read, file))
                for group, (first, last) in enumerate(zip(footer.first_keys, footer.last_keys, strict=True)):
                    if metric is None or first[0] <= metric <= last[0]:
                        block = self._read(file, functools.partial(read, file, footer=footer, group=group))
                        yield from [block] if metric is None else _of_metric(block, metric)

    def _read(self, file: Part, read: Callable[[PartFile], _Result]) -> _Result:
        self.checkpoint()
        with self.catalog.retirement.reading():
            self.require_fit()
            return self.catalog.read_part(file, read)


def _of_metric(block: Block, metric: str) -> Iterator[Block]:
    keys, rows = block
    first, end = keys.count_before((metric, 0)), keys.count_before((metric, 2**62))
    if first < end:
        yield keys.take(slice(first, end)), rows.of_series(first, end)


def _joined(shares: Sequence[Share]) -> list[NDArray[Any]]:
    """The stream, series, time and cells of every row."""
    columns = []
    for stream, piece in shares:
        rows, series = slice(piece.starts[0], piece.ends[-1]), piece.targets.repeat(piece.ends - piece.starts)
        columns.append((np.full(len(series), stream), series, piece.ts_ms[rows], piece.cells[rows]))
    return [np.concatenate(column) for column in zip(*columns, strict=True)]


def _fuller(
    slots: NDArray[np.int64], is_fresh: NDArray[np.bool_], counts: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """For each series and hour, marks the fresh rows, unless the old ones stand for more samples."""
    # A stale marker's row has a count of 0, and stands for one sample.
    lead = np.bincount(slots, np.where(is_fresh, 1, -1) * np.maximum(counts, 1))
    return (lead[slots] >= 0) == is_fresh
