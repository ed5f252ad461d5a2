"""Which pages the process keeps: the settings of glibc's allocator, and advice to the kernel."""

import ctypes
import mmap
import re
from contextlib import suppress
from pathlib import Path

from .units import MIB

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_PAST_PEAK_BYTES = 32 * MIB
# In smaps: a part of LLVM that is read-only, and has no page that the loader changed before that.
_COMPILER_MAPPING = re.compile(
    rb"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB",
    re.MULTILINE,
)

_libc = ctypes.CDLL(None)
# Python's own mappings have this call, but each keeps a descriptor open.
advise = _libc.madvise
advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def keep_freed_memory() -> None:
    """With glibc's defaults, page faults double a scan's time."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)  # Each further one would grow to its own peak.
        _libc.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)


def return_free_memory() -> None:
    """On its own, glibc keeps freed pages that lie below any still in use."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class Trimmer:
    """Keeps freed pages from setting a new peak. Below it they do no harm, and save faults when reused."""

    def __init__(self) -> None:
        self._peak_bytes = 0

    def trim_if_past_peak(self) -> None:
        if hasattr(_libc, "malloc_trim") and unmapped_bytes() > self._peak_bytes + _PAST_PEAK_BYTES:
            return_free_memory()
            self._peak_bytes = max(self._peak_bytes, unmapped_bytes())


def unmapped_bytes() -> int:
    with suppress(OSError):
        _, resident_pages, mapped_pages, *_ = Path("/proc/self/statm").read_bytes().split()
        return (int(resident_pages) - int(mapped_pages)) * mmap.PAGESIZE
    return 0


def drop_pages(address: int, size_bytes: int) -> None:
    """Those wholly in the range. A mapped file's come back when they are next read; any others are lost."""
    skipped_bytes = -address % mmap.PAGESIZE
    if (pages := (size_bytes - skipped_bytes) // mmap.PAGESIZE) > 0:
        advise(address + skipped_bytes, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def drop_compiler_pages() -> None:
    """Loading kernels reads some 65 MiB of LLVM, which running them does not need."""
    with suppress(OSError):
        for start, end in _COMPILER_MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
            drop_pages(int(start, 16), int(end, 16) - int(start, 16))
