"""Writes a suite as an Argo Workflow.

Its tasks are checkout -> plan -> images beside the cluster -> prepare -> lanes. An exit handler deletes and reports.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from muster.config.schema import ARGO, DEFAULT_SECRET, DEFAULT_SIZE
from muster.config.validation import conform
from muster.core.errors import BadInput, Place, Problem
from muster.model.config import Config, Suite
from muster.model.images import GITHUB_TOKEN
from muster.model.plan import Lane
from muster.model.registry import Login
from muster.model.source import locate
from muster.plan import needs
from muster.plan.worst_case import lane_seconds
from muster.platforms.kubernetes.pods.templates import add_mounts
from muster.workflows import steps, tree
from muster.workflows.document import Inline, without_empty, workflow_text
from muster.workflows.github import lanes_by_suite
from muster.workflows.steps import checkout_options

FOLDER = ".argo"
_WORKSPACE = "/workspace"
_SHORT_SECONDS = 1200
# muster waits for up to an hour until a pool is gone, and as long again for a cluster.
_DELETE_SECONDS = 2 * 3600
_BACKOFF = {"duration": "30s", "factor": 2}
# Argo calls a lost pod an error. Exit code 3 is muster's for the infrastructure.
_RETRY_AFTER_OUTAGE = {
    "limit": 2,
    "retryPolicy": "Always",
    "expression": 'lastRetry.status == "Error" || lastRetry.exitCode == "3"',
    "backoff": _BACKOFF,
}
_RETRY_ALWAYS = {"limit": 2, "retryPolicy": "Always", "backoff": _BACKOFF}
# A lane has its own `infra-retries` and `test-retries`.
_RETRY_IF_LOST = {"limit": 1, "retryPolicy": "OnError", "backoff": _BACKOFF}

_CLONE = """\
if [ -n "${GIT_TOKEN:-}" ]; then
  export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=credential.helper
  export GIT_CONFIG_VALUE_0='!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
