"""The README's commands, as printed and in order, in a fresh copy of the checkout.

Three things differ from a reader's run. The copy's default port is a free one, it starts with this checkout's
compiled kernels, and its test command is given one file.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from uv import find_uv_bin

from promlake.common.units import now_ms
from promlake.server.settings import Settings, split_address
from tests.support.peers import free_port
from tests.support.remote_write import body, headers
from tests.support.requirements import CHECKOUT, missing, require_program
from tests.support.server import START_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS
from tests.support.waiting import wait_for

DEFAULT_PORT = str(split_address(Settings().listen)[1])
# The commands that keep running, and what each prints when the reader can go on.
READY_TEXTS = {"demo": "Try:", "serve": "Ready after"}


@pytest.fixture
def clone(tmp_path):
    if not (CHECKOUT / ".git").exists():
        missing("this is not a git checkout")
    subprocess.run([sys.executable, "-m", "promlake.server", "compile"], check=True, capture_output=True)
    folder, port = tmp_path / "clone", str(free_port())
    tracked = subprocess.check_output([require_program("git"), "-C", CHECKOUT, "ls-files", "-z"], text=True)
    files = [CHECKOUT / name for name in tracked.split("\0") if (CHECKOUT / name).is_file()]
    kernels = [cached for parent in {file.parent for file in files} for cached in parent.glob("*/*.nb[ic]")]
    for file in files + kernels:
        copy = folder / file.relative_to(CHECKOUT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, copy)
    assert set(re.findall(r"127\.0\.0\.1:(\d+)", (folder / "README.md").read_text())) == {DEFAULT_PORT}
    for file in (folder / "README.md", folder / "server/settings.py"):
        assert DEFAULT_PORT in file.read_text()
        file.write_text(file.read_text().replace(DEFAULT_PORT, port))
    return folder


@pytest.fixture
def terminal(clone, tmp_path):
    """How to start a process as a reader would, who has uv but no promlake."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/uv").symlink_to(find_uv_bin())
    ours = ("PROMLAKE_", "PYTEST_", "PYTHON", "VIRTUAL_ENV", "UV_PROJECT", "UV_RUN")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "PATH": f"{tmp_path / 'bin'}:{os.defpath}",
        "UV_PYTHON": str(Path(sys.executable).resolve()),
        "PYTEST_ADDOPTS": "tests/common/test_cache.py",
    }
    return {"shell": True, "cwd": clone, "env": environment, "stdin": subprocess.DEVNULL, "text": True}


def run(command, terminal):
    finished = subprocess.run(command, capture_output=True, timeout=START_TIMEOUT_SECONDS, **terminal)
    assert finished.returncode == 0, f"{command}\n{finished.stdout}{finished.stderr}"
    return finished.stdout


@contextmanager
def running(command, ready_text, terminal, log):
    """Gives what it has printed once it is ready, and ends it with Ctrl-C."""
    with log.open("w") as file:
        process = subprocess.Popen(f"exec {command}", stdout=file, stderr=file, process_group=0, **terminal)
    try:
        wait_for(lambda: ready_text in log.read_text() or process.poll() is not None, START_TIMEOUT_SECONDS)
        assert process.poll() is None, log.read_text()
        yield log.read_text()
        # To uv alone: outside a terminal it passes the signal on, so its group would get two.
        process.send_signal(signal.SIGINT)
        assert process.wait(STOP_TIMEOUT_SECONDS) == 0, log.read_text()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_the_readme_works_as_printed(clone, terminal, tmp_path):
    printed = {}
    with ExitStack() as first_terminal:
        for language, block in re.findall(r"```(\w*)\n(.*?)```", (clone / "README.md").read_text(), re.S):
            if language == "yaml":
                [target] = yaml.safe_load(block)["remote_write"]
                content = body([({"__name__": "up"}, [(now_ms(), 1.0)])])
                reply = httpx.post(target["url"], content=content, headers=headers(), trust_env=False)
                assert reply.status_code == 204
                continue
            assert language == "sh"
            for command in re.split(r"(?<!\\)\n", block.strip()):
                name = re.search(r"(?<=promlake )\w+|pytest", command)[0]
                if name in READY_TEXTS:
                    first_terminal.close()
                    started = running(command, READY_TEXTS[name], terminal, tmp_path / f"{name}.log")
                    printed[name] = first_terminal.enter_context(started)
                else:
                    printed[name] = run(command, terminal)
                if name == "demo":
                    suggested = re.findall(r"^  (?:PromQL|SQL) +(.*)", printed[name], re.M)
                    assert ["foundation" in run(line, terminal) for line in suggested] == [True, True]

    assert list(printed) == ["demo", "query", "sql", "serve", "pytest"]
    assert len(re.findall(r" \d+(\.\d+)?$", printed["query"], re.M)) == 3, printed["query"]
    assert re.search(r"foundation +\d+", printed["sql"]), printed["sql"]
    assert re.search(r"\d+ passed", printed["pytest"])
    assert "up" in run("uv run promlake query up", terminal)
    assert (clone / "promlake-data").is_dir()
