"""Each layer under the statement check holds by itself, on files and a listener made here."""

import json
import socket
import subprocess
import sys

import pytest

from promlake.query.sql.confinement import landlock_version

ATTEMPT = """
import json, os, socket, sys
from pathlib import Path

def succeeds(action):
    try:
        action()
    except Exception:
        return False
    return True
"""


def run(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", ATTEMPT + script, *map(str, arguments)]))


@pytest.mark.skipif(landlock_version() < 4, reason="this kernel has no Landlock for files and TCP")
def test_the_operating_system_allows_only_the_paths_given(tmp_path):
    script = """
from promlake.query.sql.confinement import confine
root, port, is_confined = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True"
if is_confined:
    confine([str(root / "tables")], root / "spill")
print(json.dumps([name for name, action in {
    "read table": lambda: (root / "tables/a").read_text(),
    "spill": lambda: ((root / "spill/a").write_text("a"), (root / "spill/a").unlink()),
    "read other": lambda: (root / "other").read_text(),
    "list other": lambda: os.listdir(root),
    "create": lambda: (root / "tables/new").touch(),
    "write": lambda: (root / "tables/a").write_text("changed"),
    "remove": lambda: (root / "tables/a").unlink(),
    "connect": lambda: socket.socket().connect(("127.0.0.1", port)),
}.items() if succeeds(action)]))"""
    (tmp_path / "tables").mkdir()
    (tmp_path / "spill").mkdir()
    (tmp_path / "tables/a").write_text("a")
    (tmp_path / "other").write_text("other")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(script, tmp_path, listener.getsockname()[1], True) == ["read table", "spill"]
        assert len(run(script, tmp_path, listener.getsockname()[1], False)) == 8


def test_duckdbs_own_locks_hold_without_the_operating_system(tmp_path):
    script = """
from promlake.query.sql.database import open_database
from promlake.query.sql.worker import lock_down
root = sys.argv[1]
connection = open_database()
if sys.argv[2] == "True":
    lock_down(connection)
print(json.dumps([query.split()[0] for query in [
    f"FROM read_text('{root}/tables/a')",
    f"SELECT * FROM read_text('{root}/tables/../other')",
    f"COPY (SELECT 1) TO '{root}/out.csv'",
    "SET threads = 1",
] if succeeds(lambda: connection.execute(query).fetchall())]))"""
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/a").write_text("a")
    (tmp_path / "other").write_text("other")
    assert run(script, tmp_path, True) == []
    assert run(script, tmp_path, False) == ["FROM", "SELECT", "COPY", "SET"]
