"""Replays the log at start-up."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from promlake.common import durable
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.storage.catalog.damage import DamageLog
from promlake.storage.metrics import StorageMetrics
from promlake.storage.wal.log import DamagedRecord, LostTail, TornTail, read_log

from .writer import Writer

logger = logging.getLogger(__name__)


def replay_log(
    files: Sequence[BinaryIO], writer: Writer, damage: DamageLog, metrics: StorageMetrics, *, read_only: bool
) -> None:
    generation = writer.generations[-1]
    damaged: dict[Path, list[DamagedRecord]] = {}
    sizes_bytes = [os.fstat(file.fileno()).st_size for file in files]
    generation.expect_replay(sum(sizes_bytes))
    for file, size_bytes in zip(files, sizes_bytes, strict=True):
        path = Path(file.name)
        generation.add_log(path, size_bytes)
        for item in read_log(file):
            if isinstance(item, DamagedRecord):
                damaged.setdefault(path, []).append(item)
            elif not isinstance(item, TornTail):
                writer.apply(item)
            elif not read_only:
                os.truncate(path, item.offset)
                metrics.torn_log_tails.inc()
                logger.warning(
                    "Cut a torn tail of %d bytes from %s: a write that was never acknowledged",
                    size_bytes - item.offset,
                    path,
                )
        if read_only:
            continue
        if size_bytes:  # A killed process may not have synced series to which new writes will refer.
            durable.sync(path)
        elif path not in damaged:
            logger.warning("%s is empty, and will be removed", path)
    for path, records in damaged.items():
        # A record without a header could be from any time up to about the newest that is known.
        newest_ms = max((head.view.max_ts_ms for head in generation.heads.values()), default=MAX_TIME_MS)
        spans = [r.span_ms or (MIN_TIME_MS, max(newest_ms, _modified_ms(path))) for r in records]
        spans = [span for span in spans if span[0] <= span[1]] or spans
        span_ms = (min(span[0] for span in spans), max(span[1] for span in spans))
        last = records[-1]
        reason = last.reason if isinstance(last, LostTail) else f"has {len(records)} damaged record(s)"
        damage.record(path, reason, span_ms)
        damage.keep_copy(path)  # The original stays until its intact records are flushed.


def _modified_ms(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
