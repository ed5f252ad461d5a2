from datetime import timedelta
from pathlib import Path

import pytest

from promlake.common.yaml_source import ConfigError
from promlake.server.configuration import SettingsSource
from promlake.server.setting_forms import shown_settings, variable_of
from promlake.server.settings import Settings
from promlake.server.settings_reference import reference
from tests.support.requirements import CHECKOUT

SETTINGS = """\
retention: 7d
log_level: Debug
enable_admin_api: yes
rules: rules/*.yml
external_labels:
  shard: 010
write_relabel_configs:
  - action: Drop
    source_labels: [job]
    regex: true
"""


@pytest.fixture
def load(tmp_path):
    def load(content="", flags=None, **environment):
        path = tmp_path / "promlake.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return SettingsSource(flags or {}, environment, path).load()

    return load


def test_defaults_are_those_of_the_contract():
    settings = SettingsSource().load()
    assert (settings.listen, settings.retention) == ("127.0.0.1:9201", timedelta(days=30))
    assert not settings.enable_admin_api


def test_flags_override_variables_which_override_the_file(load):
    settings = load(
        "retention: 1d\nquery_timeout: 1s\nsql_timeout: 1s\nlog_level: error",
        {"retention": "3d"},
        PROMLAKE_RETENTION="2d",
        PROMLAKE_QUERY_TIMEOUT="2s",
        PROMLAKE_LOG_LEVEL="",
    )
    assert (settings.retention.days, settings.query_timeout.seconds, settings.sql_timeout.seconds) == (
        3,
        2,
        1,
    )
    assert settings.log_level == "error"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_as_people_save_them(load, tmp_path, encoding, line_end):
    settings = load(SETTINGS.replace("\n", line_end).encode(encoding))
    assert (settings.retention.days, settings.log_level, settings.enable_admin_api) == (7, "debug", True)
    assert list(settings.rules) == [str(tmp_path / "rules/*.yml")]
    assert settings.external_labels == {"shard": "010"}
    assert [(rule.action, rule.regex) for rule in settings.write_relabel_configs] == [("drop", "true")]


def test_only_the_files_paths_start_from_its_folder(load, tmp_path):
    settings = load("data_dir: data\ntls_cert_file: /etc/cert.pem", {"auth_file": "auth.yaml"})
    assert settings.data_dir == tmp_path / "data"
    assert (settings.tls_cert_file, settings.auth_file) == (Path("/etc/cert.pem"), Path("auth.yaml"))


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        ({"rules": ["a", "b"], "external_labels": ["x=1", "y=2"], "blocked_reads": ["{pattern: 'p,q'}"]}, {}),
        ({}, {"RULES": "a, b", "EXTERNAL_LABELS": "x=1,y=2", "BLOCKED_READS": "{pattern: 'p,q'}"}),
        ({}, {"RULES": '["a","b"]', "EXTERNAL_LABELS": '{"x":1,"y":"2"}', "BLOCKED_READS": "- pattern: p,q"}),
    ],
)
def test_lists_pairs_and_entries(flags, environment):
    settings = SettingsSource(flags, {f"PROMLAKE_{name}": text for name, text in environment.items()}).load()
    assert (list(settings.rules), settings.external_labels) == (["a", "b"], {"x": "1", "y": "2"})
    assert [blocked.pattern for blocked in settings.blocked_reads] == ["p,q"]


