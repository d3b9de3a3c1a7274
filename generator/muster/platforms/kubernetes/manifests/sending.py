"""Fits a launch's documents to one cluster, and creates them there."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from muster.agent.reasons import Reason
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.resources import JOBS, Object
from muster.core.errors import BadInput, InfrastructureError, Place, Problem
from muster.core.ownership import JOB, RUN
from muster.jobfiles import fields
from muster.jobfiles.kubernetes.kinds import kind_key
from muster.jobfiles.kubernetes.layouts import layout_of
from muster.jobfiles.kubernetes.names import name_of
from muster.jobfiles.kubernetes.plain import PYTORCH_JOB
from muster.jobfiles.kubernetes.rehearsal import BATCH_JOB
from muster.jobfiles.kubernetes.train_job import TRAIN_JOB
from muster.model.backend import Launch
from muster.platforms.kubernetes.manifests.render import (
    ClusterFacts,
    Rendered,
    manifests_of,
    render_for,
    train_job_fields,
)
from muster.platforms.kubernetes.placement import as_pod_placement
from muster.platforms.kubernetes.pods import admission, templates
from muster.platforms.kubernetes.pods.templates import QUEUE_LABEL


class Sender:
    """Sends a launch's documents. Making one asks the cluster what it serves, and raises if an operator is missing."""

    def __init__(self, client: Client, launch: Launch) -> None:
        self._client, self._launch = client, launch
        with self._explained():
            self.rendered = self._fitted()

    def dry_run(self) -> None:
        """Raises if the server would refuse a document, or if another's object has its name."""
        for document in self.rendered.documents:
            with self._explained(), self._before_companions():
                try:
                    self._client.create(document, dry_run=True, strict=True)
                except ApiError as error:
                    if error.status != 409:
                        raise
                    there = self._client.get(self._client.resource_of(document), name_of(document))
                    self._refuse_unless_ours(there or document, RUN)

    def send_owner_job(self) -> Object:
        """Creates the owner Job. Where Kueue holds back every Job, it joins the jobs' queue.

        A suspended Job's deadline does not run, and with no pods it takes none of the queue's quota.
        """
        queues = (each["metadata"]["labels"].get(QUEUE_LABEL) for each in self.rendered.jobs)
        with self._explained():
            owner_job = self._client.ensure(self.rendered.owner_job)
            is_held = owner_job["spec"].get("suspend") and QUEUE_LABEL not in owner_job["metadata"]["labels"]
            if is_held and (queue := next(filter(None, queues), None)):
                self._client.patch(JOBS, self._launch.name, {"metadata": {"labels": {QUEUE_LABEL: queue}}})
            return owner_job

    def send(self, owner_job: Object, documents: Iterable[Object]) -> None:
        """Creates the documents, to be deleted with `owner_job`. It is safe to repeat."""
        for document in documents:
            with self._explained():
                self._refuse_unless_ours(admission.ensure_owned(self._client, owner_job, document), JOB)

    @property
    def companion_pods(self) -> int:
        """The number of pods that must be ready before the jobs are sent."""
        layouts = ((layout_of(each, self.rendered.kinds), each) for each in self.rendered.companions)
        return sum(layout.nodes(each) for layout, each in layouts)

    def _fitted(self) -> Rendered:
        written = {kind_key(each): each for each in manifests_of(self._launch).documents}
        pytorch_job = written.get(PYTORCH_JOB)
        served = bool(pytorch_job and self._client.resource(pytorch_job["apiVersion"], pytorch_job["kind"]))
        facts = ClusterFacts(self._client.namespace, served)
        rendered = self._render(facts)
        if self._guards_gpu_nodes(rendered.owner_job):
            facts = replace(facts, guards_gpu_nodes=True)
            rendered = self._render(facts)
        for document in rendered.documents:
            self._require(document, rendered)
        return self._fitted_to_trainer(facts, rendered, written[TRAIN_JOB]) if TRAIN_JOB in written else rendered

    def _guards_gpu_nodes(self, owner_job: Object) -> bool:
        """Asks whether the cluster is GKE Autopilot, by a dry run of a Job that has the placement but no GPU."""
        placement, probe = as_pod_placement(self._launch.placement), copy.deepcopy(owner_job)
        if not placement.gpus:
            return False
        templates.pin(probe["spec"]["template"]["spec"], placement)
        try:
            self._client.create(probe, dry_run=True)
        except ApiError as error:
            return "autogke-gpu-limitation" in str(error)
        return False

    def _render(self, facts: ClusterFacts) -> Rendered:
        return render_for(self._launch, facts, self._launch.spec.secrets)

    def _require(self, document: Object, rendered: Rendered) -> None:
        """Raises unless the cluster serves the document's kind, within a namespace."""
        resource = self._client.resource(document["apiVersion"], document["kind"])
        if resource is None:
            kind = rendered.kinds.get(kind_key(document))
            sentences = (
                f"the cluster does not serve {document['kind']} ({document['apiVersion']})",
                f"Install {kind.operator if kind else 'its operator'}",
                manifests_of(self._launch).obstacle if kind else None,
            )
            raise InfrastructureError(Reason.NO_OPERATOR, ". ".join(filter(None, sentences)))
        if not resource.namespaced:
            raise self._refusal(document, "belongs to the whole cluster, and a run stays in its namespace")
        if trial := fields.get(document, "spec.trialTemplate.trialSpec"):
            self._require(trial, rendered)

    def _fitted_to_trainer(self, facts: ClusterFacts, rendered: Rendered, written: Object) -> Rendered:
        """Returns the documents with the TrainJob pinned by the newest field that the cluster's Trainer knows."""
        job = next(each for each in rendered.jobs if kind_key(each) == TRAIN_JOB)
        name, kind = job["spec"]["runtimeRef"]["name"], job["spec"]["runtimeRef"].get("kind", "ClusterTrainingRuntime")
        runtime = next((each for each in rendered.companions if (each["kind"], name_of(each)) == (kind, name)), None)
        with suppress(ApiError):  # a Role cannot read a cluster's runtimes
            if not runtime and (resource := self._client.resource(job["apiVersion"], kind)):
                runtime = self._client.get(resource, name)
        for field in train_job_fields(written):
            rendered = self._render(replace(facts, train_job_field=field, runtimes={name: runtime}))
            try:
                job = next(each for each in rendered.jobs if kind_key(each) == TRAIN_JOB)
                self._client.create(job, dry_run=True, strict=True)
            except ApiError as error:
                if f'unknown field "spec.{field}"' in str(error):
                    continue
            break
        return rendered

    def admit_pods(self) -> None:
        """Raises if a pod would be refused. It leaves out an operator's templates, which are not yet whole pods."""
        for document in (*self.rendered.companions, *self.rendered.jobs):
            if kind_key(document) in (BATCH_JOB, ("", "Pod"), ("apps", "Deployment")):
                for template in layout_of(document, self.rendered.kinds).templates(document):
                    with self._before_companions():
                        admission.admit(self._client, self._launch, template.body)

    def _refuse_unless_ours(self, there: Object, tag: str) -> None:
        if there["metadata"].get("labels", {}).get(tag) != self._launch.tags[tag]:
            raise self._refusal(there, "is already there, and is left alone. Delete it, or drop `unique-names: false`")

    def _refusal(self, document: Object, words: str) -> BadInput:
        place = Place(self._launch.cell.job.file or "")
        return BadInput(Problem(f"{document['kind']} {name_of(document)} {words}", place))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise admission.explained(error, self._launch) from error

    @contextmanager
    def _before_companions(self) -> Iterator[None]:
        """Ignores that a dry run misses the service account or the runtime that another of the documents will make."""
        try:
            yield
        except InfrastructureError as error:
            if not any(f'"{name_of(each)}" not found' in str(error) for each in self.rendered.companions):
                raise
