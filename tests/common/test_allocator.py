import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from promlake.common import allocator
from promlake.common.allocator import drop_compiler_pages, drop_pages
from promlake.common.units import MIB
from promlake.storage.write.screening import time_span

pytestmark = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")


def resident_kib(path):
    mappings = re.findall(path + r"\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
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
    assert 0 < resident_kib(r"libllvmlite\.so") < 16 * 1024


def test_memory_is_trimmed_only_past_what_was_ever_left_after_a_trim(monkeypatch):
    resident, trimmed_at, trimmer = [0], [], allocator.Trimmer()
    assert allocator.unmapped_bytes() > 10 * MIB
    monkeypatch.setattr(allocator, "unmapped_bytes", lambda: resident[-1] * MIB)
    monkeypatch.setattr(allocator, "return_free_memory", lambda: trimmed_at.append(resident.pop()))
    for used_mib, free_mib in [(500, 100), (300, 220), (300, 240), (600, 0), (400, 220)]:
        resident[:] = used_mib, used_mib + free_mib
        trimmer.trim_if_past_peak()
    assert trimmed_at == [600, 540, 600]
