import shutil
import subprocess

import pytest

from promlake.common import units
from promlake.model.tables import Table
from promlake.storage.catalog import retirement, state
from promlake.storage.maintenance import compaction, deletion, scrub
from promlake.storage.parquet import part_writer
from promlake.storage.rollups import files
from tests.support.requirements import missing


@pytest.fixture
def disk_of_size(tmp_path):
    """Mounts a real filesystem of that many bytes."""
    disk = tmp_path / "disk"

    def mount(size_bytes):
        disk.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "promlake-test", disk]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
            missing("a small filesystem cannot be mounted here; that takes root on Linux")
        return disk

    yield mount
    if disk.is_mount():
        subprocess.run(["umount", disk], check=True)


@pytest.fixture
def tiny_files(monkeypatch):
    """Row groups and files so small that a few samples cross their boundaries."""
    monkeypatch.setattr(part_writer, "GROUP_ROWS", dict.fromkeys(Table, 16))
    monkeypatch.setattr(part_writer, "FILE_GROUPS", 3)
    monkeypatch.setattr(files, "GROUP_ROWS", 64)
    monkeypatch.setattr(files, "FILE_GROUPS", 2)
    monkeypatch.setattr(compaction, "MOST_ROWS_REWRITTEN_FOR_FEW", 16)


class _Time:
    def __init__(self):
        self.wall_offset_ms = 0
        self.elapsed_ms = 0

    def jump(self, duration_ms):
        """Only the system's clock moves."""
        self.wall_offset_ms += duration_ms

    def set(self, time_ms):
        self.jump(time_ms - units.now_ms())

    def let_pass(self, duration_ms):
        self.wall_offset_ms += duration_ms
        self.elapsed_ms += duration_ms


@pytest.fixture
def clock(monkeypatch):
    """Moves the clocks that storage reads."""
    import time

    moved = _Time()

    class Moved:
        sleep = staticmethod(time.sleep)

        @staticmethod
        def time_ns():
            return time.time_ns() + moved.wall_offset_ms * 1_000_000

        @staticmethod
        def monotonic():
            return time.monotonic() + moved.elapsed_ms / 1000

    for module in (units, state, compaction, deletion, retirement, scrub):
        monkeypatch.setattr(module, "time", Moved)
    return moved
