"""A proxy before a test server, under a path of its own. It records what is asked, and fails on demand."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/behind/a/proxy"


class Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, target = self.server, self.path.removeprefix(PREFIX)
        path = target.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if path.startswith("/v1"):
            proxy.bodies.append(body)
            body = body | proxy.extra_fields
        proxy.awake.wait()
        with contextlib.suppress(ConnectionError):
            if path in proxy.replies:
                status, kind, data = proxy.replies[path]
                return self._reply(status, kind, [data])
            with proxy.upstream.stream(self.command, target, json=body) as reply:
                pieces = reply.iter_bytes() if path not in proxy.edits else [proxy.edits[path](reply.read())]
                self._reply(reply.status_code, reply.headers["content-type"], pieces)

    do_POST = do_GET

    def _reply(self, status, kind, pieces):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy_before(upstream):
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as proxy:
        proxy.upstream, proxy.url = upstream, f"http://127.0.0.1:{proxy.server_port}{PREFIX}/"
        proxy.bodies, proxy.extra_fields = [], {}  # of requests to generate
        proxy.replies, proxy.edits = {}, {}  # by path: what to answer instead, and how to change the server's answer
        proxy.awake = threading.Event()
        proxy.awake.set()
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy
        finally:
            proxy.awake.set()
            proxy.shutdown()
