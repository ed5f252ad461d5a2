"""The files in deploy/, and the pages about the server, agree with the server."""

import re
import shlex
import subprocess

import pytest
import yaml

from promlake.server.api import ROUTERS
from promlake.server.configuration import SettingsSource
from promlake.server.http.access import Access
from promlake.server.http.credentials import Credentials
from promlake.server.http.statuses import ForbiddenError
from promlake.server.setting_forms import flag_of
from promlake.server.settings import Settings
from tests.support.requirements import CHECKOUT, require_peer

DEPLOY = CHECKOUT / "deploy"


def image_settings():
    dockerfile = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    variables = dict(pair.split("=") for pair in shlex.split(re.search(r"^ENV (.*)", dockerfile, re.M)[1]))
    source = SettingsSource({}, variables)
    assert source.warnings() == []
    return source.load()


def test_compose_uses_flags_and_files_that_exist():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert set(services["promlake"]["command"][1:]) <= set(map(flag_of, Settings.model_fields))
    assert services["promlake"]["volumes"] == [f"promlake:{image_settings().data_dir}"]
    mounted = [volume.split(":")[0] for service in services.values() for volume in service.get("volumes", [])]
    assert {(DEPLOY / path).exists() for path in mounted if path.startswith(".")} == {True}
    subprocess.run(
        [require_peer("promtool"), "check", "config", "--agent", DEPLOY / "agent.yaml"], check=True
    )


@pytest.mark.parametrize("file", ["compose.yaml", "compose-cluster.yaml"])
def test_compose_serves_only_its_own_names(file):
    services = yaml.safe_load((DEPLOY / file).read_text())["services"]
    servers = {name: service for name, service in services.items() if "build" in service}
    assert servers
    for name, service in servers.items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        access = Access(SettingsSource({}, service["environment"]).load(), is_loopback=False)
        access.check_host({b"host": f"{name}:9201".encode()})
        with pytest.raises(ForbiddenError):
            access.check_host({b"host": b"other.example:9201"})


def test_the_data_source_lets_grafana_hide_nothing():
    [source] = yaml.safe_load((CHECKOUT / "grafana/provisioning/datasources/promlake.yaml").read_text())[
        "datasources"
    ]
    assert (source["jsonData"]["incrementalQuerying"], source["jsonData"]["seriesLimit"]) == (False, 0)


def test_every_route_is_documented():
    page = (CHECKOUT / "docs/api.md").read_text()
    paths = {route.path.replace(":path", "") for router in ROUTERS for route in router.routes}
    public = [path.removeprefix("/api/v1/") for path in paths if not path.startswith("/api/v1/writer/")]
    assert [path for path in public if f"`{path}`" not in page] == []


def test_the_documented_clients_load(tmp_path):
    example = re.search(r"```yaml\n(clients:.*?)```", (CHECKOUT / "docs/access.md").read_text(), re.S)[1]
    for name, content in {"auth.yaml": example, "agents.token": "a\n", "grafana.password": "b\n"}.items():
        (tmp_path / name).write_text(content)
    credentials = Credentials(tmp_path / "auth.yaml")
    assert (credentials.by_token(b"a").name, credentials.by_password(b"grafana:b").name) == (
        "agents",
        "grafana",
    )
