import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from promlake.common.allocator import drop_compiler_pages, drop_pages
from promlake.storage.write.screening import time_span

pytestmark = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")


def compiler_kib():
    mappings = re.findall(r"libllvmlite\.so\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return sum(map(int, mappings))


def test_only_pages_that_lie_wholly_in_the_range_are_dropped():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 4 * page, mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 1
    drop_pages(memory.ctypes.data + 1, 4 * page - 2)
    drop_pages(memory.ctypes.data + 1, 5)
    assert memory.reshape(4, page).sum(axis=1).tolist() == [page, 0, 0, page]


def test_kernels_run_without_the_compilers_pages():
    time_span.load()
    drop_compiler_pages()
    assert time_span(np.array([3, 1, 2])) == (1, 3)
    assert 0 < compiler_kib() < 16 * 1024
