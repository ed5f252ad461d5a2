import subprocess

import pytest

from promlake.common.yaml_source import ConfigError
from promlake.rules.files import load_rules
from promlake.rules.settings import RuleSettings
from tests.support.requirements import require_peer

RULES = """\
groups:
  - name: nodes
    interval: 30s
    limit: 10
    labels: {team: infra, tier: "1"}
    rules:
      - record: job:up:sum
        expr: sum   by(job)(up)
      - alert: Down
        expr: |
          up == 0
        for: 5m
        keep_firing_for: 1h30m
        labels: &shared
          page: yes
          tier: 1.10
        annotations:
          summary: "{{ $labels.instance }} ist ausgefallen: Ünïcode"
      - alert: Always
        expr: 1
        labels:
          <<: *shared
          page: 010
"""


def load(tmp_path, content, **settings):
    path = tmp_path / "rules.yml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_rules(RuleSettings(rules=[str(path)], **settings))


def mistake(tmp_path, content):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, content)
    return str(caught.value).replace(f"{tmp_path}/", "")


@pytest.mark.parametrize(
    "content",
    [
        RULES,
        RULES.encode("utf-8-sig"),
        RULES.replace("\n", "\r\n"),
        RULES.replace("\n", "\r"),
        RULES.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{RULES}\n\n---\n",
    ],
    ids=["plain", "bom", "crlf", "cr", "utf-16", "document-marks"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    [group] = load(tmp_path, content)
    recorded, down, always = group.rules
    assert (group.name, group.interval_ms, group.query_offset_ms, group.limit) == (
        "nodes",
        30_000,
        15_000,
        10,
    )
    assert (recorded.query, recorded.labels) == ("sum by (job) (up)", {"team": "infra", "tier": "1"})
    assert (down.for_ms, down.keep_firing_for_ms) == (300_000, 5_400_000)
    assert down.labels == {"page": "yes", "team": "infra", "tier": "1.10"}
    assert down.annotation_templates["summary"].source.endswith("Ünïcode")
    assert always.labels == {"page": "010", "team": "infra", "tier": "1.10"}


def test_groups_take_the_settings_only_where_they_are_silent(tmp_path):
    text = "groups:\n- {name: a}\n- {name: b, interval: 0s, query_offset: 0s, rules: []}"
    groups = load(tmp_path, text, rule_interval="10s", rule_query_offset="1m")
    assert [(group.interval_ms, group.query_offset_ms) for group in groups] == [(10_000, 60_000), (10_000, 0)]
    assert load(tmp_path, "") == load(tmp_path, "# nothing yet\ngroups:\n") == []


MISTAKES = [
    ("groups:", "group:", "1: unknown key 'group' in a rule file; did you mean 'groups'?"),
    ("interval: 30s", "Interval: 30s", "3: unknown key 'Interval' in a group; did you mean 'interval'?"),
    ("interval: 30s", "interval: 30", "3: group 'nodes': interval: '30' is not a duration"),
    ("limit: 10", "limit: ten", "4: group 'nodes': limit: 'ten' is not a whole number"),
    ("name: nodes", "name:", "2: a group needs a name"),
    (
        "annotations:",
        "anotations:",
        "17: unknown key 'anotations' in rule 'Down'; did you mean 'annotations'?",
    ),
    ("for: 5m", "for: 5 minutes", "12: rule 'Down': for: '5 minutes' is not a duration"),
    ("for: 5m", "for: 5m\n        for: 6m", "13: 'for' is given twice, also on line 12"),
    ("for: 5m", "record: x", "9: a rule needs either 'record' or 'alert'"),
    ("        for: 5m", "\tfor: 5m", "12: this line is indented with a tab"),
    ("by(job)(up)", "by(job)(up", "8: rule 'job:up:sum': expr: "),
    ("expr: 1", "expr:", "20: rule 'Always': expr: a PromQL expression is needed"),
    ("(up)", "(up)\n        for: 1m", "9: rule 'job:up:sum': for: only an alert can have this"),
    ("job:up:sum", 'up{a="b"}', "7: rule 'up{a=\"b\"}': record: a metric name has no braces"),
    ("$labels.instance", "$value | humanise", "18: rule 'Down': annotation 'summary': unknown function"),
    ("page: 010", "page: {{ $value }}", "23: a key must be text, not a mapping: put quotes around"),
    ("page: 010", "page: {{ $value }} of them", "23: "),
    ("page: 010", "page: [a]", "23: label page must be text, not a list"),
    ("page: 010", "__name__: x", "23: rule 'Always': a rule cannot set the label __name__"),
    ("page: 010", "page: note: this", "23: invalid YAML"),
    ("groups:", "```yaml\ngroups:", "1: invalid YAML"),
    ("*shared", "*other", "22: *other refers to no complete &other"),
    ("page: 010", "page: 010\n  - name: nodes", "24: group 'nodes' is in this file twice"),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[new for _, new, _ in MISTAKES])
def test_a_mistake_is_named_with_its_line_and_promtool_refuses_it_too(tmp_path, old, new, message):
    assert mistake(tmp_path, RULES.replace(old, new)).startswith(f"rules.yml:{message}")
    assert promtool_check(tmp_path / "rules.yml").returncode != 0


def promtool_check(path):
    return subprocess.run([require_peer("promtool"), "check", "rules", path], capture_output=True, timeout=60)


def test_promtool_accepts_the_file_without_mistakes(tmp_path):
    load(tmp_path, RULES)
    assert promtool_check(tmp_path / "rules.yml").returncode == 0


def test_all_mistakes_are_reported_together(tmp_path):
    lines = mistake(tmp_path, RULES.replace("(up)", "(").replace("5m", "x").replace("expr: 1", "expr: a[5m]"))
    assert [line.split(":")[1] for line in lines.splitlines()] == ["8", "12", "20"]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 18), ("utf-16-be", 1), ("utf-32", 1)])
