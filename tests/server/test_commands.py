import os
import subprocess
import sys

import pytest

from promlake.server.cli import COMMANDS

RULES = "groups:\n- name: g\n  rules:\n  - record: job:up:sum\n    expr: sum(up)\n"


def promlake(*arguments, python_options=(), **options):
    command = [sys.executable, *python_options, "-m", "promlake.server", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert "Traceback" not in run.stderr
    return run


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_works_and_is_light_where_no_data_is_read(command):
    run = promlake(*command.split(), "--help", python_options=["-X", "importtime"])
    assert run.returncode == 0
    assert run.stdout.startswith(f"Usage: promlake {command}")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert "fastapi" not in imported
    if command in ("", "serve", "check-config", "compile", "info", "check"):
        assert not imported & {"numba", "numpy", "pyarrow", "duckdb", "polars"}


def test_version():
    assert promlake("--version").stdout.startswith("promlake 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serv", "Did you mean 'serve'"),
        ("serve --retension 1d", "--retention"),
        ("serve --retention 1x", "--retention: '1x' is not a duration"),
        ("serve --config absent.yaml", "absent.yaml: cannot be read"),
        ("serve --auth-file absent.yaml", "absent.yaml: cannot be read"),
    ],
)
def test_a_mistaken_command_line_exits_with_2(tmp_path, arguments, message):
    run = promlake(*arguments.split(), cwd=tmp_path)
    assert run.returncode == 2
    assert message in run.stderr
    assert not list(tmp_path.iterdir())


def test_a_taken_port(server, tmp_path):
    run = promlake("serve", "--listen", server.url.removeprefix("http://"), cwd=tmp_path)
    assert run.returncode == 1
    assert "the port is in use" in run.stderr


@pytest.mark.parametrize("is_first_start", [False, True])
def test_a_second_server_on_a_directory(server, tmp_path, is_first_start):
    environment = os.environ | ({"NUMBA_CACHE_DIR": str(tmp_path)} if is_first_start else {})
    run = promlake("serve", "--listen", "127.0.0.1:0", "--data-dir", server.data_dir, env=environment)
    assert run.returncode == 1
    assert f"in use by another promlake process (pid {server.pid})" in run.stderr
    assert "Compiling" not in run.stderr


def test_compile_finds_the_servers_cache(server):
    assert promlake("compile").stdout == "All kernels are already compiled.\n"


def test_check_config_accepts_settings_and_rule_files(tmp_path):
    (tmp_path / "promlake.yaml").write_text(
        "retention: 8d\nrules: a*.yml\nalertmanager_url: http://a:s3cret@b"
    )
    (tmp_path / "a.yml").write_text(RULES)
    (tmp_path / "b[1].yml").write_text(RULES)
    run = promlake("check-config", "promlake.yaml", "b[1].yml", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "retention: 8d" in run.stdout and "2 in 2 groups" in run.stdout
    assert "s3cret" not in run.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--rules nomatch/*.yml --fleet-rules", 2, "No rule file matches 'nomatch/*.yml'"),
        ("service.yaml", 2, "there is no rule group in service.yaml"),
        ("both.yaml", 0, "The rules are valid: 0 in 1 groups"),
    ],
)
def test_check_config_succeeds_only_if_it_found_the_rules(tmp_path, arguments, status, message):
    (tmp_path / "service.yaml").write_text("kind: Service")
    (tmp_path / "both.yaml").write_text(
        "kind: Service\n---\n{kind: PrometheusRule, spec: {groups: [name: a]}}"
    )
    run = promlake("check-config", *arguments.split(), cwd=tmp_path)
    assert (run.returncode, "are valid" in run.stdout) == (status, status == 0)
    assert message in run.stdout + run.stderr


def test_check_config_lists_every_mistake(tmp_path):
    (tmp_path / "rules.yml").write_text(RULES.replace("sum(up)", "sum(up"))
    (tmp_path / "auth.yaml").write_text("clients:\n- name: a\n  token: b\n  scopes: [reed]")
    run = promlake("check-config", "--rules", "rules.yml", "--auth-file", "auth.yaml", cwd=tmp_path)
    assert run.returncode == 2
    assert "rules.yml:5: " in run.stderr and "auth.yaml:4: " in run.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "check-config --alertmanager-url http://127.0.0.1:1 {}",
        "check-config --rules {}",
        "check-config --auth-file={}",
        "check-config --tls-cert-file {}",
        "serve --alertmanager-url http://127.0.0.1:1 {}",
        "query --format {} 1",
        "info --data-dir {}",
        "{}",
    ],
)
def test_a_url_in_the_wrong_place_keeps_its_password(arguments, tmp_path):
    url = "http://u:s3cret'//s3cret@127.0.0.1:1/"
    finished = promlake(*arguments.format(url).split(), cwd=tmp_path)
    assert finished.returncode != 0
    assert "<secret>@127.0.0.1" in finished.stderr
    assert "s3cret" not in finished.stdout + finished.stderr


@pytest.mark.parametrize("command", ["query", "sql"])
def test_with_nothing_to_ask_both_ways_are_named(command, tmp_path):
    finished = promlake(command, "1", cwd=tmp_path)
    assert finished.returncode == 1
    assert "--data-dir" in finished.stderr and "--url" in finished.stderr
