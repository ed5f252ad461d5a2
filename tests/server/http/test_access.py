import asyncio
import contextlib
import os
import re
import signal
import socket
import ssl

import httpx
import pytest

from promlake.common.yaml_source import ConfigError
from promlake.server.api import ROUTERS
from promlake.server.http.access import Access
from promlake.server.http.credentials import Credentials
from promlake.server.http.exchange import Exchange
from promlake.server.http.front import Front
from promlake.server.http.listener import exposure_warning, listen
from promlake.server.http.statuses import ForbiddenError
from promlake.server.settings import Settings
from tests.support.certificates import make_certificate
from tests.support.peers import PrometheusAgent, free_port, scrape_config
from tests.support.raw_http import exchange
from tests.support.server import Server
from tests.support.waiting import wait_for

SCOPES = ("write", "read", "sql", "admin", "cluster")
CLIENTS = """\
clients:
  - {name: writer, token: s3cret-write, scopes: [write]}
  - {name: reader, token_file: reader.token, scopes: READ}
  - {name: analyst, token: s3cret-sql, scopes: [sql]}
  - {name: operator, token: s3cret-admin, scopes: [admin]}
  - {name: query-node, token: s3cret-cluster, scopes: [cluster]}
  - {name: grafana, password: "s3cret: pässword", scopes: [read, sql]}
"""
ROUTES = [
    ("POST", "/api/v1/write"),
    *sorted(
        (method, re.sub(r"\{.*?\}", "x", route.path))
        for router in ROUTERS
        for route in router.routes
        for method in route.methods
    ),
]


def bearer(scope):
    return {"Authorization": f"Bearer s3cret-{scope}"}


def write_clients(folder):
    (folder / "reader.token").write_bytes(b"\xef\xbb\xbfs3cret-read\r\n")
    (folder / "auth.yaml").write_text(CLIENTS)
    return folder / "auth.yaml"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    alertmanager = f"http://alerts:s3cret-alerts@127.0.0.1:{free_port()}"
    flags = ["--auth-file", write_clients(folder), "--alertmanager-url", alertmanager, "--log-level", "debug"]
    flags += ["--external-url", "http://metrics.example/the/lake/"]
    with Server(folder / "data", *flags, "--enable-admin-api") as server:
        yield server


def test_only_the_two_probes_are_open(locked):
    assert len(ROUTES) > 40
    for method, path in [
        *ROUTES,
        ("GET", "/nothing"),
        ("GET", "/-/ready/"),
        ("GET", "/-/healthy/../../metrics"),
    ]:
        for headers in ({}, bearer("wrong")):
            assert exchange(locked.url, method, path, headers)[0] == 401, (method, path)
    for path in ("/-/healthy", "/-/ready"):
        assert locked.get(path).status_code == locked.request("HEAD", path).status_code == 200


@pytest.mark.parametrize("prefix", ["", "/the/lake"])
def test_each_route_takes_one_scope_and_shows_no_secret(locked, prefix):
    special = {"/api/v1/write": "write", "/api/v1/sql": "sql", "/-/reload": "admin"}
    for method, path in ROUTES:
        replies = {scope: locked.request(method, prefix + path, headers=bearer(scope)) for scope in SCOPES}
        allowed = [scope for scope, reply in replies.items() if reply.status_code not in (401, 403)]
        by_folder = "admin" if "/admin/" in path else "cluster" if "/writer/" in path else "read"
        assert allowed == [special.get(path, by_folder)], (method, path)
        assert replies[allowed[0]].status_code < 500, (method, path)
        assert not any("s3cret" in reply.text for reply in replies.values()), (method, path)
    assert "s3cret" not in locked.log


@pytest.mark.parametrize("prefix", ["", "/the/lake", "/the/%6cake", "/the/lake/the/lake"])
@pytest.mark.parametrize(
    "path", ["/api/v1/%61dmin/flush", "//api/v1/admin/flush", "/api/v1/x/../admin/flush"]
)
def test_another_spelling_of_a_path_gains_nothing(locked, prefix, path):
    assert exchange(locked.url, "POST", prefix + path, bearer("read"))[0] in (403, 404)


