"""Makes requests to one Kubernetes API server, in one namespace.

A passing failure (a dropped connection, 429, 5xx) raises TryAgain, and any other refusal ApiError.
"""

from __future__ import annotations

import copy
import ipaddress
import json
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import urllib3

from muster import __version__
from muster.agent.reasons import Reason
from muster.clients.kube.endpoint import Credentials, Endpoint
from muster.clients.kube.resources import BUILT_IN, Object, Resource
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.threads import Stop

CONNECT_SECONDS = 10.0
_ANSWER_SECONDS = 30.0
_PAGE = 500
_JSON, _MERGE, _APPLY = "application/json", "application/merge-patch+json", "application/apply-patch+yaml"

Labels = Mapping[str, str] | str
Query = Mapping[str, Any]


class Client:
    """Reads and writes objects of any kind, as plain dicts. It is safe to share between threads."""

    def __init__(self, endpoint: Endpoint, namespace: str) -> None:
        self.endpoint = endpoint
        self.namespace = namespace
        self._resources = {(each.api_version, each.kind): each for each in BUILT_IN}
        self._pools: dict[ssl.SSLContext, urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def in_namespace(self, namespace: str | None) -> Client:
        """Returns a client for that namespace, or for this one's if it is None. The two share their connections."""
        other = copy.copy(self)
        other.namespace = namespace or self.namespace
        return other

    def resource(self, api_version: str, kind: str) -> Resource | None:
        """Returns where the API keeps this kind, or None if the cluster does not serve it."""
        if (api_version, kind) not in self._resources:
            served = self._unless_missing("GET", _group_path(api_version)) or {}
            for each in served.get("resources", ()):
                if "/" not in each["name"]:
                    found = Resource(api_version, each["kind"], each["name"], each["namespaced"])
                    self._resources[api_version, found.kind] = found
        return self._resources.get((api_version, kind))

    def resource_of(self, document: Mapping[str, Any]) -> Resource:
        """Returns where the API keeps the document's kind, and raises if the cluster does not serve it."""
        if resource := self.resource(document["apiVersion"], document["kind"]):
            return resource
        raise InfrastructureError(
            Reason.NO_OPERATOR,
            f"the cluster does not know {document['kind']} ({document['apiVersion']}): install its operator",
        )

    def path(self, resource: Resource, name: str = "", subresource: str = "") -> str:
        scope = f"namespaces/{quote(self.namespace, safe='')}" if resource.namespaced else ""
        parts = (_group_path(resource.api_version), scope, resource.plural, quote(name, safe=""), subresource)
        return "/".join(part for part in parts if part)

    def get(self, resource: Resource, name: str) -> Object | None:
        return self._unless_missing("GET", self.path(resource, name))

    def list(self, resource: Resource, labels: Labels | None = None, fields: Labels | None = None) -> Sequence[Object]:
        return self.snapshot(resource, labels, fields)[0]

    def snapshot(
        self, resource: Resource, labels: Labels | None = None, fields: Labels | None = None
    ) -> tuple[Sequence[Object], str]:
        """Returns the objects of every page of a listing, and the version from which a watch goes on."""
        query = {"labelSelector": selector(labels), "fieldSelector": selector(fields), "limit": _PAGE}
        kind = {"apiVersion": resource.api_version, "kind": resource.kind}
        found = []
        while True:
            page = self.request("GET", self.path(resource), query)
            found += [kind | each for each in page.get("items") or ()]
            if not (more := page["metadata"].get("continue")):
                return found, page["metadata"].get("resourceVersion", "")
            query["continue"] = more

    def create(self, document: Mapping[str, Any], *, dry_run: bool = False, strict: bool = False) -> Object:
        """Creates the object, in its own namespace if it names one. `strict` refuses fields unknown to the server."""
        path = self.in_namespace(document.get("metadata", {}).get("namespace")).path(self.resource_of(document))
        return self.request(
            "POST", path, {"dryRun": dry_run and "All", "fieldValidation": strict and "Strict"}, document
        )

    def ensure(self, document: Mapping[str, Any]) -> Object:
        """Creates the object, or returns the one of its name that is there, so that it is safe to repeat."""
        try:
            return self.create(document)
        except ApiError as error:
            if error.status != 409:
                raise
            metadata = document["metadata"]
            there = self.in_namespace(metadata.get("namespace")).get(self.resource_of(document), metadata["name"])
            if there is None:
                raise TryAgain(str(error)) from error  # two creations raced for a quota
            return there

    def apply(self, document: Mapping[str, Any]) -> Object:
        """Creates the object or makes it match, by server-side apply, taking its fields over from other managers."""
        metadata = document["metadata"]
        path = self.in_namespace(metadata.get("namespace")).path(self.resource_of(document), metadata["name"])
        return self.request("PATCH", path, {"fieldManager": "muster", "force": True}, document, media_type=_APPLY)

    def patch(self, resource: Resource, name: str, changes: Mapping[str, Any]) -> Object | None:
        """Applies a JSON merge patch, and returns the object, or None if it is gone."""
        return self._unless_missing("PATCH", self.path(resource, name), changes, _MERGE)

    def delete(self, resource: Resource, name: str, *, force: bool = False, foreground: bool = False) -> None:
        """Asks for the object's deletion, if it is there.

        `force` does not wait for a pod's node. `foreground` keeps the object until its dependents are gone.
        """
        options: Object = {"propagationPolicy": "Foreground" if foreground else "Background"}
        if force:
            options["gracePeriodSeconds"] = 0
        self._unless_missing("DELETE", self.path(resource, name), options)

    def request(
        self, method: str, path: str, query: Query | None = None, body: object = None, media_type: str = _JSON
    ) -> Object:
        with self._open(method, path, query, body, media_type) as response:
            try:
                answer: Object = json.loads(response.read())
            except ValueError as error:
                raise TryAgain(f"the answer to {method} {path} is not from a Kubernetes API: {error}") from error
            return answer

    def stream(
        self, path: str, query: Query | None = None, *, stop: Stop | None = None, silence: float = _ANSWER_SECONDS
    ) -> Iterator[bytes]:
        """Yields the body of a GET as it comes, such as a log. Raises TryAgain if it is cut, or silent too long."""
        with self._open("GET", path, query, silence=silence) as response:

            def interrupt() -> None:
                with suppress(OSError, ValueError, RuntimeError):  # it has just ended by itself
                    response.shutdown()

            with (stop or Stop()).interrupting(interrupt):
                yield from response.stream(1 << 18)

    def _unless_missing(self, method: str, path: str, body: object = None, media_type: str = _JSON) -> Object | None:
        try:
            return self.request(method, path, None, body, media_type)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: object = None,
        media_type: str = _JSON,
        silence: float = _ANSWER_SECONDS,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        def send(credentials: Credentials) -> urllib3.BaseHTTPResponse:
            headers = urllib3.HTTPHeaderDict({"Content-Type": media_type, "User-Agent": f"muster/{__version__}"})
            # http.client writes Latin-1, and the server reads a user's name as UTF-8.
            headers.extend([(name, value.encode().decode("latin-1")) for name, value in credentials.headers()])
            return self._pool(credentials).request(
                method,
                credentials.server + path + encode_query(query),
                body=None if body is None else json.dumps(body, default=str),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=silence),
                retries=False,
                preload_content=False,
            )

        credentials = self.endpoint.credentials()
        try:
            response = send(credentials)
            if response.status == 401:
                response.drain_conn()
                response = send(self.endpoint.credentials(refused=credentials))
            try:
                if response.status >= 300:
                    raise refusal(response.status, response.read())
                yield response
            finally:
                # A response that was read to its end has given its connection back already.
                response.close()
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise connection_failure(credentials.server, error) from error

    def _pool(self, credentials: Credentials) -> urllib3.PoolManager:
        with self._lock:
            if credentials.tls not in self._pools:
                self._pools.clear()
                self._pools[credentials.tls] = _new_pool(credentials)
            return self._pools[credentials.tls]


