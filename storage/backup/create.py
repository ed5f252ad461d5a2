"""Adds a backup to an archive, and drops the oldest."""

import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from promlake.common import durable
from promlake.common.errors import BadInputError, DamagedFileError, DataDirectoryError
from promlake.storage.layout import Layout
from promlake.storage.maintenance.backup_snapshot import borrowed_snapshot, sole_backup
from promlake.storage.maintenance.check import check

from .archive import FILES, Archive, Backup, File, Progress, in_parallel
from .folder import Folder

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """`copied` are the files that were not taken on trust from an earlier backup."""

    backup: Backup
    copied: list[File]
    kept: list[str]


def back_up(
    directory: Path,
    archive: Archive,
    keep: int,
    *,
    verify: bool = False,
    progress: Progress = lambda *_: None,
) -> Outcome:
    """With `verify`, the files of earlier backups that this one shares are read again, and mended."""
    layout = Layout(directory.resolve())
    _require_suitable(layout, archive)
    with sole_backup(layout) as source:
        archive.claim(source)
        names = archive.names()
        earlier = _intact_backups(archive, names)
        stored = set() if verify else set(archive.objects.keys(FILES))
        known = {file[:3]: file for backup in earlier for file in backup.files if file.key in stored}
        name = f"{int(names[-1][:6]) + 1 if names else 1:06d}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        with borrowed_snapshot(layout) as snapshot:
            backup, copied = _copy(snapshot, archive, name, known, progress)
        present = set(archive.objects.keys(FILES))
        if lost := next((file for file in backup.files if file.key not in present), None):
            raise DataDirectoryError(f"{archive.objects.url}/{lost.key} has just gone. Run the backup again.")
        archive.write(backup)
        kept = [*earlier, backup][-keep:]
        _drop_the_rest(archive, kept, names, present)
    return Outcome(backup, copied, [each.name for each in kept])


def _require_suitable(layout: Layout, archive: Archive) -> None:
    layout.require_readable()
    if not layout.marker.exists():
        raise DataDirectoryError(f"No server has used {layout.root} yet. Check --data-dir.")
    if layout.attachment.exists():
        raise BadInputError(
            f"{layout.root} keeps its history in a bucket, which a copy of this disk would lack. "
            "Protect that with the object store's own versioning or replication."
        )
    if isinstance(archive.objects, Folder) and archive.objects.root.is_relative_to(layout.root):
        raise BadInputError(
            f"{archive.objects.url} is inside the data directory. Name a place on another disk."
        )


def _intact_backups(archive: Archive, names: list[str]) -> list[Backup]:
    backups = []
    for name in names:
        try:
            backups.append(archive.read(name))
        except DamagedFileError as error:
            logger.warning("%s, so that backup is of no use and will be dropped.", error)
    return backups


def _copy(
    snapshot: Path,
    archive: Archive,
    name: str,
    known: Mapping[tuple[str, int, int], File],
    progress: Progress,
) -> tuple[Backup, list[File]]:
    found, empty_folders = _contents(Layout(snapshot))
    shared = [known[file[:3]] for file in found if file[:3] in known]
    new = [file for file in found if file[:3] not in known]
    _require_intact(snapshot, {snapshot / file.path for file in shared})
    total_bytes = sum(file.size_bytes for file in new)

    def upload(file: File, checkpoint: Callable[[], None]) -> File:
        file = file._replace(checksum=durable.file_checksum(snapshot / file.path))
        archive.objects.upload(file.key, snapshot / file.path, file.checksum, checkpoint)
        progress(file.size_bytes, total_bytes)
        return file

    copied = in_parallel(upload, new)
    return Backup(name, sorted(shared + copied), empty_folders), copied


def _contents(snapshot: Layout) -> tuple[list[File], list[str]]:
    """Its files, as yet without checksums, and its empty folders."""
    files, empty_folders = [], []
    for path in _leaves(snapshot.root):
        relative, status = str(path.relative_to(snapshot.root)), path.stat()
        if path.is_dir():
            empty_folders.append(relative)
        elif path != snapshot.ha_claims:  # The server goes on appending to it, and can do without it.
            files.append(File(relative, status.st_size, status.st_mtime_ns, 0))
    return files, empty_folders


def _leaves(path: Path) -> Iterator[Path]:
    """Unlike a glob, this fails on a folder that it may not read."""
    if not (children := sorted(path.iterdir()) if path.is_dir() else []):
        yield path
    for child in children:
        yield from _leaves(child)


def _require_intact(snapshot: Path, trusted: set[Path]) -> None:
    """By the catalog's lists and checksums, so that a damaged or missing file pushes out no good copy."""
    report = check(snapshot, trusted=trusted)
    if report.problems:
        raise DamagedFileError(
            f"No backup was made, since the data directory is damaged: {'; '.join(report.problems[:5])}. "
            "Stop the server and run `promlake check --repair`, or restore the last backup."
        )
    for finding in report.quarantined:
        if finding.loses_data:
            logger.warning("%s", finding.warning())


def _drop_the_rest(archive: Archive, kept: list[Backup], names: list[str], keys: set[str]) -> None:
    """Lists first, so that none is ever left without its files."""
    for name in sorted(set(names) - {backup.name for backup in kept}):
        archive.forget(name)
    for key in sorted(keys - {file.key for backup in kept for file in backup.files}):
        archive.objects.delete(key)