def test_every_setting_can_be_given_as_it_is_shown(load):
    settings = load(SETTINGS + "max_request_size: 1234567\nclient_limits: [{user: ada, query_rate: 0.5}]")
    variables = {variable_of(name): text for name, text in shown_settings(settings).items()}
    assert SettingsSource({}, variables).load() == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nretension: 7d", r"promlake.yaml:2: unknown setting 'retension'; did you mean 'retention'\?"),
        ("Data-Dir: x", r":1: .*did you mean 'data_dir'"),
        ("\n\nretention: 7", r":3: retention: '7' is not a duration"),
        ("retention: [7d]", r":1: retention: .* is not a duration"),
        ("listen: 9201", r":1: listen: '9201' is not a host and port"),
        ("log_level: inf", r":1: log_level: .*did you mean 'info'"),
        ("fleet_rules: maybe", r":1: fleet_rules: 'maybe' is neither true nor false"),
        ("max_active_series: 1,000", r":1: max_active_series: '1,000' is not a whole number"),
        ("query_timeout: 0", r":1: query_timeout: must be greater than"),
        (
            "blocked_reads:\n- pattern: a\n- reason: b\n  patern: c",
            r":4: blocked_reads\[1\].patern: .*'pattern'",
        ),
        (
            "write_relabel_configs:\n- action: dorp",
            r":2: write_relabel_configs\[0\].action: .*did you mean 'drop'",
        ),
        ("retention: 1d\nretention: 2d", r":2: 'retention' is given twice"),
        ("retention_overrides: [{selector: sum(x), retention: 1d}]", r":1: .*'sum\(x\)' is not a selector"),
        ("- retention", r":1: .* must be 'key: value' lines"),
        ("tls_key_file: key.pem", r"tls_key_file is set without tls_cert_file"),
    ],
)
def test_a_mistake_is_placed_and_explained(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_all_mistakes_are_listed_with_their_sources(load):
    with pytest.raises(ConfigError) as raised:
        load("nonsense: 1", {"retention": "x", "external_labels": ["x"]}, PROMLAKE_SQL_THREADS="many")
    sources = {line.split(":")[0].split("/")[-1] for line in str(raised.value).splitlines()}
    assert sources == {"promlake.yaml", "--retention", "--external-labels", "PROMLAKE_SQL_THREADS"}


def test_stray_variables_only_warn():
    from_kubernetes = [
        "PROMLAKE_PORT",
        "PROMLAKE_SERVICE_HOST",
        "PROMLAKE_PORT_9201_TCP_ADDR",
        "PROMLAKE_B_PORT",
    ]
    source = SettingsSource({}, dict.fromkeys(["PROMLAKE_RETENSION", "HOME", *from_kubernetes], "1d"))
    assert source.load() == SettingsSource().load()
    [warning] = source.warnings()
    assert "PROMLAKE_RETENSION" in warning and "did you mean 'PROMLAKE_RETENTION'" in warning


def test_no_two_packages_share_a_setting():
    names = [name for base in Settings.__bases__ for name in base.model_fields]
    assert len(names) == len(set(names))


def test_the_reference_is_current_and_complete():
    page = (CHECKOUT / "docs/settings.md").read_text()
    assert page == reference(), "run: python -m promlake.server.settings_reference > docs/settings.md"
    for name, field in Settings.model_fields.items():
        assert field.description and page.count(f"- **`{name}`**") == 1


def test_a_key_with_nothing_after_it_reads_as_in_prometheus(load):
    settings = load(
        "write_relabel_configs:\n"
        "- source_labels:\n  separator:\n  regex:\n  modulus:\n  replacement:\n  target_label: a\n"
        "- {source_labels: [a, ~], action: drop, target_label: ~}\n"
        "external_labels: {a: ~, b: c}\nallowed_hosts:\n-\n- lake\nretention:\n"
        "client_limits: [{user: a, identity: ~, unlimited: ~}, ~]\nblocked_reads: [{pattern: a, reason: ~}]"
    )
    emptied, drop = settings.write_relabel_configs
    assert (emptied.source_labels, emptied.modulus, drop.source_labels) == ((), 0, ("a", ""))
    assert emptied.separator == emptied.regex == emptied.replacement == settings.blocked_reads[0].reason == ""
    assert (settings.external_labels, settings.allowed_hosts) == ({"a": "", "b": "c"}, ["lake"])
    assert [(each.identity, each.unlimited) for each in settings.client_limits] == [(None, False)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("write_relabel_configs:\n-\n- target_label: a\n  action:", ":4: .*action: unknown value ''"),
        ("retention_overrides:\n- selector: up\n  retention:", ":3: .*retention: is missing"),
    ],
)
def test_nothing_is_no_action_and_no_retention(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)
