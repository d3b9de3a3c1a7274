"""The lab as a cloud's cluster: a gate that takes the cloud's own tokens, and the machines behind its pools."""

import asyncio
import base64
import json
import re
import secrets
import ssl
import threading
import time
from contextlib import suppress

import urllib3
import yaml


class LabApi:
    """The lab's API server as its administrator. Far cheaper than kubectl."""

    def __init__(self, kubeconfig):
        config = yaml.safe_load(kubeconfig.read_text())
        place = config["clusters"][0]["cluster"]
        self.server = urllib3.util.parse_url(place["server"])
        self.token = config["users"][0]["user"]["token"]
        self.tls = ssl.create_default_context(cadata=base64.b64decode(place["certificate-authority-data"]).decode())
        self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._http = urllib3.PoolManager(ssl_context=self.tls)

    def __call__(self, method, path, body=None):
        """None if it is not found."""
        media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": media_type}
        reply = self._http.request(method, self.server.url + path, body=body and json.dumps(body), headers=headers)
        assert reply.status < 300 or reply.status == 404, reply.data
        return None if reply.status == 404 else json.loads(reply.data)


class Gate:
    """Passes on to the lab each request whose token `admit` accepts. `admit` gives the headers to add, or None.

    `before` is given each request's first line.
    """

    def __init__(self, api, tls, admit):
        self.is_open = api is not None
        self.before = lambda request: None
        self._api, self._admit = api, admit
        self._loop, self._tasks = asyncio.new_event_loop(), set()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        async def stop():
            self._server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _serve(self, reader, writer):
        # The loop's own reference is weak, and a waiting connection would be collected.
        self._tasks.add(task := asyncio.current_task())
        task.add_done_callback(self._tasks.discard)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            self.before(head.partition("\r\n")[0])
            if self.is_open:
                await self._forward(head, reader, writer)
        writer.close()

    async def _forward(self, head, reader, writer):
        token = re.search(r"(?im)^authorization: bearer (\S+)", head)
        added = self._admit(token[1]) if token else None
        if added is None:
            length = re.search(r"(?im)^content-length: (\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
            body = json.dumps({"kind": "Status", "message": "Unauthorized", "code": 401})
            writer.write(f"HTTP/1.1 401 No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            return await writer.drain()
        # One request for each connection, so that every token is checked.
        closing = {} if re.search(r"(?im)^upgrade:", head) else {"Connection": "close"}
        headers = {"Authorization": f"Bearer {self._api.token}", **closing, **added}
        kept = [line for line in head.split("\r\n") if line and line.partition(":")[0].title() not in headers]
        server = self._api.server
        upstream_reader, upstream = await asyncio.open_connection(server.host, server.port, ssl=self._api.tls)
        upstream.write("\r\n".join([*kept, *(f"{name}: {value}" for name, value in headers.items()), "\r\n"]).encode())
        await asyncio.gather(_pipe(reader, upstream), _pipe(upstream_reader, writer))
        return None


async def _pipe(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(1 << 18):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()


class Machines:
    """A pool's nodes. Hollow ones are only Node objects: they cost nothing, stay Ready, and run no pod."""

    def __init__(self, lab, api):
        self._lab, self._api = lab, api
        self.hollow = False
        self._with_gpus = set()

    def start(self, pool):
        name = f"{pool.name[-20:].strip('-')}-{secrets.token_hex(3)}"
        if not self.hollow:
            self._lab.add_nodes([name], pool.labels, pool.taints, wait=False)
            return name
        taints = [dict(zip(("key", "value", "effect"), re.split("[=:]", each), strict=True)) for each in pool.taints]
        node = {"metadata": {"name": name, "labels": pool.labels}, "spec": {"taints": taints}}
        self._api("POST", "/api/v1/nodes", node)
        self.keep_alive(name)
        return name

    def keep_alive(self, name):
        if self.hollow:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": time.strftime("%FT%TZ", time.gmtime())}
            self._api("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready]}})

    def stop(self, name):
        self._lab.kill_node(name)
        self._api("DELETE", f"/api/v1/nodes/{name}")

    def offer_gpus(self, pool, count, needs_plugin):
        """As on a real node, GPUs appear only once a device plugin is meant to run there."""
        waiting = set(pool.nodes) - self._with_gpus
        if not waiting or (needs_plugin and not self._has_plugin(pool)):
            return
        amount = {"nvidia.com/gpu": str(count)}
        for name in waiting:
            if self._api(
                "PATCH", f"/api/v1/nodes/{name}/status", {"status": {"capacity": amount, "allocatable": amount}}
            ):
                self._with_gpus.add(name)

    def _has_plugin(self, pool):
        pods = self._api("GET", f"/api/v1/pods?fieldSelector=spec.nodeName%3D{pool.nodes[0]}")["items"]
        return any("k8s-device-plugin" in pod["spec"]["containers"][0]["image"] for pod in pods)
