"""`promlake rules test` must give promtool's verdict."""

import subprocess

import pytest

from promlake.rules.unit_tests.runner import run_file
from tests.support.forking import run_promlake
from tests.support.requirements import require_peer

ALERTS = """\
groups:
  - name: alerts
    interval: 1h
    rules:
      - alert: Hot
        expr: node:temp:max > 80
        for: 2m
        keep_firing_for: 2m
        labels: {severity: page}
        annotations: {text: "{{ $labels.node }} {{ $value }} {{ $externalLabels.site }} {{ $externalURL }}"}
"""
RECORDS = """\
groups:
  - name: records
    rules:
      - {record: "node:temp:max", expr: max by (node) (temp)}
      - {record: ahead, expr: temp offset -1m}
      - {record: doubled, expr: latency * 2}
  - name: late
    query_offset: 1m
    rules:
      - {record: clock, expr: time()}
"""
TESTS = """\
rule_files: [alerts.yml, "rec*.yml"]
evaluation_interval: 1m
group_eval_order: [records, alerts]
fuzzy_compare: true
tests:
  - name: heat
    interval: 30s
    external_labels: {site: north}
    external_url: http://lake.example/a/
    input_series:
      - {series: 'temp{node="a", gpu="0"}', values: 70 _ 90+1x5 stale}
      - series: latency
        values: "{{count:2 sum:3 buckets:[1 1]}}+{{count:1 sum:1 buckets:[0 1]}}x4"
    alert_rule_test:
      - {eval_time: 2m59s, alertname: Hot, exp_alerts: }
      - eval_time: 3m
        alertname: Hot
        exp_alerts:
          - exp_labels: {node: a, severity: page}
            exp_annotations: {text: "a 94 north http://lake.example/a/"}
      - {eval_time: 6m, alertname: Hot}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 5m
        exp_samples:
          - {labels: 'ALERTS{alertname="Hot", alertstate="firing", node="a", severity="page"}', value: 1}
      - {expr: "node:temp:max", eval_time: 4m}
      - {expr: ahead, eval_time: 1m, exp_samples: [{labels: 'ahead{gpu="0", node="a"}', value: 90}]}
      - {expr: clock, eval_time: 2m, exp_samples: [{labels: clock, value: 120}]}
      - {expr: "count_over_time(vector(1)[5m:])", eval_time: 5m, exp_samples: [{labels: "{}", value: 5}]}
      - {expr: 0.1 + 0.2, exp_samples: [value: 0.3]}
      - {expr: -1 / 0, exp_samples: [value: -.inf]}
      - expr: doubled
        eval_time: 0m
        exp_samples: [{labels: doubled, histogram: "{{count:4 sum:6 buckets:[0 2 2] offset:-1}}"}]
      - {expr: histogram_count(latency), eval_time: 2m, exp_samples: [value: 6]}
"""
# A change to the tests, and what the failure must say.
CHANGES = [
    ("", "", None),
    ('rec*.yml"]', 'rec*.yml", none.yml]', None),
    ("6m, alertname: Hot", "6m, alertname: Unknown", None),
    ("2m59s", "3m1s", "tests.yml:15: test 'heat': alert Hot at 3m1s:\n  unexpected: {alertname=\"Hot\""),
    ("eval_time: 3m", "eval_time: 2m", 'pending:    {alertname="Hot", node="a", severity="page"}'),
    ("eval_time: 6m", "eval_time: 5m", "alert Hot at 5m:\n  unexpected:"),
    ("a 94", "a 95", 'annotations {text="a 95 north'),
    ("node: a, severity: page", "node: a", 'missing:    {alertname="Hot", node="a"}'),
    ("[records, alerts]", "[alerts, records]", "alert Hot at 3m:\n  missing:"),
    ("[records, alerts]", "[records, records]", "tests.yml:3: a test file: group_eval_order: a group is"),
    ("fuzzy_compare: true", "", "missing:    {} 0.3\n  unexpected: {} 0.30000000000000004"),
    ("value: 0.3]", "value: 0.30000001]", "`0.1 + 0.2` at 0s"),
    ("-1 / 0, exp_samples: [value: -.inf", "0 / 0, exp_samples: [value: .nan", "NaN, which equals nothing"),
    (" stale", "", 'unexpected: node:temp:max{node="a"} 95'),
    ("labels: clock", "labels: ''", "unexpected: clock{} 120"),
    ("[0 2 2]", "[0 3 1]", "unexpected: doubled{} {{count:4.0 sum:6.0 positive:{0: 2.0, 1: 2.0}}}"),
    ("expr: ahead", "expr: 'ahead[1m]'", "not a vector or a scalar"),
    ("expr: ahead", "expr: ahead(", "`ahead(` at 1m"),
    ("90+1x5", "90+1", "tests.yml:11: an input series: values: cannot read '90+1 stale'"),
    ("series: latency", "series: 'latency{a=~\"b\"}'", "labels take only ="),
    ("count:2 sum:3", "count:2 total:3", "a histogram has no 'total'"),
    ("6m, alertname: Hot", "6m", "alertname: it is needed"),
    ("input_series", "input_serie", "did you mean 'input_series'?"),
    ("    input_series:\n", "    input_series:\n      - {series: 'temp{node=\"a\"}', values: 1}\n", "at 4m"),
]


@pytest.fixture
def folder(tmp_path):
    for name, content in {"alerts.yml": ALERTS, "records.yml": RECORDS, "tests.yml": TESTS}.items():
        (tmp_path / name).write_text(content)
    return tmp_path


def failures_beside_promtool(path):
    _, failures = run_file(path, lambda name: True)
    judge = subprocess.run([require_peer("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert judge.returncode == bool(failures), (judge.stderr, failures)
    return "\n".join(failures)


@pytest.mark.parametrize(("old", "new", "message"), CHANGES, ids=[new[:30] for _, new, _ in CHANGES])
def test_the_verdict_is_promtools_and_a_failure_says_what_differs(folder, old, new, message):
    assert old in TESTS
    (folder / "tests.yml").write_text(TESTS.replace(old, new))
    failures = failures_beside_promtool(folder / "tests.yml")
    assert message in failures if message else not failures


def test_a_rule_that_fails_fails_the_test(folder):
    (folder / "records.yml").write_text(RECORDS.replace("latency * 2", "'{__name__=~\"temp|ahead\"}'"))
    assert "at 0s:\n  rule doubled: vector contains" in failures_beside_promtool(folder / "tests.yml")


def test_the_command_takes_manifests_a_start_time_and_names(folder):
    manifest = "kind: PrometheusRule\nspec:\n" + "".join(f"  {line}\n" for line in RECORDS.splitlines())
    (folder / "records.yml").write_text(manifest)
    dated = "{expr: time(), eval_time: 1m, exp_samples: [value: 1609459260]}"
    (folder / "tests.yml").write_text(
        f"{TESTS}  - {{name: dated, start_timestamp: '2021-01-01T00:00:00Z', promql_expr_test: [{dated}]}}\n"
        "  - {name: wrong, promql_expr_test: [expr: '1']}\n"
    )
    tests, absent = folder / "tests.yml", folder / "none.yml"
    run = run_promlake("rules", "test", "--run", "^h|x", "--run", "ate", tests, absent)
    assert run.returncode == 1
    assert run.stdout.startswith(f"{tests}: SUCCESS, 2 tests\n{absent}: FAILED\n"), run
