"""No password is shown, whatever characters it holds and wherever it was put."""

import json

import pytest

from promlake.common.errors import PromlakeError
from promlake.common.yaml_source import ConfigError
from promlake.query import Client
from promlake.server.configuration import SettingsSource
from promlake.server.setting_forms import shown_settings, variable_of
from promlake.storage.bucket.object_store.bucket import Bucket
from promlake.storage.bucket.settings import BucketSettings
from tests.support.peers import free_port
from tests.support.server import Server
from tests.support.waiting import wait_for

PASSWORDS = [
    *(f"s3cret{odd}s3cret" for odd in [*"\"'\\ \t\n@/?#,:[]{}%=*é\u2100\u2028", "://", "[x]"]),
    "1/s3cret",
    "s3cret" * 40,
]
ADDRESSES = {
    "alertmanager_url": "http://u:{}@127.0.0.1:1",
    "external_url": "http://u:{}@127.0.0.1:1",
    "advertise_url": "http://:{}@127.0.0.1:1",
    "object_store": "s3://u:{}@bucket",
    "ray_address": "ray://u:{}@127.0.0.1:1",
    "listen": "u:{}@127.0.0.1:1",
}


def shown_or_refused(source):
    try:
        return str(shown_settings(source.load()))
    except ConfigError as error:
        return str(error)


@pytest.mark.parametrize("password", PASSWORDS)
def test_settings_and_their_errors(password, tmp_path):
    file = tmp_path / "promlake.yaml"
    for name, form in ADDRESSES.items():
        address = form.format(password)
        file.write_text(f"{name}: {json.dumps(address)}")
        for source in (
            SettingsSource({name: [address] if name == "alertmanager_url" else address}),
            SettingsSource({}, {variable_of(name): address}),
            SettingsSource(config_file=file),
        ):
            assert "s3cret" not in shown_or_refused(source), name
    assert "s3cret" not in shown_or_refused(SettingsSource({"object_store_options": [f"token={password}"]}))


@pytest.mark.parametrize(
    "text",
    [
        "object_store_options: {token: *s3cret}",
        "object_store_options: {token:s3cret}",
        "object_store_options: {token: [s3cret]}",
        "object_store_options: s3cret",
        "alertmanager_url:http://u:s3cret@127.0.0.1:1",
        "alertmanager_url: http://127.0.0.1:1/?token=s3cret",
    ],
)
def test_secrets_in_mistyped_files(text, tmp_path):
    (tmp_path / "promlake.yaml").write_text(text)
    assert "s3cret" not in shown_or_refused(SettingsSource(config_file=tmp_path / "promlake.yaml"))


@pytest.mark.parametrize("password", PASSWORDS)
def test_the_clients_errors(password):
    with pytest.raises(PromlakeError) as raised:
        Client(f"http://127.0.0.1:{password}@127.0.0.1:{free_port()}").query("1")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("token", ["s3cret\n", "s3cret ", "s3creté"])
def test_a_mistyped_token(token):
    with pytest.raises(PromlakeError, match="token is not valid") as raised:
        Client(f"http://127.0.0.1:{free_port()}", token=token)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("option", ["endpoint", "proxy_url"])
def test_the_buckets_errors(option):
    address = f"127.0.0.1:{free_port()}"
    options = {"endpoint": f"http://{address}", "access_key_id": "a", "secret_access_key": "s3cret"}
    options[option] = f"http://u:s3cret@{address}"
    with pytest.raises(PromlakeError) as raised:
        Bucket(BucketSettings(object_store="s3://bucket", object_store_options=options)).get("key")
    assert "s3cret" not in str(raised.value)


def test_a_running_server(tmp_path):
    rule = "{alert: A, expr: vector(1), annotations: {link: '{{ $externalURL }}'}}"
    (tmp_path / "rules.yaml").write_text(f"groups: [{{name: g, interval: 1s, rules: [{rule}]}}]")
    url = f'http://u:s3cret"s3cret@127.0.0.1:{free_port()}'
    flags = ["--alertmanager-url", url, "--external-url", url, "--rules", tmp_path / "rules.yaml"]
    with Server(tmp_path / "data", *flags, "--log-level", "debug") as server:
        wait_for(lambda: "Cannot send alerts" in server.log)
        paths = ["status/flags", "status/runtimeinfo", "alertmanagers", "alerts", "rules"]
        replies = [server.get(f"/api/v1/{path}").text for path in paths] + [server.get("/metrics").text]
    assert "http://<secret>@127.0.0.1" in replies[0]
    assert not any("s3cret" in text for text in (*replies, server.log))
