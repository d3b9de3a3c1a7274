"""Checks an Argo Workflow, and runs it as Argo's controller would, with this machine as every container."""

import graphlib
import json
import re
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from hera.workflows.models import Workflow

_NAME = r"[a-zA-Z0-9][-a-zA-Z0-9]*"
_VARIABLE = r"\{\{(.*?)}}"


def validate(document):
    """The models take text for numbers, and snake_case keys, so they must also give the same document back."""
    parsed = Workflow.model_validate(document, extra="forbid")
    assert json.loads(parsed.model_dump_json(by_alias=True, exclude_unset=True)) == document
    assert (document["apiVersion"], document["kind"]) == ("argoproj.io/v1alpha1", "Workflow")
    spec = document["spec"]
    templates = {each["name"]: each for each in spec["templates"]}
    assert len(templates) == len(spec["templates"]) and {spec["entrypoint"], spec["onExit"]} <= set(templates)
    volumes = _names(spec.get("volumes")) | _names(each["metadata"] for each in spec["volumeClaimTemplates"])
    everywhere = {"workflow.uid", *(f"workflow.parameters.{name}" for name in _parameters(spec, "arguments"))}
    for name, template in templates.items():
        assert re.fullmatch(_NAME, name) and sum(kind in template for kind in ("dag", "steps", "container")) == 1
        calls = _calls(template)
        for call in calls:
            assert re.fullmatch(_NAME, call["name"]) and set(call.get("dependencies", ())) <= _names(calls)
            assert set(_parameters(call, "arguments")) == set(_parameters(templates[call["template"]], "inputs"))
            assert set(re.findall(_VARIABLE, str(call))) <= everywhere | ({"item"} if "withItems" in call else set())
        graphlib.TopologicalSorter({each["name"]: each.get("dependencies", ()) for each in calls}).prepare()
        if container := template.get("container"):
            own = {f"inputs.parameters.{each}" for each in _parameters(template, "inputs")}
            own |= {"retries"} if "retryStrategy" in template else set()
            assert set(re.findall(_VARIABLE, str(container))) <= everywhere | own
            assert _names(container["volumeMounts"]) <= volumes


def _names(entries):
    return {each["name"] for each in entries or ()}


def _parameters(holder, key):
    return {each["name"]: each.get("value") for each in holder.get(key, {}).get("parameters", ())}


def _calls(template):
    """A template's steps are a graph in which each group depends on the one before."""
    groups = template.get("steps", ())
    steps = [
        step | {"dependencies": _names(groups[index - 1]) if index else ()}
        for index, group in enumerate(groups)
        for step in group
    ]
    return template.get("dag", {}).get("tasks", steps)


def _filled(text, values):
    return re.sub(_VARIABLE, lambda found: values[found[1]], text)


class Argo:
    """Starts at once. `secrets` is {Secret: {key: value}}. There are no pauses between tries, and no pod is lost."""

    def __init__(self, repo, document, *, secrets, env=None, parameters=None):
        validate(document)
        self._repo, self._spec, self._secrets, self._env = repo, document["spec"], secrets, env or {}
        given = _parameters(self._spec, "arguments") | (parameters or {})
        self._values = {f"workflow.parameters.{name}": value for name, value in given.items()}
        self._values["workflow.uid"] = str(uuid.uuid4())
        self.workspace = Path(tempfile.mkdtemp(prefix="workspace-", dir=repo.temp.parent))
        # (the template's name, its process), in the order in which they started.
        self.pods = []
        self._lock = threading.Lock()
        self._ended = ThreadPoolExecutor(1).submit(self._run)

    @property
    def has_ended(self):
        return self._ended.done()

    def succeeded(self):
        """Waits for the end."""
        return self._ended.result(timeout=540)

    def exit_codes(self):
        names = dict.fromkeys(name for name, _ in self.pods)
        return {name: sorted(pod.code for each, pod in self.pods if each == name) for name in names}

    def log(self, template):
        return "".join(pod.output for name, pod in self.pods if name == template)

    def __str__(self):
        return "\n".join(f"=== {name} (exit {pod.code})\n{pod.output[-3000:]}" for name, pod in self.pods)

    def _run(self):
        main, handler = (self._template(self._spec[key], {}) for key in ("entrypoint", "onExit"))
        return main and handler

    def _template(self, name, arguments):
        (template,) = (each for each in self._spec["templates"] if each["name"] == name)
        if "container" not in template:
            return self._graph(_calls(template), threading.Semaphore(template.get("parallelism", 1000)))
        values = self._values | {f"inputs.parameters.{key}": value for key, value in arguments.items()}
        retry = template.get("retryStrategy", {})
        for number in range(1 + retry.get("limit", 0)):
            code = self._container(template, values | {"retries": str(number)})
            if not (code and _is_retried(retry, code)):
                break
        return code == 0

    def _graph(self, calls, slots):
        def run_item(call, item):
            arguments = {key: _filled(value, {"item": item}) for key, value in _parameters(call, "arguments").items()}
            with slots:
                return self._template(call["template"], arguments)

        def run(call):
            if not all(started[each].result() for each in call.get("dependencies", ())):
                return False
            items = [threads.submit(run_item, call, item) for item in call.get("withItems", [""])]
            return all(each.result() for each in wait(items).done)

        started, by_name = {}, {call["name"]: call for call in calls}
        with ThreadPoolExecutor(100) as threads:
            graph = {name: call.get("dependencies", ()) for name, call in by_name.items()}
            for name in graphlib.TopologicalSorter(graph).static_order():
                started[name] = threads.submit(run, by_name[name])
            return all(each.result() for each in wait(started.values()).done)

    def _container(self, template, values):
        container, env = template["container"], dict(self._env)
        assert {"name": "workspace", "mountPath": container["workingDir"]} in container["volumeMounts"]
        for each in container["env"]:
            source = each.get("valueFrom", {}).get("secretKeyRef")
            env[each["name"]] = (
                self._secrets[source["name"]].get(source["key"]) if source else _filled(each["value"], values)
            )
        command = [_filled(word, values) for word in container["command"] + container["args"]]
        with self._lock:
            pod = self._repo.spawn(*command, env=env, cwd=self.workspace)
            self.pods.append((template["name"], pod))
        return pod.wait(None, template["activeDeadlineSeconds"]).code


def _is_retried(retry, code):
    """After a container's own failure, which Argo calls Failed and not Error."""
    known = {"lastRetry.status": "Failed", "lastRetry.exitCode": str(code)}
    tests = [each.split(" == ") for each in retry["expression"].split(" || ")] if "expression" in retry else None
    matches = tests is None or any(known[left] == json.loads(right) for left, right in tests)
    return retry.get("retryPolicy") in ("Always", "OnFailure") and matches
