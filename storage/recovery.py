"""Replays the log at start-up."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from . import durable
from .damage import DamageLog
from .log import DamagedRecord, TornTail, read_log
from .metrics import StorageMetrics
from .units import MAX_TIME_MS, MIN_TIME_MS
from .writer import Writer

logger = logging.getLogger(__name__)


def replay_log(
    files: Sequence[BinaryIO], writer: Writer, damage: DamageLog, metrics: StorageMetrics, *, read_only: bool
) -> None:
    generation = writer.generations[-1]
    damaged: dict[Path, list[tuple[int, int] | None]] = {}
    sizes_bytes = [os.fstat(file.fileno()).st_size for file in files]
    generation.expect_replay(sum(sizes_bytes))
    for file, size_bytes in zip(files, sizes_bytes, strict=True):
        path = Path(file.name)
        generation.add_log(path, size_bytes)
        if size_bytes == 0 and not read_only:
            logger.warning("%s is empty, and will be removed", path)
        for item in read_log(file):
            if isinstance(item, DamagedRecord):
                damaged.setdefault(path, []).append(item.span_ms)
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
        if not read_only:  # A killed process may not have synced series to which new writes will refer.
            durable.sync(path)
    for path, spans_ms in damaged.items():
        # A record without a header could be from any time up to about the newest that is known.
        newest_ms = max((head.view.max_ts_ms for head in generation.heads.values()), default=MAX_TIME_MS)
        spans = [span or (MIN_TIME_MS, max(newest_ms, _modified_ms(path))) for span in spans_ms]
        spans = [span for span in spans if span[0] <= span[1]] or spans
        span_ms = (min(span[0] for span in spans), max(span[1] for span in spans))
        damage.record(path, f"has {len(spans_ms)} damaged record(s)", span_ms)
        # The original stays until its intact records are flushed.
        if not read_only and not damage.aside(path).exists():
            durable.make_folder(damage.aside(path).parent)
            durable.link_or_copy(path, damage.aside(path))
            durable.sync(damage.aside(path).parent)


def _modified_ms(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
