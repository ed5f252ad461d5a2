"""Notes, at a writer's start, what its last run took and this disk does not have.

Each loss is a note in the quarantine, like any damage. So every reader of the directory warns of it, the
writer publishes it to query nodes, and an operator acknowledges it by removing the note.
It covers the hours that were open and, after a crash, the time from shortly before its document was written.
"""

from contextlib import suppress

from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.storage.bucket.object_store.documents import REFRESH_MS, WriterDocument
from promlake.storage.bucket.object_store.gaps import Span, shared, spans_of_hours
from promlake.storage.catalog.catalog import Catalog

_LOST = "stands for what this writer had not yet uploaded when it lost its disk"


def note_losses(catalog: Catalog, found: WriterDocument, own: WriterDocument, *, is_original: bool) -> None:
    """`found` is what the last run published, and `own` what this directory holds.

    A directory `is_original` if it has joined before, and was not copied or restored since.
    """
    is_same_disk = found.disk_id == own.disk_id or (not found.disk_id and is_original)
    has_its_hours = is_original or set(found.open_hours) <= set(own.open_hours)
    # A run that did not stop cleanly may have gone on without the bucket until now.
    was_cut_short = found.horizon_ms < MAX_TIME_MS and found.is_running and found.has_had_writes
    if is_same_disk and has_its_hours and own.newest_ts_ms >= found.newest_ts_ms:
        if was_cut_short and not is_original:  # The run may have outlived this copy, with no news to write.
            unknown = (max(own.newest_ts_ms + 1, found.horizon_ms), found.written_ms + REFRESH_MS)
            _record(catalog, found, shared([unknown], [(MIN_TIME_MS, now_ms())]))
        return
    for gap in found.gaps:
        path = catalog.layout.root / gap.file
        if is_original and not is_same_disk and path.name.startswith(_prefix(own.disk_id)):
            continue  # The disk that was taken for lost is back.
        with suppress(ValueError):  # A name from the bucket that is no path in this directory.
            catalog.damage.record(path, gap.reason, (gap.start_ms, gap.end_ms))
    later = [(found.horizon_ms, MAX_TIME_MS)] if was_cut_short else []
    last_ms = max(now_ms() if was_cut_short else found.written_ms, found.newest_ts_ms)
    _record(catalog, found, shared([*spans_of_hours(found.open_hours), *later], [(MIN_TIME_MS, last_ms)]))


def _record(catalog: Catalog, found: WriterDocument, lost: list[Span]) -> None:
    for start_ms, end_ms in lost:
        name = f"{_prefix(found.disk_id)}{found.horizon_ms}-{start_ms}"
        catalog.damage.record(catalog.layout.log / name, _LOST, (start_ms, end_ms))


def _prefix(disk_id: str) -> str:
    return f"lost-{disk_id}-"
