import json
import os
from dataclasses import replace

import pytest
import yaml

from promlake.common.yaml_source import ConfigError
from promlake.rules.files import load_rules
from promlake.rules.listing import RuleFilter, list_rules
from promlake.rules.settings import RuleSettings
from tests.rules.rig import Rig, group, write_rules

MANIFEST = """\
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpus
  namespace: team-a
  labels: {release: one, release: two}
spec:
  groups:
    - name: general
      partial_response_strategy: warn
      rules:
        - alert: Hot
          expr: temp > 90
          for: 5m
          annotations: {summary: "{{ $labels.node }} <hot> é"}
        - record: one
          expr: 1
"""
OTHER = "apiVersion: v1\nkind: Service\nmetadata: {name: a, name: b}\nspec: {ports: [{port: 80}]}\n"
OBJECTS = [yaml.safe_load(text) for text in (MANIFEST, OTHER, MANIFEST.replace("team-a", "team-b"))]
LIST = {"apiVersion": "v1", "items": OBJECTS, "kind": "List", "metadata": {"resourceVersion": ""}}
HELM = "".join(f"---\n# Source: a/b.yaml\n{text}" for text in (MANIFEST, "", OTHER)) + "---\n"
FORMS = {
    "helm": HELM + MANIFEST.replace("team-a", "team-b"),
    "list": yaml.safe_dump(LIST),
    "typed-list": yaml.safe_dump(LIST | {"kind": "PrometheusRuleList"}),
    "json": json.dumps(LIST, indent=4).replace("<", "\\u003c"),
    "json-items": json.dumps(OBJECTS, indent="\t"),
    "powershell": yaml.safe_dump(LIST).replace("\n", "\r\n").encode("utf-16"),
}


def load(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_rules(RuleSettings(rules=[str(path)]))


@pytest.mark.parametrize("form", FORMS)
def test_manifests_load_in_every_form_that_kubectl_and_helm_give(tmp_path, form):
    groups = load(tmp_path / "all.yaml", FORMS[form])
    assert [(each.file, each.name) for each in groups] == [
        (f"{tmp_path}/all.yaml#{team}/gpus", "general") for team in ("team-a", "team-b")
    ]
    for hot, one in (each.rules for each in groups):
        assert (hot.query, hot.for_ms, one.name, one.query) == ("temp > 90", 300_000, "one", "1")
        assert hot.annotation_templates["summary"].source == "{{ $labels.node }} <hot> é"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5m", "soon", r"19: rule 'Hot': for: .* \(in PrometheusRule 'team-a/gpus'\)$"),
        ("  groups:", "  group:", r"13: unknown key 'group' in spec.* \(in PrometheusRule 'team-a/gpus'\)$"),
        ("spec:\n  groups", "groups", "6: PrometheusRule 'team-a/gpus' must have its groups under 'spec'"),
        ("PrometheusRule", "PrometheusRules", "7: unknown kind 'PrometheusRules'; did you mean"),
        ("expr: 1\n", "expr: 1\n    - name: general\n", "23: group 'general' is in this file twice"),
    ],
)
def test_a_mistake_names_its_line_and_manifest(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=rf"all\.yaml:{message}"):
        load(tmp_path / "all.yaml", f"{OTHER}---\n{MANIFEST.replace(old, new)}")


def test_a_file_with_only_other_kinds_is_reported(tmp_path, caplog):
    assert load(tmp_path / "all.yaml", OTHER) == []
    assert "all.yaml has no PrometheusRule" in caplog.text


def test_groups_of_one_name_are_listed_and_measured_apart(tmp_path):
    with Rig(tmp_path) as rig:
        groups = load(tmp_path / "all.yaml", FORMS["helm"])
        rig.manager.apply(rig.settings, [replace(each, rules=each.rules[:1]) for each in groups])

        def page(token):
            options = {"with_alerts": False, "group_limit": 1, "first_token": token}
            return list_rules(rig.manager.groups, RuleFilter(), **options)

        first = page("")
        assert first["groups"][0]["rules"][0]["state"] == "unknown"
        rig.manager.run_due()
        [second] = page(first["groupNextToken"])["groups"]
        assert (second["file"], second["rules"][0]["state"]) == (groups[1].file, "inactive")
        for each in groups:
            assert rig.metric("promlake_rule_evaluations_total", rule_group=f"{each.file};general") == 1


def test_a_mounted_config_map_is_read_once_and_anew_after_an_update(tmp_path):
    (tmp_path / "rules.yaml").symlink_to("..data/rules.yaml")
    settings = RuleSettings(rules=[f"{tmp_path}/*", f"{tmp_path}/rules.yaml"])
    for version in ("..2026_01_01", "..2026_01_02"):
        (tmp_path / version).mkdir()
        write_rules(tmp_path / version / "rules.yaml", [group(name=version)])
        (tmp_path / "..data_tmp").symlink_to(version)
        os.replace(tmp_path / "..data_tmp", tmp_path / "..data")
        assert [(each.file, each.name) for each in load_rules(settings)] == [
            (f"{tmp_path}/rules.yaml", version)
        ]
