from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine
from promlake.query.guard.settings import GuardSettings
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.query.guard.support import fleet, reconfigure
from tests.support import remote_write
from tests.support.server import Server


@pytest.fixture(scope="package")
def _shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "config.yaml").write_text("retention: '0'\n")
    with Server(folder / "data", "--config", folder / "config.yaml") as server:
        remote_write.write(server.url, fleet())
        yield server


@pytest.fixture
def server(_shared_server):
    """A real server with the fleet not yet flushed, and default settings until a test reloads others."""
    reconfigure(_shared_server)
    return _shared_server


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("store"), StoreSettings(retention="0")) as store:
        _write(store, fleet())
        yield store


@pytest.fixture
def write(store):
    return lambda series: _write(store, series)


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def make_reads(store, registry):
    """The guard on a real store and engine, without HTTP. In the end it must have freed everything."""
    made = []
    with closing(Engine()) as engine:

        def make(ingest_is_behind=lambda: False, is_remote=False, **settings):
            made.append(
                Reads(store, engine, GuardSettings(**settings), registry, ingest_is_behind, is_remote)
            )
            return made[-1]

        yield make
        for reads in made:
            reads.close()
            assert reads.ledger.list_running() == []
            assert registry.get_sample_value("promlake_read_memory_bytes") == 0


def _write(store, series):
    with closing(Receiver(store, IngestSettings(), None)) as receiver:
        outcome = receiver.submit(remote_write.body(series), "application/x-protobuf", "snappy").result()
    assert outcome.error is None
