"""A real `promlake serve` process on a free loopback port."""

import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.forking import Forked

# Generous, since a first start compiles the kernels, perhaps beside other tests.
START_TIMEOUT_SECONDS = 420
STOP_TIMEOUT_SECONDS = 90


class Server:
    """Times are Unix seconds. After `kill` or `stop`, `start` runs it again at the same URL.

    `headers` go with every request made through this object; `ca_file` is for a server with TLS.
    With `python` it starts in a new interpreter, and otherwise as a fork with its imports done.
    """

    def __init__(self, data_dir, *flags, env=None, headers=None, ca_file=None, python=None):
        self.data_dir = data_dir
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.url = None
        self.process = None
        self._python = python
        self._headers = headers
        self._verify = ssl.create_default_context(cafile=ca_file) if ca_file else False
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._client = None

    def __enter__(self):
        return self.start()

    def __exit__(self, error_type, *_):
        self.stop()
        if error_type is not None:
            print(self.log[-20_000:], file=sys.stderr)

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """All that it has printed, over every start."""
        return Path(self._log.name).read_text(errors="replace")

    def start(self, wait=True):
        """With `wait=False`, returns as soon as it listens."""
        address = self.url.partition("://")[2] if self.url else "127.0.0.1:0"
        arguments = ["serve", "--data-dir", str(self.data_dir), "--listen", address, *self.flags]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PROMLAKE_")}
        logged = len(self.log)
        if self._python is None:
            self.process = Forked(arguments, inherited | self.env, self._log.name, self._log.name)
        else:
            self.process = subprocess.Popen(
                [self._python, "-m", "promlake.server", *arguments],
                env=inherited | self.env,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )
        self.url = self._wait_for(lambda: re.search(r"Listening on (\S+)", self.log[logged:]), "listen")[1]
        self._client = httpx.Client(
            base_url=self.url, headers=self._headers, verify=self._verify, timeout=120, trust_env=False
        )
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self):
        def is_ready():
            try:
                return self.get("/-/ready").status_code == 200
            except httpx.TransportError:
                return False

        self._wait_for(is_ready, "become ready")

    def stop(self):
        """SIGTERM; returns the exit status."""
        return self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def request(self, method, path, **options):
        return self._client.request(method, path, **options)

    def get(self, path, params=None, **options):
        return self.request("GET", path, params=params, **options)

    def post(self, path, data=None, **options):
        return self.request("POST", path, data=data, **options)

    def data(self, path, params=None):
        """The `data` of a reply that must be a success."""
        reply = self.post(path, params)
        assert reply.status_code == 200 and reply.json()["status"] == "success", reply.text[:2000]
        return reply.json()["data"]

    def query(self, expr, time=None, **params):
        """`resultType` and `result`."""
        return self.data(
            "/api/v1/query", {"query": expr, **params} | ({} if time is None else {"time": time})
        )

    def query_range(self, expr, start, end, step, **params):
        return self.data(
            "/api/v1/query_range", {"query": expr, "start": start, "end": end, "step": step, **params}
        )

    def flush(self):
        reply = self.post("/api/v1/admin/flush")
        assert reply.is_success, reply.text

    def _wait_for(self, condition, what):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (outcome := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"promlake did not {what}:\n{self.log[-20_000:]}")
            time.sleep(0.05)
        return outcome

    def _end(self, signal_number):
        if self.process is None:
            return None
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise RuntimeError(f"promlake did not stop:\n{self.log[-20_000:]}") from None
        finally:
            if self._client is not None:
                self._client.close()
