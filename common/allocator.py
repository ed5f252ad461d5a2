"""Settings of glibc's allocator. With the defaults, page faults double a scan's time."""

import ctypes

from .units import MIB

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 2)
        _libc.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)


def return_free_memory() -> None:
    """On its own, glibc keeps freed pages that lie below any still in use."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
