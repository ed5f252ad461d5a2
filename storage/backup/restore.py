"""Makes a data directory of a backup."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import BadInputError, DamagedFileError
from promlake.common.units import MIB
from promlake.storage.layout import Layout

from .archive import Archive, Backup, File, Progress, in_parallel

_PIECE_BYTES = 8 * MIB


def restore(
    archive: Archive, directory: Path, name: str | None = None, progress: Progress = lambda *_: None
) -> Backup:
    """The named backup, or else the newest. Until it is whole nothing opens the directory."""
    layout, source, names = Layout(directory.absolute()), archive.source(), archive.names()
    if source is None or not names:
        raise BadInputError(f"There is no finished backup in {archive.objects.url}.")
    begun = layout.unfinished_restore()
    if (name := name or begun or names[-1]) not in names:
        raise BadInputError(f"There is no backup {name} in {archive.objects.url}, only {', '.join(names)}.")
    if begun != name and set(durable.list_names(layout.root)) - {"lost+found", layout.marker.name + ".tmp"}:
        raise BadInputError(f"{layout.root} is not empty. Give --data-dir a new folder.")
    try:
        backup = archive.read(name)
        layout.mark_restoring(name)
        _fill(archive, backup, layout, source, progress)
    except DamagedFileError as error:
        others = ", ".join(other for other in names if other != name)
        advice = f"Try another with --backup, in a new folder: {others}" if others else "There is no other"
        raise DamagedFileError(f"The backup {name} is damaged: {error}. {advice}.") from None
    return backup


def _fill(archive: Archive, backup: Backup, layout: Layout, source: str, progress: Progress) -> None:
    (marker,) = (file for file in backup.files if file.path == layout.marker.name)
    total_bytes = backup.size_bytes

    def fetch(file: File, checkpoint: Callable[[], None] = lambda: None) -> None:
        path = layout.root / file.path
        if not (path.exists() and durable.file_checksum(path) == file.checksum):
            _download(archive, file, path, checkpoint)
        progress(file.size_bytes, total_bytes)

    in_parallel(fetch, (file for file in backup.files if file != marker))
    for folder in backup.empty_folders:
        durable.make_folder(layout.root / folder)
    durable.write_file(layout.backup_id, [source.encode(), b"\n"])
    fetch(marker)


def _download(archive: Archive, file: File, path: Path, checkpoint: Callable[[], None]) -> None:
    durable.make_folder(path.parent)
    objects, checksum, unfinished = archive.objects, 0, path.with_name(path.name + ".tmp")
    with unfinished.open("wb") as copy:
        for start in range(0, file.size_bytes, _PIECE_BYTES):
            checkpoint()
            try:
                piece = objects.get_range(file.key, start, min(start + _PIECE_BYTES, file.size_bytes))
            except FileNotFoundError:
                raise DamagedFileError(f"{objects.url}/{file.key} is missing") from None
            checksum = zlib.crc32(piece, checksum)
            copy.write(piece)
    if checksum != file.checksum:
        raise DamagedFileError(f"{objects.url}/{file.key} fails its checksum")
    os.utime(unfinished, ns=(file.modified_ns, file.modified_ns))  # So the next backup need not read it.
    durable.sync(unfinished)
    durable.move(unfinished, path)
