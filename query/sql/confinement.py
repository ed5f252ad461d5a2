"""What the operating system can do to hold a SQL worker, should DuckDB's own locks fail.

Call `confine` before DuckDB starts its threads: Landlock binds the calling thread and those that it starts.
"""

import ctypes
import os
import resource
import signal
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# From Linux's uapi headers. The numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 1 << 1, 1 << 2, 1 << 3
_REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 5, 1 << 8, 1 << 14
_PR_SET_NO_NEW_PRIVS = 38
# How many kinds of file access each version of Landlock can deny.
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
_TRUNCATE_SINCE, _TCP_SINCE, _SCOPES_SINCE = 3, 4, 6


def limit_memory(more_bytes: int) -> None:
    """Allocations fail once the process has grown by this much."""
    with suppress(OSError, ValueError):
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        _set_limit(resource.RLIMIT_DATA, data_pages * resource.getpagesize() + more_bytes)


def limit_files(size_bytes: int) -> None:
    """Writes fail past this size of a file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _set_limit(resource.RLIMIT_FSIZE, size_bytes)


def confine(readable: Iterable[str | Path], writable: Path) -> None:
    """With Landlock, give up all TCP, and all files outside these paths."""
    with suppress(OSError, ValueError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Rather this process than the server.
    _set_limit(resource.RLIMIT_CORE, 0)
    version = landlock_version()
    if not version:
        return

    denied = struct.pack(
        "=QQQ",
        2 ** _FILE_RIGHTS[min(version, max(_FILE_RIGHTS))] - 1,
        0b11 if version >= _TCP_SINCE else 0,  # Bind and connect.
        0b11 if version >= _SCOPES_SINCE else 0,  # Abstract sockets and signals.
    )
    ruleset = _syscall(_CREATE_RULESET, denied, len(denied), 0)
    for path in (*readable, writable):
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            rights = _READ_FILE | _READ_FOLDER if os.path.isdir(path) else _READ_FILE
            if path is writable:
                rights |= (
                    _WRITE_FILE | _REMOVE_FILE | _MAKE_FILE | (_TRUNCATE if version >= _TRUNCATE_SINCE else 0)
                )
            _syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def landlock_version() -> int:
    """0 without Landlock."""
    if sys.platform != "linux":
        return 0
    try:
        return _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def _set_limit(kind: int, limit: int) -> None:
    hard = resource.getrlimit(kind)[1]
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


def _syscall(*arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