class ApiError(InfrastructureError):
    """A request that the server understood, and refused. The message is the server's own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(Reason.PERMISSION if status in (401, 403) else Reason.PROVIDER, message)
        self.status = status


def refusal(status: int, body: bytes) -> InfrastructureError:
    """Returns the error for an HTTP status: TryAgain if it may pass, and otherwise ApiError."""
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace").strip()[:500]
    if status in (408, 429) or status >= 500:
        return TryAgain(f"the Kubernetes API answered {status}: {message}")
    if status == 401:
        return ApiError(status, f"the cluster does not accept these credentials: {message}")
    return ApiError(status, message or f"the Kubernetes API answered {status}")


def connection_failure(server: str, error: BaseException) -> InfrastructureError:
    """Returns the error for a connection that failed: TryAgain, unless the certificate is not trusted."""
    cause = error
    while inner := cause.__cause__ or next((each for each in cause.args if isinstance(each, Exception)), None):
        cause = inner
    if isinstance(cause, ssl.SSLCertVerificationError):
        return InfrastructureError(Reason.UNREACHABLE, f"the certificate of {server} is not trusted: {cause}")
    return TryAgain(f"cannot reach the Kubernetes API at {server}: {cause}")


def proxy_for(credentials: Credentials) -> str | None:
    """Returns the proxy that the kubeconfig or the environment names for this server, if any."""
    server = urlsplit(credentials.server)
    proxies = urllib.request.getproxies()
    if credentials.proxy or urllib.request.proxy_bypass(server.netloc):
        return credentials.proxy
    return None if _in_ranges(server.hostname or "", proxies.get("no", "")) else proxies.get(server.scheme)


def _in_ranges(host: str, no_proxy: str) -> bool:
    """Returns whether the host is an address in one of NO_PROXY's ranges, which urllib does not read."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


def encode_query(query: Query | None) -> str:
    """Returns the query string, with its "?". Keys with a false value are left out."""
    given = {key: "true" if value is True else value for key, value in (query or {}).items() if value}
    return f"?{urlencode(given, doseq=True)}" if given else ""


def selector(labels: Labels | None) -> str:
    """Returns labels or fields in the API's syntax for selectors."""
    return labels if isinstance(labels, str) else ",".join(f"{key}={value}" for key, value in (labels or {}).items())


def _new_pool(credentials: Credentials) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": 16, "ssl_context": credentials.tls, "cert_reqs": credentials.tls.verify_mode}
    if credentials.server_name:
        options["server_hostname"] = credentials.server_name
    if credentials.tls.verify_mode == ssl.CERT_NONE:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)  # the kubeconfig asked for it
    if not (proxy := proxy_for(credentials)):
        return urllib3.PoolManager(**options)
    if not proxy.startswith(("http://", "https://")):
        raise InfrastructureError(Reason.UNREACHABLE, "the proxy for the Kubernetes API must be an http:// address")
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


def _group_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
