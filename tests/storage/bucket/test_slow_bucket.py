"""A stand-in for S3 on loopback that answers slowly, or not at all."""

import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from promlake.storage.bucket.object_store import bucket as bucket_module
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.settings import BucketSettings


class Trickle(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("hung"):
            self.connection.settimeout(10)
            self.rfile.read(1)  # Until the client leaves.
            self.server.was_left.set()
            return
        self.send_response(206)
        self.send_header("Content-Range", "bytes 0-11/12")
        self.send_header("Content-Length", "12")
        self.end_headers()
        for _ in range(12):
            time.sleep(0.05)
            self.wfile.write(b"x")


def test_a_range_fails_on_silence_but_not_on_slowness(monkeypatch):
    monkeypatch.setitem(bucket_module.RANGE_TIMEOUTS, "read_timeout", "400ms")
    monkeypatch.setitem(bucket_module.RETRIES, "retry_timeout", timedelta(milliseconds=200))
    with ThreadingHTTPServer(("127.0.0.1", 0), Trickle) as server:
        server.was_left = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "here"}
        options |= {"access_key_id": "made-up", "secret_access_key": "made-up"}
        try:
            opened = Bucket(BucketSettings(object_store="s3://metrics", object_store_options=options))
            assert opened.get_range("slow", 0, 12) == b"x" * 12
            with pytest.raises(BucketError):
                opened.get_range("hung", 0, 12)
            assert server.was_left.wait(10)
        finally:
            server.shutdown()
