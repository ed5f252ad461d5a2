import pytest

from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.writer import claim, eviction
from tests.storage.conftest import clock, tiny_files  # noqa: F401


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    """Stores in this process wait for moments where servers wait for seconds."""
    monkeypatch.setattr(claim, "LISTING_SECONDS", 0)
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.02)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "SERIES_IDLE_SECONDS", 0)
    return tmp_path / "bucket"


@pytest.fixture
def requests(monkeypatch):
    """Counts requests to any bucket, and fails all from number `fail_from` on."""
    real = Bucket.request

    class Requests:
        count = 0
        fail_from = float("inf")

    def request(self, operation, key):
        Requests.count += 1
        if Requests.count > Requests.fail_from:
            self.is_failing = True
            raise BucketError("The object store failed.")
        return real(self, operation, key)

    monkeypatch.setattr(Bucket, "request", request)
    return Requests
