"""Reaching an Alertmanager that is behind credentials, a private authority or a redirect."""

import base64
import ssl
from contextlib import closing

import httpx
import pytest
from pydantic import ValidationError

from promlake.rules.notifier import Notifier
from promlake.rules.settings import RuleSettings
from tests.rules.webhook import Webhook
from tests.support.certificates import make_certificate
from tests.support.peers import Alertmanager
from tests.support.waiting import wait_for

ALERT = {"a": {"labels": {"alertname": "Hot"}}}
# The password s3cret.
WEB_CONFIG = """\
tls_server_config:
  cert_file: cert.pem
  key_file: key.pem
  client_ca_file: cert.pem
  client_auth_type: RequireAndVerifyClientCert
basic_auth_users: {me: "$2b$04$abcdefghijklmnopqrstuuLZYjhNQAOdpbzt4WxWlUHjv1wsyH5DG"}
"""


class LockedAlertmanager(Alertmanager):
    def _wait_until_ready(self, timeout_seconds):
        wait_for(lambda: "TLS is enabled" in self.log)


def test_a_real_alertmanager_with_tls_and_a_password_is_reached_once_the_files_are_right(tmp_path, caplog):
    certificate, key = make_certificate(tmp_path)
    (tmp_path / "web.yml").write_text(WEB_CONFIG)
    (tmp_path / "stranger").mkdir()
    authority, password = make_certificate(tmp_path / "stranger")[0], tmp_path / "password"
    password.write_text("s3cret\n")
    config = {"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}
    with LockedAlertmanager(tmp_path, "--web.config.file=web.yml", config=config) as alertmanager:
        settings = RuleSettings(
            alertmanager_url=[f"https://me@{alertmanager.address}"],
            alertmanager_password_file=password,
            alertmanager_ca_file=authority,
            alertmanager_cert_file=certificate,
            alertmanager_key_file=key,
        )
        with closing(Notifier(settings)) as notifier:
            notifier.send(ALERT)
            wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
            certificate.with_name("copy").write_bytes(certificate.read_bytes())
            certificate.with_name("copy").replace(authority)
            context = ssl.create_default_context(cafile=certificate)
            context.load_cert_chain(certificate, key)
            with httpx.Client(verify=context, auth=("me", "s3cret"), trust_env=False) as client:
                [alert] = wait_for(lambda: client.get(f"https://{alertmanager.address}/api/v2/alerts").json())
    assert alert["labels"] == {"alertname": "Hot"}


def test_a_token_is_read_again_and_never_shown(tmp_path, caplog):
    caplog.set_level("DEBUG")
    (token := tmp_path / "token").write_text("s3cret-old\n")
    with Webhook() as proxy:
        proxy.status, proxy.answer = 401, b"unknown: Bearer s3cret-old"
        settings = RuleSettings(alertmanager_url=[proxy.url], alertmanager_token_file=token)
        with closing(Notifier(settings)) as notifier:
            notifier.send(ALERT)
            wait_for(lambda: "HTTP 401 'unknown: Bearer ***" in caplog.text)
            token.write_text("s3cret-new")
            wait_for(lambda: proxy.requests[-1][1]["Authorization"] == "Bearer s3cret-new")
            proxy.status = 200
            wait_for(proxy.posted_alerts)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(("status", "host"), [(301, "127.0.0.1"), (307, "127.0.0.1"), (308, "localhost")])
def test_a_redirect_is_followed_with_credentials_only_on_the_same_host(status, host):
    with Webhook() as front, Webhook() as behind:
        front.status, front.headers = status, {"Location": behind.url.replace("127.0.0.1", host) + "/moved"}
        with closing(
            Notifier(RuleSettings(alertmanager_url=[front.url.replace("//", "//me:pw@")]))
        ) as sender:
            sender.send(ALERT)
    [(path, headers)] = behind.requests
    basic = "Basic " + base64.b64encode(b"me:pw").decode()
    assert (path, headers["Authorization"]) == ("/moved", basic if host == "127.0.0.1" else None)
    assert behind.posted_alerts() == list(ALERT.values())


@pytest.mark.parametrize("problem", ["to a web page", "more than 10 times"])
def test_a_redirect_that_leads_to_no_alertmanager_is_a_failure(problem, caplog):
    with Webhook() as front, Webhook() as sign_in:
        front.status, front.headers = 302, {"Location": sign_in.url if "page" in problem else "/again"}
        sign_in.headers = {"Content-Type": "text/html"}
        with closing(Notifier(RuleSettings(alertmanager_url=[front.url]))) as notifier:
            notifier.send(ALERT)
    assert f"it redirects {problem}" in caplog.text


@pytest.mark.parametrize(
    ("user", "files", "message"),
    [
        ("", {"token": None}, "alertmanager_token_file cannot be read"),
        ("", {"token": "s3cret\ntwo"}, "must hold one line"),
        ("me:pw@", {"token": "s3cret"}, "not both"),
        ("", {"password": "s3cret"}, "takes only a user"),
        ("", {"ca": "s3cret"}, "alertmanager_ca_file cannot be used: expected PEM"),
        ("", {"cert": None}, "alertmanager_cert_file and its key cannot be used: No such file"),
        ("", {"key": "s3cret"}, "without alertmanager_cert_file"),
    ],
)
def test_files_that_cannot_work_are_refused_at_the_start(tmp_path, user, files, message):
    [(name, content)] = files.items()
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(ValidationError) as refusal:
        RuleSettings(
            alertmanager_url=[f"http://{user}127.0.0.1:9093"],
            **{f"alertmanager_{name}_file": tmp_path / name},
        )
    [problem] = [details["msg"] for details in refusal.value.errors()]
    assert message in problem and "s3cret" not in problem
