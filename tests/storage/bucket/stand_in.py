"""A stand-in on loopback for S3, Azure Blob, GCS and their token services, with scripted replies."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from promlake.storage.bucket.settings import BucketSettings

SECRET = "bWFkZS11cC1zZWNyZXQ"
_PREFIX = "/metrics/"
_DATE = "Mon, 02 Mar 2026 00:00:00 GMT"


class Request(NamedTuple):
    method: str
    key: str
    headers: dict
    body: bytes
    at: float


def refusal(status, code, reason, more=""):
    body = f"<Error><Code>{code}</Code><Message>{reason}\nRequestId:1</Message>{more}</Error>"
    return status, f'\ufeff<?xml version="1.0" encoding="utf-8"?>\n{body}'.encode()


class StandIn(ThreadingHTTPServer):
    """`intercept(request)` may return a status and a body, which replace those of a working store."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.objects, self.versions, self.requests = {}, {}, []
        self.intercept = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def settings(self, scheme, *, has_keys=True, **settings):
        place, keys = {
            "s3": (
                {"endpoint": self.url, "region": "here"},
                {"access_key_id": "a", "secret_access_key": SECRET},
            ),
            "az": ({"endpoint": self.url, "account_name": "a"}, {"sas_key": f"sv=1&sig={SECRET}"}),
            "gs": ({"base_url": self.url, "allow_http": "true"}, {"bearer_token": SECRET}),
        }[scheme]
        options = place | (keys if has_keys else {}) | settings.pop("options", {})
        return BucketSettings(
            object_store=f"{scheme}://metrics", object_store_options=options, object_cache_size=0, **settings
        )

    def writes_of(self, name):
        return [
            request for request in self.requests if request.method == "PUT" and request.key.endswith(name)
        ]


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(
            self.command, unquote(url.path).removeprefix(_PREFIX), headers, body, time.monotonic()
        )
        self.server.requests.append(request)
        self.more_headers = {}
        status, content = self.server.intercept(request) or self.work(request, parse_qs(url.query))
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        version = self.server.versions.get(request.key, 0)
        common = {"ETag": version, "x-goog-generation": version, "Last-Modified": _DATE}
        for name, value in (common | self.more_headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def work(self, request, query):
        objects, key, headers = self.server.objects, request.key, request.headers
        if "list-type" in query:
            return 200, self.listing(query["prefix"][0], "delimiter" in query)
        if request.method == "PUT":
            version = self.server.versions.get(key, 0)
            wanted = "0" if "if-none-match" in headers else headers.get("if-match")
            if headers.get("x-goog-if-generation-match", wanted) not in (None, str(version)):
                return refusal(412, "PreconditionFailed", "It has changed.")
            source = unquote(headers.get("x-goog-copy-source", "")).partition("/")[2]
            objects[key], self.server.versions[key] = objects[source] if source else request.body, version + 1
            return 200, b""
        if key not in objects:
            return refusal(404, "NoSuchKey", "It does not exist.")
        if request.method == "DELETE":
            del objects[key]
            return 200, b""
        if "range" in headers:
            first, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
            self.more_headers["Content-Range"] = f"bytes {first}-{last}/{len(objects[key])}"
            return 206, objects[key][first : last + 1]
        return 200, objects[key]

    def listing(self, prefix, is_of_folders):
        keys = [key for key in list(self.server.objects) if key.startswith(prefix)]
        folders = {prefix + key.removeprefix(prefix).partition("/")[0] for key in keys}
        fields = "<Size>1</Size><LastModified>2026-03-02T00:00:00Z</LastModified>"
        entries = (
            [f"<CommonPrefixes><Prefix>{folder}/</Prefix></CommonPrefixes>" for folder in folders]
            if is_of_folders
            else [f"<Contents><Key>{key}</Key>{fields}</Contents>" for key in keys]
        )
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()

    def log_message(self, *_):
        pass
