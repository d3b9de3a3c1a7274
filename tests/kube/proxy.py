"""Stands between muster and a real API server, and fails as networks and load balancers do."""

import base64
import contextlib
import json
import re
import select
import socket
import ssl
import threading
from urllib.parse import urlsplit

import yaml


class Proxy:
    """Takes plain HTTP on loopback. `fault` is None, "away" or a status; only `token` is let in."""

    def __init__(self, kubeconfig):
        config = yaml.safe_load(kubeconfig.read_text())
        cluster, self._real_token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        self._server = urlsplit(cluster["server"])
        self._tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._generation = 0
        self._muted_up_to = -1
        self.fault = None
        self.token = "first"
        # (request line, status or None if it was passed on)
        self.requests = []
        self.uploaded = []
        self.before_request = lambda line: None
        threading.Thread(target=self._accept, daemon=True).start()

    def write_kubeconfig(self, path, user=None):
        server = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        config = {
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": server}}],
            "users": [{"name": "proxy", "user": user or {"token": self.token}}],
        }
        path.write_text(json.dumps(config))
        return path

    def cut(self, fault=None):
        """Closes every open connection. New ones meet `fault`."""
        self.fault = fault
        self._generation += 1

    def mute(self):
        """Open connections stay open, and never carry another byte. New ones work."""
        self._muted_up_to = len(self.requests)

    def answered(self, status):
        return sum(given == status for _, given in self.requests)

    def close(self):
        self.cut("away")
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        generation, received = self._generation, b""
        with client, contextlib.suppress(OSError):
            while b"\r\n\r\n" not in received:
                if self.fault == "away" or not (more := client.recv(1 << 16)):
                    return
                received += more
            head, _, body = received.partition(b"\r\n\r\n")
            line = head.partition(b"\r\n")[0].decode()
            self.before_request(line)
            status = self.fault or (None if f"Bearer {self.token}\r\n".encode() in received else 401)
            self.requests.append((line, status))
            if status:
                self._refuse(client, status)
                return
            head = head.replace(f"Bearer {self.token}".encode(), f"Bearer {self._real_token}".encode())
            if not re.search(rb"(?i)\r\nupgrade:", head):
                head += b"\r\nConnection: close"  # so that each request is looked at
            connection = socket.create_connection((self._server.hostname, self._server.port))
            with self._tls.wrap_socket(connection, server_hostname=self._server.hostname) as server:
                server.sendall(head + b"\r\n\r\n" + body)
                self._relay(client, server, generation, len(self.requests))

    def _relay(self, client, server, generation, number):
        other = {client: server, server: client}
        while generation == self._generation:
            if number <= self._muted_up_to:
                select.select([], [], [], 0.05)
                continue
            for source in [server] if server.pending() else select.select(list(other), [], [], 0.05)[0]:
                source.setblocking(False)
                try:
                    data = source.recv(1 << 16)
                except ssl.SSLWantReadError:
                    continue
                finally:
                    source.setblocking(True)
                if not data:
                    return
                self.uploaded += [len(data)] if source is client else []
                other[source].sendall(data)

    @staticmethod
    def _refuse(client, status):
        if status != "away":
            body = json.dumps({"kind": "Status", "code": status, "message": "refused by the proxy"})
            client.sendall(
                f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
