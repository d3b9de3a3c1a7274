"""The system under test: GET /ALGORITHM suggests learning rates."""

import json
import random
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ALGORITHMS = {
    "/grid": lambda: [0.001, 0.01, 0.1],
    "/random": lambda: [random.uniform(0.01, 0.2) for _ in range(3)],
}


class Suggestions(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in ALGORITHMS:
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(ALGORITHMS[self.path]()).encode())


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", 8080), Suggestions).serve_forever()
