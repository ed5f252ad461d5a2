"""An HTTP server on loopback that keeps what is posted to it: by Alertmanager, or by promlake."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Webhook:
    """It answers `status`, `headers` and `answer`. Only a request answered with 200 is kept in `bodies`."""

    def __init__(self):
        self.status = 200
        self.headers, self.answer = {}, b""
        self.max_bytes = 1 << 30
        self.bodies = []
        self.requests = []
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["Content-Length"])), webhook.status
                status = 413 if len(body) > webhook.max_bytes else status
                if status == 200:
                    webhook.bodies.append(json.loads(body))
                webhook.requests.append((self.path, self.headers))
                self.send_response(status)
                for name, value in webhook.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(webhook.answer)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def posted_alerts(self, name=None):
        """When it stands where an Alertmanager would."""
        alerts = [alert for body in self.bodies for alert in body]
        return [alert for alert in alerts if name in (None, alert["labels"]["alertname"])]
