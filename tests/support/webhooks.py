"""A webhook on a loopback address of its own, which can be down or refuse for a while."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support import loopback

SECRET_PATH = "/services/T0123/B0456/w9Qz7LkPq2Xv"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.posts.append((self.path, body))
        self.send_response(status), self.end_headers()


class Receiver(HTTPServer):
    """It refuses connections until it is started. Then it answers with `statuses`, and then 200."""

    def __init__(self):
        super().__init__((loopback(), 0), _Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)
        self.url = "http://{}:{}".format(*self.socket.getsockname()) + SECRET_PATH
        self.posts, self.statuses, self._is_started = [], [], False

    def start(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        self._is_started = True
        return self

    def close(self):
        if self._is_started:
            self.shutdown()
        self.server_close()