def test_text_in_another_encoding_is_not_misread(tmp_path, encoding, line):
    assert mistake(tmp_path, RULES.encode(encoding)).startswith(f"rules.yml:{line}: this is not UTF-8")


def test_globs_may_overlap_or_be_empty_but_a_named_file_must_exist(tmp_path):
    load(tmp_path, RULES)
    patterns = [f"{tmp_path}/*.yml", f"{tmp_path}/rules.*", f"{tmp_path}/none/*.yml"]
    assert len(load_rules(RuleSettings(rules=patterns))) == 1
    with pytest.raises(ConfigError, match=r"typo\.yml: cannot be read"):
        load_rules(RuleSettings(rules=[f"{tmp_path}/typo.yml"]))
    with pytest.raises(ConfigError, match="is a folder"):
        load_rules(RuleSettings(rules=[str(tmp_path)]))


def test_a_glob_that_matches_nothing_is_allowed_with_a_warning(tmp_path, caplog):
    assert load_rules(RuleSettings(rules=[str(tmp_path / "*.yml")])) == []
    assert "No rule file matches" in caplog.text


def test_keys_and_items_with_nothing_after_them_read_as_in_promtool(tmp_path):
    rule = "{alert: a, record: ~, expr: b, for: ~, labels: {c: ~}, annotations: ~}"
    text = f"groups:\n-\n- name: g\n  interval:\n  limit: -1\n  labels:\n  rules:\n  -\n  - {rule}\n"
    [group] = load(tmp_path, text)
    assert (group.interval_ms, group.limit, [rule.labels for rule in group.rules]) == (60_000, 0, [{"c": ""}])
    assert promtool_check(tmp_path / "rules.yml").returncode == 0


def test_a_template_that_can_only_fail_loads_as_in_promtool_but_with_a_warning(tmp_path, caplog):
    assert load(tmp_path, RULES.replace("$labels.instance", "humanize"))
    assert "rules.yml:18: rule 'Down': annotation 'summary' will show an error" in caplog.text
    assert promtool_check(tmp_path / "rules.yml").returncode == 0
