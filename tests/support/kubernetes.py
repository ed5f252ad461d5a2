"""A real Kubernetes control plane on loopback. No pod runs, but objects, admission and /metrics are real.

with Etcd(tmp_path / "etcd") as etcd, ApiServer(tmp_path / "api", etcd) as api:
    api.kubectl("create", "namespace", "team")
    etcd.kill()

Each part can be stopped, killed and started again by itself. `scrape_job` is its entry in `scrape_configs`.
"""

import os
import subprocess

import yaml

from benchmarks.service import Service, free_port
from tests.support.requirements import require_program

_TOKEN = "loopback-only"


def _without_a_cluster(environment):
    """The developer's own cluster must stay out of reach."""
    return {name: text for name, text in environment.items() if not name.startswith(("KUBE", "HELM", "ETCD"))}


class _Part(Service):
    scheme = "https"

    def __init__(self, directory, *flags):
        super().__init__(directory, *flags)
        self.environment = _without_a_cluster(self.environment) | {"GOGC": "400"}
        self.url = f"{self.scheme}://{self.address}"
        self._client.base_url = self.url
        self._client.headers["Authorization"] = f"Bearer {_TOKEN}"

    def __exit__(self, *error):
        self.kill()  # A graceful stop takes seconds, and much longer without etcd.
        super().__exit__(*error)

    def scrape_job(self, job_name):
        return {
            "job_name": job_name,
            "scheme": self.scheme,
            "authorization": {"credentials": _TOKEN},
            "tls_config": {"insecure_skip_verify": True},
            "static_configs": [{"targets": [self.address]}],
        }

    def _serving_flags(self):
        return ["--bind-address=127.0.0.1", f"--secure-port={self.port}", f"--cert-dir={self.directory}"]


class Etcd(_Part):
    scheme, ready_path = "http", "/health"

    def __init__(self, directory, *flags):
        super().__init__(directory, *flags)
        self.peer_url = f"http://127.0.0.1:{free_port()}"

    def command(self):
        return [
            require_program("etcd"),
            f"--data-dir={self.data_directory}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster=default={self.peer_url}",
        ]


class ApiServer(_Part):
    """`get`, `post`, `kubectl` and `helm` act as an administrator."""

    ready_path = "/readyz"

    def __init__(self, directory, etcd, *flags):
        super().__init__(directory, *flags)
        self.etcd = etcd
        self.kubeconfig = directory / "kubeconfig"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "test", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.kubeconfig.chmod(0o600)

    def command(self):
        key, tokens = self.directory / "service-accounts.key", self.directory / "tokens.csv"
        if not key.exists():
            subprocess.run([require_program("openssl"), "genrsa", "-out", key, "2048"], check=True)
        tokens.write_text(f"{_TOKEN},admin,admin,system:masters\n")
        return [
            require_program("kube-apiserver"),
            *self._serving_flags(),
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--etcd-servers={self.etcd.url}",
            f"--token-auth-file={tokens}",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ]

    def kubectl(self, *arguments, **options):
        return self._run("kubectl", *arguments, **options)

    def helm(self, *arguments, **options):
        return self._run("helm", *arguments, **options)

    def _run(self, program, *arguments, stdin=None, check=True):
        """Returns the finished process. With `check`, it must have succeeded."""
        environment = {"PATH": os.environ["PATH"], "HOME": self.directory, "KUBECONFIG": self.kubeconfig}
        command = [require_program(program), *arguments]
        run = subprocess.run(command, input=stdin or "", env=environment, capture_output=True, text=True)
        assert run.returncode == 0 or not check, run.stderr
        return run


class Scheduler(_Part):
    ready_path = "/readyz"

    def __init__(self, directory, api_server, *flags):
        super().__init__(directory, *flags)
        self.api_server = api_server

    def command(self):
        return [
            require_program("kube-scheduler"),
            *self._serving_flags(),
            f"--kubeconfig={self.api_server.kubeconfig}",
            "--leader-elect=false",
            "--authorization-always-allow-paths=/readyz,/metrics",
        ]
