"""The project installs from a wheel and from a git URL, and runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT, require_program
from tests.support.server import Server

FOLDERS = {path.parent.name for path in CHECKOUT.glob("*/__init__.py")} - {"benchmarks"}


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def files_under(root):
    paths = (path for folder in (*FOLDERS, "added") for path in (root / folder).rglob("*"))
    return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files behind."""
    source = tmp_path / "source"
    for name in [*files_under(CHECKOUT), "pyproject.toml", "setup.py", "README.md"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, source / name)
    for added in ("added", "storage/added"):
        (source / added).mkdir()
        (source / added / "__init__.py").touch()
    return source


def install(requirement, folder):
    """Into a new environment that borrows this one's dependencies, but not its link to the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    run(sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--python", python, requirement)
    [installed] = folder.glob("lib/*/site-packages")
    (installed / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python, installed / "promlake"


def test_a_wheel_holds_every_file_and_serves(source, tmp_path, server):
    run(sys.executable, "-m", "uv", "build", "--wheel", "--out-dir", tmp_path, source)
    python, package = install(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    assert files_under(package) == files_under(source)
    location = run(python, "-c", "import promlake.storage as s; print(s.__file__)", cwd=tmp_path)
    assert Path(location).is_relative_to(package)
    # The kernels that `server` left in the checkout's cache spare this test a minute.
    for cached in (path for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*.nb[ic]")):
        shutil.copy(cached, _made(package / cached.parent.relative_to(CHECKOUT)))
    with Server(tmp_path / "data", "--retention", "0", "--fleet-rules", python=python) as installed:
        write(installed.url, [({"__name__": "up"}, [(1000, 1.0)])])
        assert installed.query("sum(up)", 1)["result"][0]["value"] == [1, "1"]
        sql = "SELECT value FROM samples WHERE metric = 'up'"
        assert installed.data("/api/v1/sql", {"query": sql})["rows"] == [[1]]
        assert installed.get("/").status_code == 200
        assert installed.get("/api/v1/rules").json()["data"]["groups"]


def test_the_image_is_built_from_every_package():
    allowed = (CHECKOUT / "deploy/Dockerfile.dockerignore").read_text().split()
    assert {f"!{name}" for name in (*FOLDERS, "setup.py")} <= set(allowed)


def test_a_git_url_installs(source, tmp_path):
    git = [require_program("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments, env=environment)
    python, package = install(f"git+{source.as_uri()}", tmp_path / "environment")
    assert files_under(package) == files_under(source)
    assert "rules are valid" in run(
        python.with_name("promlake"), "check-config", "--fleet-rules", cwd=tmp_path
    )


def _made(folder):
    folder.mkdir(exist_ok=True)
    return folder
