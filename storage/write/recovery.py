"""Replays the log into memory at start-up. Only `tidy_log` changes files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from promlake.common import durable
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.catalog.damage import DamageLog, Quarantine
from promlake.storage.catalog.state import State
from promlake.storage.head.generation import Generation
from promlake.storage.metrics import StorageMetrics
from promlake.storage.wal.log import DamagedRecord, LostTail, TornTail, read_log
from promlake.storage.wal.records import MetadataRecord, PointsRecord, Record

from .registrar import Registrar

logger = logging.getLogger(__name__)

# For each log file, what it holds besides intact records.
Flaws = dict[Path, list[TornTail | DamagedRecord]]


def apply_record(record: Record, generation: Generation, registrar: Registrar, state: State) -> None:
    """Make a durable record visible."""
    if isinstance(record, PointsRecord):
        generation.add_points(record)
        state.clocks.saw(record.max_ts_ms)
        registrar.lag.note(len(record.ids), state.clocks.data_now_ms() - record.max_ts_ms)
    elif isinstance(record, MetadataRecord):
        state.update_metadata(record.entries)
    else:
        registrar.replay(record, generation)


def replay_log(
    files: Sequence[BinaryIO], generation: Generation, registrar: Registrar, state: State, damage: DamageLog
) -> Flaws:
    flaws: Flaws = {Path(file.name): [] for file in files}
    sizes_bytes = [os.fstat(file.fileno()).st_size for file in files]
    generation.expect_replay(sum(sizes_bytes))
    for path, file, size_bytes in zip(flaws, files, sizes_bytes, strict=True):
        generation.add_log(path, size_bytes)
        for item in read_log(file):
            if isinstance(item, TornTail | DamagedRecord):
                flaws[path].append(item)
            else:
                apply_record(item, generation, registrar, state)
    newest_ms = max((head.view.max_ts_ms for head in generation.heads.values()), default=MAX_TIME_MS)
    for path, found in flaws.items():
        if damaged := [flaw for flaw in found if isinstance(flaw, DamagedRecord)]:
            _record_damage(path, damaged, newest_ms, damage)
    return flaws


def tidy_log(flaws: Flaws, quarantine: Quarantine, metrics: StorageMetrics) -> None:
    for path, found in flaws.items():
        size_bytes = path.stat().st_size if path.exists() else 0
        for flaw in found:
            if isinstance(flaw, DamagedRecord):
                quarantine.keep_copy(path)  # The original stays until its intact records are flushed.
                continue
            os.truncate(path, flaw.offset)
            metrics.torn_log_tails.inc()
            logger.warning(
                "Cut a torn tail of %d bytes from %s: a write that was never acknowledged",
                size_bytes - flaw.offset,
                path,
            )
        if size_bytes:  # A killed process may not have synced series to which new writes will refer.
            durable.sync(path)
        elif not found:
            logger.warning("%s is empty, and will be removed", path)


def _record_damage(path: Path, records: Sequence[DamagedRecord], newest_ms: int, damage: DamageLog) -> None:
    # A record without a header could be from any time up to about the newest that is known.
    spans = [record.span_ms or (MIN_TIME_MS, max(newest_ms, _modified_ms(path))) for record in records]
    spans = [span for span in spans if span[0] <= span[1]] or spans
    last = records[-1]
    reason = last.reason if isinstance(last, LostTail) else f"has {len(records)} damaged record(s)"
    damage.record(path, reason, (min(span[0] for span in spans), max(span[1] for span in spans)))


def _modified_ms(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
