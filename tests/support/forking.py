"""Starts `promlake` as a fork of a process that has imported it and loaded its kernels.

That saves two CPU-seconds on each of hundreds of starts. Tests of starting itself use a new interpreter.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock


class Forked:
    """What tests use of `subprocess.Popen`. The output is appended to the named files."""

    def __init__(self, arguments, env, stdout, stderr):
        self.args = [str(argument) for argument in arguments]
        self._process = _context().Process(target=_main, args=(self.args, env, stdout, stderr), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_promlake(*arguments, env=None, timeout=300):
    """Like `subprocess.run` with its output captured as text. `env` adds to this process's."""
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        process = Forked(arguments, os.environ | (env or {}), stdout.name, stderr.name)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            process.args, status, stdout.read().decode(), stderr.read().decode()
        )


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2]), OPENBLAS_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def _main(arguments, env, stdout, stderr):
    from promlake.server.cli import main

    for number, path in enumerate([stdout, stderr], start=1):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # So that it follows TMPDIR.
    sys.argv = ["promlake", *arguments]
    main()
