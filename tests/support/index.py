"""A package index that serves a folder with PyPI's caching headers, and counts what it is asked for."""

import base64
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Index:
    """`asked` holds each request's path. With a `login`, USER:PASSWORD, it refuses all who do not give that.

    It listens at `address`, unless it is given a `listener`.
    """

    def __init__(self, folder, address="127.0.0.1", login=None, listener=None):
        self.folder, self.login, self.asked = folder, login, []
        self._server = ThreadingHTTPServer((address, 0), _Handler)
        if listener:
            self._server.socket.close()
            self._server.socket = listener
        self._server.index = self
        self.host = "{}:{}".format(*self._server.socket.getsockname())
        self.url = f"http://{self.host}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def note(self, path):
        self.asked.append(path)

    def downloads(self, prefix=""):
        """The names of the files that were fetched, once for each time."""
        return sorted(path.removeprefix("/files/") for path in self.asked if path.startswith(f"/files/{prefix}"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        if self.command == "GET":
            index.note(self.path)
        kind, _, name = self.path.strip("/").partition("/")
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            self._answer(401)
        elif kind == "simple" and (files := sorted(index.folder.glob(f"{name}-*"))):
            links = "".join(f'<a href="../../files/{each.name}">{each.name}</a>\n' for each in files)
            self._answer(200, links.encode(), "text/html", "max-age=600, public")
        elif kind == "files" and (index.folder / name).is_file():
            content = (index.folder / name).read_bytes()
            self._answer(200, content, "application/octet-stream", "max-age=365000000, immutable, public")
        else:
            self._answer(404)

    do_HEAD = do_GET

    def _answer(self, status, content=b"", kind="text/plain", caching="no-store"):
        self.send_response(status)
        headers = {"Content-Type": kind, "Content-Length": len(content), "Cache-Control": caching}
        for name, value in {**headers, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
