"""Settings of the Python process itself: logging, threads and memory."""

import gc
import logging
import os
import resource
import sys
import time
from contextlib import suppress

from promlake.common.allocator import keep_freed_memory
from promlake.common.no_pandas import hide_pandas


def start_logging(level: str) -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    # Libraries stay at warnings: httpx would log each URL, credentials included.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("promlake").setLevel(level.upper())


def prepare_process() -> None:
    """Call this before NumPy and Arrow are imported."""
    # Imports make a great many objects and no garbage. `settle_process` turns collection back on.
    gc.disable()
    # A thread that comes back from a kernel or an fsync waits this long for a busy one; by default 5 ms.
    sys.setswitchinterval(0.001)
    hide_pandas()
    # With one allocator, what Arrow frees NumPy can use, and one call gives it all back.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    keep_freed_memory()
    with suppress(ValueError, OSError):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def settle_process() -> None:
    """What start-up made stays for good, so the collector need never pause to look at it."""
    gc.freeze()
    gc.enable()
