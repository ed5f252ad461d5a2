"""The demo's fleet as test data: 16 nodes for two hours, with every incident, written once a run."""

import fcntl
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from promlake.common.units import HOUR_MS, now_ms
from tests.support.server import Server

NODES = 16
HISTORY_MS = 2 * HOUR_MS


@dataclass(frozen=True)
class DemoData:
    directory: Path
    end_ms: int

    @property
    def start_ms(self):
        return self.end_ms - HISTORY_MS

    def copy_to(self, path):
        return shutil.copytree(self.directory, path, dirs_exist_ok=True)


@dataclass(frozen=True)
class Demo(DemoData):
    server: Server


def send_demo_data(write_url, end_ms):
    """The same requests for any server."""
    from promlake.server.demo.fleet import Fleet
    from promlake.server.demo.sender import Sender

    Sender(write_url).send_history(Fleet(NODES, end_ms - HISTORY_MS, incidents_ms=end_ms, shards=2), end_ms)


@pytest.fixture(scope="session")
def demo_data(tmp_path_factory):
    """A flushed data directory with no server. Copy it before changing or serving it."""
    from promlake.server.demo.fleet import PERIOD_MS

    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    directory, done = root / "demo-data", root / "demo-data.end"
    with (root / "demo-data.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(directory, ignore_errors=True)
            end_ms = now_ms() // PERIOD_MS * PERIOD_MS
            with Server(directory, "--enable-admin-api") as server:
                send_demo_data(f"{server.url}/api/v1/write", end_ms)
                server.flush()
            done.write_text(str(end_ms))
    return DemoData(directory, int(done.read_text()))


@pytest.fixture(scope="session")
def demo(demo_data, tmp_path_factory):
    """A server on that data, which other tests share: read only."""
    directory = demo_data.copy_to(tmp_path_factory.mktemp("demo"))
    with Server(directory, "--enable-admin-api") as server:
        yield Demo(directory, demo_data.end_ms, server)
