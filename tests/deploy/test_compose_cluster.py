"""The settings of deploy/compose-cluster.yaml make a cluster that works."""

import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import yaml

from promlake.common.units import now_ms
from tests.support.peers import Minio
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT, require_peer
from tests.support.server import Server

DEPLOY = CHECKOUT / "deploy"


def load(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as s3:
        yield s3


def on_loopback(variables, s3, prefix):
    """The same variables, with this machine's addresses."""
    kept = {name: value for name, value in variables.items() if name != "PROMLAKE_ADVERTISE_URL"}
    credentials = {name: value for name, value in s3.client_environment.items() if "KEY" in name}
    # Of a repeated option, the last holds.
    options = f"{variables['PROMLAKE_OBJECT_STORE_OPTIONS']},endpoint={s3.url}"
    bucket = {"PROMLAKE_OBJECT_STORE": s3.bucket_url(prefix), "PROMLAKE_OBJECT_STORE_OPTIONS": options}
    return kept | credentials | bucket


def test_the_compose_services_make_a_pair_that_outlives_one_writer(tmp_path, s3):
    services = load(DEPLOY / "compose-cluster.yaml")["services"]
    subprocess.run(
        [require_peer("promtool"), "check", "config", "--agent", DEPLOY / "agent-cluster.yaml"], check=True
    )
    names = [
        urlsplit(target["url"]).hostname for target in load(DEPLOY / "agent-cluster.yaml")["remote_write"]
    ]

    def server(name):
        flags = [
            flag for flag in services[name]["command"][1:] if flag != f"--advertise-url=http://{name}:9201"
        ]
        return Server(tmp_path / name, *flags, env=on_loopback(services[name]["environment"], s3, "compose"))

    time_ms = now_ms()
    with ExitStack() as servers:
        writers = [servers.enter_context(server(name)) for name in names]
        for writer in writers:
            write(writer.url, [({"__name__": "up"}, [(time_ms, 1)])])
        query = servers.enter_context(server("query"))
        writers[0].stop()
        reply = query.get("/api/v1/query", {"query": "count_over_time(up[5m])"}).json()
        assert (reply["data"]["result"][0]["value"][1], reply.get("warnings")) == ("1", None)
