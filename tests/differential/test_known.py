"""Each difference that the comparison allows is one that Prometheus made."""

from tests.differential.known import CHANGES, NEW_NOTES, change_behind
from tests.support.requirements import require_shared


def test_every_change_is_in_the_changelog():
    changelog = require_shared("reference/prometheus-3.14/CHANGELOG.md").read_text()
    assert [change.line for change in (*CHANGES, *NEW_NOTES) if change.line not in changelog] == []


def test_an_ordinary_query_has_no_excuse():
    assert change_behind("sum(rate(requests_total[5m])) - up", {}, {}) is None
    assert change_behind("label_join(up)", {"error": "same labelset"}, {}) is None
