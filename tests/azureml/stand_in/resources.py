"""Resource Manager: one subscription's resources, which take time to come and go."""

import datetime
import uuid

from tests.azureml.stand_in.server import Refusal, Reply

SUBSCRIPTION = "00000000-0000-0000-0000-000000000000"
_ROOT = f"/subscriptions/{SUBSCRIPTION}"
_GROUP = f"{_ROOT}/resourceGroups/[^/]+"


class Kind:
    """What is special about one type of resource. A Refusal from `finish` fails the operation."""

    def admit(self, resource):
        pass

    def finish(self, resource):
        pass

    def deleting(self, resource, request):
        pass

    def deleted(self, resource):
        pass


def kind_of(resource_id):
    """As in `workspaces` or `computes`."""
    return resource_id.split("/")[-2].lower()


def parent_of(resource_id):
    parts = resource_id.split("/")
    return "/".join(parts[: -4 if parts[-4].lower() == "providers" else -2])


class Resources:
    def __init__(self, server):
        self._server = server
        self.held, self.kinds, self.registered = {}, {}, {}
        # {kind: errors with which its next operations fail}
        self.failures = {}
        self._operations = {}
        self.routes = [
            (f"GET {_ROOT}/operations/(.+)", lambda _, name: self._operations[name]),
            (f"GET {_ROOT}/providers/([^/]+)", self._registration),
            (f"POST {_ROOT}/providers/([^/]+)/register", self._register),
            (f"GET ({_GROUP})/resources", self._in_group),
            (f"GET ({_GROUP}.*)/(?:providers/[^/]+/)(extensions|deployments)", self._list),
            (f"GET ({_GROUP}.*/workspaces/[^/]+)/(computes)", self._list),
            (f"GET ({_GROUP}.*)", lambda _, path: self.require(path)),
            (f"PUT ({_GROUP}.*)", lambda request, path: self.put(path, request.json)),
            (f"DELETE ({_GROUP}.*)", self._delete),
            (r"\w+ /subscriptions/.*", self._other_subscription),
        ]

    def get(self, resource_id):
        return self.held.get(resource_id.lower())

    def require(self, resource_id):
        if not (found := self.get(resource_id)):
            raise Refusal(404, "ResourceNotFound", f"{resource_id} was not found.")
        return found

    def of_kind(self, kind, namespace=""):
        return [each for each in self.held.values() if kind_of(each["id"]) == kind.lower() and namespace in each["id"]]

    def add(self, resource_id, tags=None, state="Succeeded", **properties):
        """Something that is there at once."""
        resource = {"id": resource_id, "name": resource_id.rpartition("/")[2], "location": "eastus", "tags": tags or {}}
        self.held[resource_id.lower()] = resource | {"properties": {"provisioningState": state, **properties}}
        return self.get(resource_id)

    def put(self, resource_id, body):
        kind, old = kind_of(resource_id), self.get(resource_id)
        if kind == "resourcegroups":
            return Reply(201, self.add(resource_id, body.get("tags")) | {"location": body["location"]})
        self.require(parent_of(resource_id))
        namespace = resource_id.rpartition("/providers/")[2].partition("/")[0]
        if kind in ("managedclusters", "connectedclusters", "extensions"):
            self.require_registered(namespace)
        if old and old["properties"]["provisioningState"] in ("Creating", "Deleting"):
            raise Refusal(409, "OperationNotAllowed", "Another operation is in progress.")
        resource = {**body, "id": resource_id, "name": resource_id.rpartition("/")[2]}
        resource["properties"] |= {"provisioningState": "Creating", "timestamp": datetime.datetime.now().isoformat()}
        special = self.kinds.get(kind, Kind())
        special.admit(resource)
        self.held[resource_id.lower()] = resource

        def finish():
            if resource["properties"]["provisioningState"] == "Deleting":
                raise Refusal(409, "OperationPreempted")
            resource["properties"]["provisioningState"] = "Failed"
            try:
                if self.failures.get(kind):
                    raise Refusal(400, *self.failures[kind].pop(0))
                special.finish(resource)
            except Refusal as refusal:
                resource["properties"]["errorInfo" if kind == "extensions" else "error"] = refusal.body["error"]
                raise
            resource["properties"]["provisioningState"] = "Succeeded"

        return Reply(201, resource, self._operation(kind, finish))

    def require_registered(self, namespace):
        if self.registered.get(namespace.lower()) != "Registered":
            raise Refusal(409, "MissingSubscriptionRegistration", f"The subscription is not registered: {namespace}")

    def drop(self, resource_id):
        for key in sorted(self.held, reverse=True):
            if f"{key}/".startswith(f"{resource_id.lower()}/"):
                self.kinds.get(kind_of(key), Kind()).deleted(self.held.pop(key))

    def _delete(self, request, resource_id):
        if not (resource := self.get(resource_id)):
            return Reply(204)
        self.kinds.get(kind_of(resource_id), Kind()).deleting(resource, request)
        resource["properties"]["provisioningState"] = "Deleting"
        return Reply(202, "", self._operation("deletion", lambda: self.drop(resource_id)))

    def _operation(self, stage, work):
        name = str(uuid.uuid4())
        self._operations[name] = {"name": name, "status": "InProgress"}

        def end():
            try:
                work()
                self._operations[name]["status"] = "Succeeded"
            except Refusal as refusal:
                self._operations[name] |= {"status": "Failed", **refusal.body}

        self._server.later(stage, end)
        return {"Azure-AsyncOperation": f"{self._server.url}{_ROOT}/operations/{name}?api-version=2024-10-01"}

    def _list(self, request, parent, kind):
        self.require(parent)
        entries = [each for each in self.of_kind(kind) if parent_of(each["id"]).lower() == parent.lower()]
        return self._server.page(request, entries)

    def _in_group(self, request, group):
        self.require(group)
        inside = [each for each in self.held.values() if parent_of(each["id"]).lower() == group.lower()]
        listed = [each for each in inside if kind_of(each["id"]) != "deployments"]
        return self._server.page(request, [{key: each[key] for key in ("id", "name", "tags")} for each in listed])

    def _registration(self, request, namespace):
        return {"namespace": namespace, "registrationState": self.registered.get(namespace.lower(), "NotRegistered")}

    def _register(self, request, namespace):
        self.registered[namespace.lower()] = "Registering"
        self._server.later("registration", lambda: self.registered.update({namespace.lower(): "Registered"}))
        return self._registration(request, namespace)

    def _other_subscription(self, request):
        assert not request.path.startswith(_ROOT), f"no route for {request}"
        raise Refusal(404, "SubscriptionNotFound", "The subscription could not be found.")
