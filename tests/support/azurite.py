"""Microsoft's emulator of Azure Blob Storage on loopback, with the same interface as `Minio`."""

import base64
import hmac

from benchmarks.service import Service
from tests.support.requirements import require_program

_ACCOUNT, _KEY, _CONTAINER = "promlake", b"loopback-only", "metrics"


class Azurite(Service):
    """It keeps everything in memory, so a restart empties it."""

    def __init__(self, directory):
        super().__init__(directory)
        key = base64.b64encode(_KEY).decode()
        self.environment["AZURITE_ACCOUNTS"] = f"{_ACCOUNT}:{key}"
        self.client_environment = {
            "AZURE_STORAGE_ENDPOINT": f"{self.url}/{_ACCOUNT}",
            "AZURE_STORAGE_ACCOUNT_NAME": _ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": key,
        }
        self.ready_path = f"/{_ACCOUNT}?comp=list&{_account_signature()}"

    def command(self):
        options = (
            "--blobHost 127.0.0.1 --inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
        )
        return [require_program("azurite-blob"), *options.split(), "--blobPort", str(self.port)]

    def start(self, timeout_seconds=300):
        super().start(timeout_seconds)
        created = self._client.put(f"/{_ACCOUNT}/{_CONTAINER}?restype=container&{_account_signature()}")
        created.raise_for_status()

    def bucket_url(self, prefix="lake"):
        return f"az://{_CONTAINER}/{prefix}"


def _account_signature():
    """A query string that may list and create containers."""
    permissions, service, resources, expiry, version = "wl", "b", "sc", "2999-01-01T00:00:00Z", "2019-12-12"
    signed = "\n".join([_ACCOUNT, permissions, service, resources, "", expiry, "", "", version, ""])
    signature = base64.b64encode(hmac.digest(_KEY, signed.encode(), "sha256")).decode().replace("+", "%2B")
    return f"sp={permissions}&ss={service}&srt={resources}&se={expiry}&sv={version}&sig={signature}"