fi
rm -rf checkout && git init --quiet checkout && cd checkout
git remote add origin "$REPOSITORY"
"""
_ENTER_CHECKOUT = 'export MUSTER_IMAGES="$PWD/images" RESULTS="$PWD/results"\ncd checkout\n'

Template = dict[str, Any]


def argo_changes(config: Config) -> list[tree.Change]:
    """Returns the changes that bring the generated files under .argo/ up to date."""
    if "argo" not in config.source:
        example = "argo: {repository: URL, image: IMAGE}"
        raise BadInput(
            Problem(f"`--format argo` needs to know what to clone and run: add {example}", Place(config.file))
        )
    keys = conform(config.source["argo"], ARGO, [])
    lanes = lanes_by_suite(config)
    needs.check_images_used(config, [cell for each in lanes.values() for lane in each for cell in lane.cells])
    wanted = {}
    for name, suite in config.suites.items():
        for text in (*(each.default for each in suite.inputs.values()), keys["repository"], keys["image"]):
            if "{{" in text:
                message = f"{text} holds `{{{{`, which Argo would evaluate instead of keeping as text; remove it"
                raise BadInput(Problem(message, locate(config.source, "argo")))
        document = _ArgoWorkflow(suite, lanes[name], keys).document()
        wanted[f"{FOLDER}/muster-{suite.slug}.yml"] = workflow_text(document, config.file).encode()
    owned = [path for path in (config.root / FOLDER).glob("muster-*.yml") if tree.is_generated(path)]
    return tree.find_changes(config.root, wanted, owned)


class _ArgoWorkflow:
    """Builds one suite's Workflow, with a method for each template. `keys` is the `argo` section of muster.yml."""

    def __init__(self, suite: Suite, lanes: Sequence[Lane], keys: Mapping[str, Any]) -> None:
        self._suite, self._lanes, self._keys = suite, lanes, keys
        self._cells = [cell for lane in lanes for cell in lane.cells]
        self._logins = steps.logins(steps.clusters_of(self._cells))
        self._inputs = {f"INPUT_{number}": name for number, name in enumerate(suite.inputs, 1)}
        self._volumes: dict[str, Any] = {}

    def document(self) -> dict[str, Any]:
        lane = self._lane()
        stages = [
            [self._checkout()],
            [self._plan()],
            self._images() + self._cluster(),
            self._prepare(),
            [self._all_lanes(lane)],
        ]
        items = {"image": [build.key for build in needs.builds_of(self._cells)]}
        tasks, before = [], Inline()
        for stage in filter(None, stages):
            tasks += [
                without_empty(_call(each, items.get(each["name"], ())) | {"dependencies": before}) for each in stage
            ]
            before = Inline(each["name"] for each in stage)
        ending = [self._cleanup(), self._report()]
        templates = [
            {"name": "main", "dag": {"tasks": tasks}},
            *(template for stage in stages for template in stage),
            lane,
            {"name": "end", "steps": [[_call(each)] for each in ending]},
            *ending,
        ]
        parameters = [{"name": "commit", "value": "HEAD"}]
        parameters += [{"name": f"input-{name}", "value": each.default} for name, each in self._suite.inputs.items()]
        spec = {
            "entrypoint": "main",
            "onExit": "end",
            "serviceAccountName": self._keys.get("service-account"),
            "arguments": {"parameters": parameters},
            "volumeClaimTemplates": [self._workspace_claim()],
            "volumes": self._volumes.get("volumes"),
            "templates": templates,
        }
        metadata = {"generateName": f"muster-{self._suite.slug[:40].rstrip('-')}-"}
        return {
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Workflow",
            "metadata": metadata,
            "spec": without_empty(spec),
        }

    def _plan(self) -> Template:
        return self._step("plan", "exec muster generate --format argo --check", _SHORT_SECONDS, [])

    def _images(self) -> list[Template]:
        if not needs.builds_of(self._cells):
            return []
        script = "exec " + self._muster("images build", '--image="$ITEM"')
        template = self._step("image", script, needs.BUILD_SECONDS, self._to_build(), item=True)
        if self._keys.get("privileged-builds"):
            template["container"]["securityContext"] = {"privileged": True}
        return [template]

    def _cluster(self) -> list[Template]:
        if not needs.may_create_cluster(self._cells):
            return []
        script = "exec " + self._muster("cluster up", "--no-prepare")
        return [self._step("cluster", script, needs.CLUSTER_SECONDS, self._logins)]

    def _prepare(self) -> list[Template]:
        if not needs.has_prepare_steps(self._cells):
            return []
        seconds = needs.CLUSTER_SECONDS + needs.phase_seconds(self._cells, "prepare")
        wanted = [*self._logins, *self._to_build(), *needs.prepare_logins(self._cells)]
        return [self._step("prepare", "exec " + self._muster("cluster up"), seconds, wanted)]

    def _checkout(self) -> Template:
        options = checkout_options(self._cells)
        lines = [
            f'git fetch --quiet {"--tags" if "fetch-depth" in options else "--depth=1"} -- origin "$COMMIT"',
            "git checkout --quiet FETCH_HEAD",
            *(["git submodule update --quiet --init --recursive"] if "submodules" in options else []),
            *(["git lfs pull"] if "lfs" in options else []),
        ]
        env = [
            {"name": "REPOSITORY", "value": self._keys["repository"]},
            {"name": "COMMIT", "value": "{{workflow.parameters.commit}}"},
            self._secret("GIT_TOKEN", "GIT_TOKEN"),
        ]
        return self._container("checkout", _CLONE + "\n".join(lines), _SHORT_SECONDS, env, _RETRY_ALWAYS)

    def _all_lanes(self, template: Template) -> Template:
        """Returns the template that runs `template` for each lane. Argo starts the next as soon as any one ends."""
        task = _call(template, [lane.id for lane in self._lanes])
        head = {"name": "lanes", "parallelism": steps.lanes_at_once(self._suite, self._cells)}
        return without_empty(head | {"dag": {"failFast": False, "tasks": [task]}})

    def _lane(self) -> Template:
        cells, lane = self._cells, '--lane="$ITEM"'
        delete_leftovers = f'[ "{{{{retries}}}}" = 0 ] || {self._muster("pool delete", lane)}\n'
        script = delete_leftovers + "exec " + self._muster("run", lane, '--out="$RESULTS/$ITEM"')
        secrets = Login({name: name for cell in cells for name in cell.job.settings.secrets.values()})
        wanted = [*self._logins, secrets, *self._to_build(), *needs.prepare_logins(cells)]
        seconds = max(map(lane_seconds, self._lanes)) + _DELETE_SECONDS
        return self._step("lane", script, seconds, wanted, item=True, retry=_RETRY_IF_LOST)

    def _cleanup(self) -> Template:
        seconds = _DELETE_SECONDS + needs.phase_seconds(self._cells, "teardown")
        wanted = [*self._logins, *needs.teardown_logins(self._cells)]
        return self._step("cleanup", "exec " + self._muster("pool delete"), seconds, wanted, retry=_RETRY_ALWAYS)

    def _report(self) -> Template:
        planned = ",".join(cell.id for cell in self._cells)
        script = f'exec muster report --from="$RESULTS" --out="$RESULTS.report" --planned={planned}'
        return self._step("report", script, _SHORT_SECONDS, [], retry=None)

    def _to_build(self) -> list[Login]:
        return [
            *needs.build_logins(self._cells),
            Login({GITHUB_TOKEN: GITHUB_TOKEN} if needs.uses_ghcr(self._cells) else {}),
        ]

    def _muster(self, command: str, *options: str) -> str:
        inputs = (f'--input="{name}=${variable}"' for variable, name in self._inputs.items())
        return " ".join(["muster", command, shlex.quote(self._suite.name), *options, *inputs])

    def _step(
        self,
        name: str,
        script: str,
        seconds: int,
        logins: Sequence[Login],
        *,
        item: bool = False,
        retry: Mapping[str, Any] | None = _RETRY_AFTER_OUTAGE,
    ) -> Template:
        """Returns a template that runs a script in the checkout. With `item`, its parameter is in $ITEM."""
        # Kubernetes expands $(NAME) in a value from the variables before it, so secrets come last.
        values = {"MUSTER_RUN": "{{workflow.uid}}", **({"ITEM": "{{inputs.parameters.item}}"} if item else {})}
        values |= {variable: f"{{{{workflow.parameters.input-{each}}}}}" for variable, each in self._inputs.items()}
        env: list[dict[str, Any]] = [{"name": variable, "value": value} for variable, value in values.items()]
        env += [self._secret(variable, key) for variable, key in steps.Permissions.of(logins).secrets.items()]
        template = self._container(name, _ENTER_CHECKOUT + script, seconds, env, retry)
        return {"name": name, "inputs": {"parameters": [{"name": "item"}]}, **template} if item else template

    def _container(
        self, name: str, script: str, seconds: int, env: list[dict[str, Any]], retry: Mapping[str, Any] | None
    ) -> Template:
        container = {
            "image": self._keys["image"],
            "workingDir": _WORKSPACE,
            "command": Inline(["sh", "-ec"]),
            "args": [f"{script}\n"],
            "env": env,
            "volumeMounts": [{"name": "workspace", "mountPath": _WORKSPACE}],
        }
        add_mounts(self._volumes, container, self._keys.get("mounts", {}))
        return without_empty(
            {"name": name, "activeDeadlineSeconds": seconds, "retryStrategy": retry, "container": container}
        )

    def _secret(self, variable: str, key: str) -> dict[str, Any]:
        """Returns an environment variable that is read from the workflow's Secret.

        It is optional, because muster names a missing secret at once, where a pod would wait for it.
        """
        source = {"name": self._keys.get("secret", DEFAULT_SECRET), "key": key, "optional": True}
        return {"name": variable, "valueFrom": {"secretKeyRef": source}}

    def _workspace_claim(self) -> dict[str, Any]:
        workspace = self._keys.get("workspace", {})
        spec = {
            "accessModes": Inline(["ReadWriteMany"]),
            "storageClassName": workspace.get("storage-class"),
            "resources": {"requests": {"storage": workspace.get("size", DEFAULT_SIZE)}},
        }
        return {"metadata": {"name": "workspace"}, "spec": without_empty(spec)}


def _call(template: Template, items: Sequence[str] = ()) -> dict[str, Any]:
    """Returns a task that runs the template: once, or once for each of the items."""
    each = {"arguments": {"parameters": [{"name": "item", "value": "{{item}}"}]}, "withItems": list(items)}
    return {"name": template["name"], "template": template["name"], **(each if items else {})}
