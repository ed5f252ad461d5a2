"""File operations that survive a power cut, and small checksummed documents."""

import ctypes
import errno
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from .errors import DamagedFileError, DataDirectoryError
from .units import MIB, now_ms

DISPLACED_SUFFIX = ".displaced"


def unique_name() -> str:
    """Never repeated, also across machines and restores. Later names usually sort later."""
    return f"{now_ms():011x}{secrets.token_hex(6)}"


def list_names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def move(source: Path, target: Path) -> None:
    make_folder(target.parent)
    os.replace(source, target)
    sync(target.parent)


def write_file(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
    """Create or replace a file; readers see all of the old one or all of the new."""
    write_copies([path], pieces)


def write_copies(paths: Sequence[Path], pieces: Sequence[bytes | memoryview]) -> None:
    """All are written before any is replaced, so a full disk leaves them all as they were."""
    unfinished = {path: path.with_name(path.name + ".tmp") for path in paths}
    try:
        for path, temporary in unfinished.items():
            make_folder(path.parent)
            with temporary.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in unfinished.items():
            move(temporary, path)
    except BaseException:
        for temporary in unfinished.values():
            temporary.unlink(missing_ok=True)
        raise


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS):
            raise
        shutil.copyfile(source, target)
        sync(target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not list_names(folder):
        folder.rmdir()


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(os.path.join(parent, name)).st_size
            except FileNotFoundError:
                continue
    return total


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            checksum = zlib.crc32(block, checksum)
    return checksum


def exchange(staged: Path, live: Path) -> None:
    """Swap two folders.

    Where the filesystem cannot do that in one step, `live` is absent for a moment, and a crash just then
    leaves it beside `staged` with DISPLACED_SUFFIX.
    """
    if not exchange_atomically(staged, live):
        displaced = staged.with_name(staged.name + DISPLACED_SUFFIX)
        os.replace(live, displaced)
        try:
            os.replace(staged, live)
        except OSError:
            os.replace(displaced, live)
            raise
        os.replace(displaced, staged)


def exchange_atomically(first: Path, second: Path) -> bool:
    """False if the system or the filesystem cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    swap, current_folder = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD.
    if sys.platform == "linux" and hasattr(libc, "renameat2"):
        failed = libc.renameat2(current_folder, bytes(first), current_folder, bytes(second), swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), swap)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def require_known_version(what: object, found: int, supported: int) -> None:
    if found > supported:
        raise DataDirectoryError(
            f"{what} has format version {found}, and this promlake reads up to {supported}. "
            "It was left untouched: upgrade promlake."
        )


def write_document(path: Path, kind: str, version: int, body: Any) -> None:
    write_file(path, [encode_document(kind, version, body)])


def encode_document(kind: str, version: int, body: Any) -> bytes:
    """JSON, whose `crc32` is that of the compact JSON of its other three keys."""
    content = {"kind": kind, "version": version, "body": body}
    return orjson.dumps({**content, "crc32": zlib.crc32(orjson.dumps(content))}) + b"\n"


def read_document(path: Path, kind: str, version: int) -> Any:
    """The body of a document in this version or an older one. Raises FileNotFoundError if there is none."""
    return decode_document(path.read_bytes(), path, kind, version)


def decode_document(encoded: bytes, origin: object, kind: str, version: int) -> Any:
    content = _verified(encoded, origin)
    if content["kind"] != kind:
        raise DamagedFileError(f"{origin} holds {content['kind']}, not {kind}")
    require_known_version(origin, content["version"], version)
    return content["body"]


def verified_document(path: Path) -> dict[str, Any]:
    return _verified(path.read_bytes(), path)


def _verified(encoded: bytes, origin: object) -> dict[str, Any]:
    try:
        content: dict[str, Any] = orjson.loads(encoded)
        if content.pop("crc32") == zlib.crc32(orjson.dumps(content)):
            return content
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise DamagedFileError(f"{origin} fails its checksum")
