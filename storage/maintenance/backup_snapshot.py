"""The snapshot that a backup copies, which the backup's process asks the directory's server for.

It asks through the directory, so it needs no address or token. It locks `backup_id`, and makes an empty file
`backup-*.request`. The server answers with a snapshot of that name, and removes both if the lock is released.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DataDirectoryError
from promlake.storage.layout import Layout

from .snapshot import snapshot_of_stopped

WAIT_SECONDS = 300.0
_PREFIX, _REQUEST = "backup-", ".request"


@contextmanager
def sole_backup(layout: Layout) -> Iterator[str]:
    """Keeps out other backups of the directory. Gives the id that tells it from other directories."""
    with open(os.open(layout.backup_id, os.O_RDWR | os.O_CREAT), "r+") as file:
        if not _try_to_lock(file.fileno(), fcntl.LOCK_EX):
            raise DataDirectoryError(f"Another backup of {layout.root} is running. Wait for it to end.")
        if not (source := file.read().strip()):
            os.fchmod(file.fileno(), 0o644)  # The server may run as another user.
            print(source := durable.unique_name(), file=file, flush=True)
            os.fsync(file.fileno())
            durable.sync(layout.root)
        yield source


@contextmanager
def borrowed_snapshot(layout: Layout) -> Iterator[Path]:
    """It holds all that was acknowledged before this call. Use it within `sole_backup`."""
    _remove(layout, _snapshots(layout) | _requests(layout))
    name, deadline = _PREFIX + durable.unique_name(), time.monotonic() + WAIT_SECONDS
    try:
        (layout.root / (name + _REQUEST)).touch()
        while not (layout.snapshots / name).exists():
            if time.monotonic() > deadline:
                raise DataDirectoryError(
                    f"The server on {layout.root} made no snapshot in {WAIT_SECONDS:g} s. Its log says why, "
                    "unless it is of a release that has no `promlake backup`."
                )
            with _locking(layout.lock, fcntl.LOCK_EX) as is_stopped:
                if is_stopped and not (layout.snapshots / name).exists():
                    snapshot_of_stopped(layout, name)
            time.sleep(0.05)
        yield layout.snapshots / name
    finally:
        _remove(layout, {name})


def answer_backups(layout: Layout, take_snapshot: Callable[[str], object]) -> None:
    """The server's side."""
    made = _snapshots(layout)  # First, since a request is older than its snapshot.
    requested = _requests(layout)
    _remove(layout, made - requested)
    if requested:
        with _locking(layout.backup_id, fcntl.LOCK_SH) as has_died:
            if has_died:
                return _remove(layout, requested)
        for name in requested - made:
            take_snapshot(name)


def _snapshots(layout: Layout) -> set[str]:
    return {name for name in durable.list_names(layout.snapshots) if name.startswith(_PREFIX)}


def _requests(layout: Layout) -> set[str]:
    return {path.stem for path in layout.root.glob(f"{_PREFIX}*{_REQUEST}")}


def _remove(layout: Layout, names: set[str]) -> None:
    for name in names:
        (layout.root / (name + _REQUEST)).unlink(missing_ok=True)
        shutil.rmtree(layout.snapshots / name, ignore_errors=True)  # Both sides may be at it.


@contextmanager
def _locking(path: Path, mode: int) -> Iterator[bool]:
    """Gives False if someone else has the lock."""
    with ExitStack() as stack:
        access = os.O_RDWR if mode == fcntl.LOCK_EX else os.O_RDONLY  # As NFS requires.
        stack.callback(os.close, descriptor := os.open(path, access | os.O_CREAT, 0o644))
        yield _try_to_lock(descriptor, mode)


def _try_to_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