def test_everything_answers_under_the_path_of_the_external_url(locked):
    def get(path):
        return locked.get(path, headers=bearer("read"), follow_redirects=True)

    assert get("/the/lake/api/v1/query?query=7").json()["data"]["result"][1] == "7"
    assert locked.get("/the/lake/api/v1/query?query=7").status_code == 401
    assert locked.get("/the/lake/-/ready").status_code == 200
    assert get("/the/lakeside/api/v1/labels").status_code == 404
    assert get("/the/lake/graph?g0.expr=up").url.path == "/the/lake/"
    page = get("/the/lake")
    assets = [page.url.join(link) for link in re.findall(r'(?:src|href)="([^#"]+)"', page.text)]
    assert {(url.path.rpartition("/")[0], get(url).status_code) for url in assets} == {
        ("/the/lake/console", 200)
    }


@pytest.mark.parametrize("own_path", ["/metrics", "/api/v1/labels", "/console/main.js"])
def test_a_prefix_that_is_also_the_start_of_a_route_hides_nothing(own_path):
    prefix, seen = "/" + own_path.split("/")[1], []

    async def handle(exchange):
        seen.append(exchange.path)

    front = Front(Access(Settings(external_url=f"http://metrics.example{prefix}")))
    front.handlers = ({}, handle)
    for path in (own_path, prefix + own_path):
        asyncio.run(front.handle(Exchange(None, "GET", path, b"", {})))
    assert seen == [own_path, own_path]


def test_a_key_with_nothing_after_it_is_no_secret(tmp_path):
    (tmp_path / "auth.yaml").write_text("clients:\n-\n- {name: a, token: b, password: ~, scopes: [read, ~]}")
    credentials = Credentials(tmp_path / "auth.yaml")
    assert (credentials.by_token(b"b").name, credentials.by_password(b"a:")) == ("a", None)


def test_basic_authentication(locked):
    def status(**options):
        return locked.get("/api/v1/labels", **options).status_code

    assert status(auth=("grafana", "s3cret: pässword")) == 200
    assert status(auth=("anyone", "s3cret-read")) == 200
    assert status(auth=("reader", "s3cret: pässword")) == 401
    assert status(auth=("grafana", "")) == 401
    assert status(headers={"Authorization": "Basic !"}) == status(headers={"Authorization": "Basic a"}) == 401
    assert locked.get("/").headers["WWW-Authenticate"].startswith("Basic ")


def test_the_guard_knows_a_client_by_name(locked):
    locked.get("/api/v1/query", {"query": "vector(1)"}, headers=bearer("read"))
    assert '"reader"' in locked.get("/api/v1/status/expensive_queries", headers=bearer("read")).text


@pytest.mark.parametrize("path", ["/api/v1/admin/flush", "/-/reload", "/api/v1/write"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
        {
            "Origin": "http://other.example:9201",
            "Host": "other.example:9201",
            "Sec-Fetch-Site": "same-origin",
        },
    ],
)
def test_a_page_from_another_origin_changes_nothing(server, path, headers):
    reply = server.post(path, headers=headers)
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    "host",
    ["other.example", "other.example:9201", "localhost.other.example", "127.0.0.1.other.example", "a@[::1]"],
)
def test_a_foreign_name_reaches_nothing_on_loopback(server, host):
    for method, path in [*ROUTES, ("GET", "/nothing"), ("GET", "/-/ready"), ("GET", "/-/healthy")]:
        for origin in ({}, {"Origin": f"http://{host}"}):
            status, body = exchange(server.url, method, path, {"Host": host, **origin})
            assert status == 403, (method, path)
            assert method == "HEAD" or b"reverse proxy, set external_url" in body


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:9201", "127.0.0.1:80", "[::1]:9201", "10.1.2.3"])
def test_addresses_and_localhost_are_no_foreign_names(server, host):
    assert exchange(server.url, "GET", "/api/v1/labels", {"Host": host})[0] == 200


def test_which_names_are_the_servers_own(locked):
    def accepted(is_loopback, **settings):
        access, names = Access(Settings(**settings), is_loopback), []
        for name in ("people", "writer", "listed", "other"):
            with contextlib.suppress(ForbiddenError):
                access.check_host({b"host": f"{name}.example:9201".encode()})
                names.append(name)
        return names

    urls = {"external_url": "https://People.example/lake", "advertise_url": "http://writer.example:1"}
    assert accepted(True) == []
    assert accepted(True, **urls) == ["people", "writer"]
    assert accepted(False, **urls) == ["people", "writer", "listed", "other"]
    assert accepted(False, allowed_hosts=["listed.example"]) == ["listed"]
    assert exchange(locked.url, "GET", "/metrics", {"Host": "other.example", **bearer("read")})[0] == 200


