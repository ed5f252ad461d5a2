"""Fills the kernel cache from short-lived processes, since the compiler never gives its memory back."""

import fcntl
import importlib
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from promlake.common.container import container_memory_bytes, usable_cores
from promlake.common.errors import PromlakeError
from promlake.common.jit import KERNELS, Kernel
from promlake.common.units import MIB

_NAMESPACE = "promlake"
_PACKAGES = ("common", "model", "storage", "ingest", "query", "rules")
_DEFINES_KERNELS = re.compile(rb"\n@(brief_)?kernel\n")
_IMPORTER = "promlake.ingest.history."
# There are too few modules to keep more of them busy.
_MAX_COMPILERS = 8
# The process that waits for the compilers takes less than one of them.
_COMPILER_BYTES = 340 * MIB


def missing_kernels(only_for_serving: bool = False) -> list[Kernel]:
    """Imports every module that defines kernels, and lists those that are not in the cache."""
    for package in _PACKAGES:
        folder = Path(importlib.import_module(f"{_NAMESPACE}.{package}").__path__[0])
        for path in folder.rglob("*.py"):
            module = ".".join([_NAMESPACE, package, *path.relative_to(folder).with_suffix("").parts])
            is_wanted = not (only_for_serving and module.startswith(_IMPORTER))
            if is_wanted and _DEFINES_KERNELS.search(path.read_bytes()):
                importlib.import_module(module)
    return [kernel for kernel in KERNELS if not kernel.is_cached()]


def compile_kernels(
    kernels: Sequence[Kernel], stopping: threading.Event | None = None, memory_bytes: int = 0
) -> None:
    """Returns once these are cached, or soon after `stopping` is set. 0 bytes mean the container's."""
    room = max((memory_bytes or container_memory_bytes()) // _COMPILER_BYTES - 1, 1)
    stopping = stopping or threading.Event()
    # The largest first, so that the compilers finish together.
    modules = sorted(
        {kernel.__module__ for kernel in kernels}, key=lambda name: -_source(name).stat().st_size
    )
    command = [sys.executable, "-P", "-m", __name__, *modules]
    compilers = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        for _ in range(min(usable_cores(), len(modules), room, _MAX_COMPILERS))
    ]
    try:
        while any(compiler.poll() is None for compiler in compilers):
            if stopping.wait(0.05):
                return
    finally:
        for compiler in compilers:
            compiler.kill()
            compiler.wait()
    # What one compiler dropped, another picks up: each goes through all the modules.
    if compilers and all(compiler.returncode for compiler in compilers):
        raise PromlakeError(
            f"compiling the kernels failed with status {compilers[0].returncode}; it needs about 500 MiB of "
            "memory and a writable folder, which NUMBA_CACHE_DIR can name"
        )


def load_kernels(stopping: threading.Event) -> None:
    """Spares later requests the wait for a kernel's first use."""
    for kernel in list(KERNELS):
        if stopping.wait(0.01):
            return
        kernel.load()


def _source(module: str) -> Path:
    return Path(str(importlib.import_module(module).__file__))


def _compile_share(modules: Sequence[str]) -> None:
    """A lock on a module's source claims it, among the compilers of every server that is starting.

    The first pass takes what nobody else has; the second waits for the rest.
    """
    for mode in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):
        for module in modules:
            with _source(module).open("rb") as source:
                try:
                    fcntl.flock(source, mode)
                except BlockingIOError:
                    continue
                except OSError:
                    pass  # A filesystem without locks only costs repeated work.
                for kernel in list(KERNELS):
                    if kernel.__module__ == module and not kernel.is_cached():
                        kernel.load()


if __name__ == "__main__":
    _compile_share(sys.argv[1:])
