"""A whole data directory: which of its blocks count, and all its series in one range of time."""

import fcntl
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from promlake.common.errors import BadInputError
from promlake.ingest.history.span import EVER, TimeSpan

from .binary import DamageError, ReportDamage
from .block import Block
from .head import Head
from .keys import KeyFilter, merged_by_key
from .scratch import Scratch

# A ULID. A block that is being written or deleted has a suffix.
_BLOCK_NAME = re.compile(r"[0-9A-Z]{26}")


class Directory:
    """Or a snapshot, one block, or an agent's directory. The head is empty until it is replayed."""

    def __init__(self, path: Path, scratch: Scratch, report: ReportDamage) -> None:
        _require_data(path)
        _require_no_prometheus(path)
        blocks, failures = [], {}
        for folder in _block_folders(path):
            try:
                blocks.append(Block(folder, report))
            except (DamageError, OSError) as error:
                failures[folder] = error
        # A crash can leave the blocks that a compaction replaced, with samples that were deleted since.
        replaced = {parent for block in blocks for parent in block.parents}
        for folder, failure in failures.items():
            if folder.name not in replaced:
                report(f"{folder}: left out: {failure}")
        blocks = [block for block in blocks if block.path.name not in replaced and not block.is_deletable]
        self._blocks = sorted(blocks, key=lambda block: not block.replaces_head)
        ends_ms = [block.span.end_ms + 1 for block in blocks if block.replaces_head]
        self.head = Head(path, max(ends_ms, default=EVER.start_ms), scratch, report)

    def spans(self) -> list[TimeSpan]:
        """They cover every sample, and may overlap."""
        return sorted([*(block.span for block in self._blocks), *self.head.spans])

    def series(self, span: TimeSpan, wanted: KeyFilter) -> Iterator[pa.Table]:
        """Series tables in the order of their keys. A key has a row for each place that has it."""
        streams = []
        for block in self._blocks:
            if block.span.overlaps(span):
                streams.append(block.series(span, wanted))
            else:
                block.forget()
        if any(span.overlaps(other) for other in self.head.spans):
            streams.append(self.head.series(span, wanted))
        return merged_by_key(streams)


def _block_folders(path: Path) -> list[Path]:
    if (path / "meta.json").exists():
        return [path]
    return sorted(child for child in path.iterdir() if _BLOCK_NAME.fullmatch(child.name) and child.is_dir())


def _require_data(path: Path) -> None:
    if not _block_folders(path) and not (path / "wal").is_dir():
        inner = next(
            (found.parent for pattern in ("*/wal", "*/*/meta.json") for found in path.glob(pattern)), None
        )
        hint = "" if inner is None else f". Try {path / inner.relative_to(path).parts[0]}"
        raise BadInputError(f"{path} is not a Prometheus data directory: it has no blocks and no wal{hint}")


def _require_no_prometheus(path: Path) -> None:
    """A running one moves samples from file to file, so some could be missed."""
    try:
        with (path / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BadInputError(
            f"a Prometheus is using {path}. Stop it, or import from its URL or from a snapshot"
        ) from None
    except OSError:  # There is no such file, or the filesystem has no locks.
        pass
