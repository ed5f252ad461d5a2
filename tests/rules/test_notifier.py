import base64
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry
from pydantic import ValidationError

from promlake.rules.notifier import Notifier
from promlake.rules.settings import RuleSettings
from tests.rules.webhook import Webhook
from tests.support.waiting import wait_for


@pytest.fixture
def receiver():
    with Webhook() as webhook:
        yield webhook


def alerts(*names, state="firing"):
    return {name: {"labels": {"alertname": name}, "annotations": {"state": state}} for name in names}


def received(webhook):
    return [
        (alert["labels"]["alertname"], alert["annotations"]["state"]) for alert in webhook.posted_alerts()
    ]


def count(registry, what, webhook):
    labels = {"alertmanager": f"{webhook.url}/api/v2/alerts"}
    return registry.get_sample_value(f"promlake_notifications_{what}", labels)


def test_a_bounded_queue_keeps_the_newest_state_until_alertmanager_is_back(receiver):
    registry = CollectorRegistry()
    receiver.status = 503
    with Webhook() as healthy:
        settings = RuleSettings(alertmanager_url=[receiver.url, healthy.url], alert_queue_capacity=3)
        with closing(Notifier(settings, registry)) as notifier:
            notifier.send(alerts("a", "b", "c"))
            wait_for(lambda: len(received(healthy)) == 3)
            notifier.send(alerts("b", "d", state="resolved"))
            attempts = len(receiver.requests)
            wait_for(lambda: len(receiver.requests) > attempts + 1)
            assert (count(registry, "queued", receiver), count(registry, "dropped_total", receiver)) == (3, 1)
            receiver.status = 200
            wait_for(lambda: count(registry, "queued", receiver) == 0)
    assert received(receiver) == [("b", "resolved"), ("c", "firing"), ("d", "resolved")]
    assert count(registry, "sent_total", healthy) == 5


def test_alerts_refused_as_invalid_do_not_block_later_ones(receiver):
    registry = CollectorRegistry()
    receiver.status = 400
    with closing(Notifier(RuleSettings(alertmanager_url=[receiver.url]), registry)) as notifier:
        notifier.send(alerts("bad"))
        wait_for(lambda: count(registry, "dropped_total", receiver) == 1)
        receiver.status = 200
        notifier.send(alerts(*map(str, range(1000))))
    assert [name for name, _ in received(receiver)] == list(map(str, range(1000)))


def test_a_password_in_the_url_is_sent_and_never_shown(receiver, caplog):
    caplog.set_level("DEBUG")
    registry = CollectorRegistry()
    receiver.status = 401
    url = receiver.url.replace("//", "//me:s3cret%21@") + "/prefix/"
    with closing(Notifier(RuleSettings(alertmanager_url=[url]), registry)) as notifier:
        notifier.send(alerts("a"))
        wait_for(lambda: "Cannot send alerts" in caplog.text)
    path, headers = receiver.requests[0]
    assert path == "/prefix/api/v2/alerts"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:s3cret!").decode()
    assert "s3cret" not in f"{caplog.text} {notifier.endpoints} {list(registry.collect())}"


def test_a_reload_changes_where_alerts_go(receiver):
    with Webhook() as new, closing(Notifier(RuleSettings(alertmanager_url=[receiver.url]))) as notifier:
        notifier.reconfigure(RuleSettings(alertmanager_url=[new.url]))
        notifier.send(alerts("a"))
        assert wait_for(lambda: received(new)) == [("a", "firing")]
    assert received(receiver) == []


@pytest.mark.parametrize("password", ["s3cret/x", "s3cret#x", "123?s3cret", "[s3cret]"])
def test_a_password_that_breaks_its_url_is_refused_without_being_shown(password):
    with pytest.raises(ValidationError) as refusal:
        RuleSettings(alertmanager_url=[f"http://me:{password}@127.0.0.1:9093"])
    [message] = [details["msg"] for details in refusal.value.errors()]
    assert "%2F" in message and "s3cret" not in message


def test_a_batch_that_is_too_large_for_a_proxy_is_split(receiver):
    registry = CollectorRegistry()
    receiver.max_bytes = 500
    with closing(Notifier(RuleSettings(alertmanager_url=[receiver.url]), registry)) as notifier:
        notifier.send(alerts(*map(str, range(20)), "huge" * 200, "last"))
    assert [name for name, _ in received(receiver)] == [*map(str, range(20)), "last"]
    assert count(registry, "dropped_total", receiver) == 1