def test_the_servers_own_pages_may(server):
    for headers in ({"Origin": server.url}, {"Origin": server.url, "Sec-Fetch-Site": "same-origin"}):
        assert server.post("/-/reload", headers=headers).status_code == 200


def test_behind_a_proxy_the_external_url_is_the_origin():
    headers = {b"origin": b"https://metrics.example", b"host": b"127.0.0.1:9201"}
    assert (
        Access(Settings(external_url="https://metrics.example/lake")).admit("/-/reload", headers).name == ""
    )
    with pytest.raises(ForbiddenError):
        Access(Settings()).admit("/-/reload", headers)


def test_tls_with_a_real_sender_and_rotation_without_a_restart(tmp_path):
    certificate, key = make_certificate(tmp_path)
    auth_file = write_clients(tmp_path)
    flags = ["--tls-cert-file", certificate, "--tls-key-file", key, "--auth-file", auth_file]
    with Server(tmp_path / "data", *flags, headers=bearer("read"), ca_file=certificate) as server:
        agent = PrometheusAgent(tmp_path / "agent", "--scrape.discovery-reload-interval=100ms")
        agent.config = scrape_config(
            {"agent": [agent.address]},
            write_to=[server.url + "/api/v1/write"],
            tls_config={"ca_file": str(certificate)},
            authorization={"credentials": "s3cret-write"},
        )
        with agent:
            wait_for(lambda: server.query("up")["result"])
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https:", "http:") + "/-/ready")

        make_certificate(tmp_path)
        (tmp_path / "reader.token").write_text("s3cret-new")
        os.kill(server.pid, signal.SIGHUP)
        wait_for(lambda: "Reloaded" in server.log)
        with httpx.Client(
            base_url=server.url, verify=ssl.create_default_context(cafile=certificate)
        ) as client:
            assert client.get("/metrics", headers=bearer("new")).status_code == 200
            assert client.get("/metrics", headers=bearer("read")).status_code == 401


def test_a_certificate_with_another_key_is_refused(tmp_path):
    certificate, key = make_certificate(tmp_path)
    old_key = key.rename(tmp_path / "old.pem")
    make_certificate(tmp_path)
    with pytest.raises(ConfigError, match="its own key"):
        Access(Settings(tls_cert_file=certificate, tls_key_file=old_key))
    with pytest.raises(ConfigError, match=r"tls_key_file: .*absent.pem cannot be read"):
        Access(Settings(tls_cert_file=certificate, tls_key_file=tmp_path / "absent.pem"))


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ("", r":1: no clients"),
        ("- {name: a, token: s3cret}", r":2: each client needs `scopes`"),
        ("- {name: a, token: s3cret, scopes: [raed]}", r":2: unknown scope; did you mean 'read'"),
        ("- {name: a, token:s3cret, scopes: [read]}", r":2: (unknown key|invalid YAML)"),
        ("- {name: a, token: *s3cret, scopes: [read]}", r":2: invalid YAML"),
        ("- {name: a, token_file: s3cret, scopes: [read]}", r":2: token_file cannot be read"),
        ("- {name: a, token: '', scopes: [read]}", r":2: token is empty"),
        ("- {name: a, token: s3cret b, scopes: [read]}", r":2: a token must be"),
        ("- {name: a, scopes: [read]}", r":2: a needs one of"),
        ("- {name: 'a:b', password: s3cret, scopes: [read]}", r":2: each client needs a `name`"),
        (
            "- {name: a, token: s3cret, scopes: read}\n- {name: b, token: s3cret, scopes: admin}",
            r":3: a has this",
        ),
    ],
)
def test_mistakes_in_credentials_are_placed_without_the_secret(tmp_path, clients, message):
    (tmp_path / "auth.yaml").write_text("clients:\n" + clients)
    with pytest.raises(ConfigError, match=message) as raised:
        Credentials(tmp_path / "auth.yaml")
    assert "s3cret" not in str(raised.value).removeprefix(str(tmp_path))


def test_exposure_without_authentication_is_announced():
    # A socket that was never bound reports the address of every interface.
    with socket.socket() as everywhere, listen("127.0.0.1:0") as loopback:
        assert exposure_warning(loopback, Settings()) is None
        assert "NO AUTHENTICATION" in exposure_warning(everywhere, Settings())
        assert "unencrypted" in exposure_warning(everywhere, Settings(auth_file="a"))
        assert exposure_warning(everywhere, Settings(auth_file="a", tls_cert_file="b")) is None
