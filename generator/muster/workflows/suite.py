"""Writes a suite's GitHub workflow.

Its jobs are plan -> [images, cluster] -> prepare -> test (a job per lane) -> cleanup -> gate.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from muster.core.errors import BadInput, Problem
from muster.core.paths import DEFAULT_RESULTS
from muster.model.config import LOCAL_CLUSTER, Config, Suite
from muster.model.plan import Cell, Lane
from muster.plan import needs as plan_needs
from muster.workflows import forks, pins, triggers
from muster.workflows.document import (
    Commented,
    Condition,
    Explained,
    Paragraph,
    all_of,
    expression,
    literal,
    require_no_expression,
    without_empty,
)
from muster.workflows.runners import IS_POOL, LaneRunners, runner_is_pool
from muster.workflows.steps import (
    SHORT_MINUTES,
    Step,
    checkout,
    checkout_options,
    clusters_of,
    delete_minutes,
    earlier_jobs,
    inventory,
    lanes_at_once,
    permissions,
    remote_clusters,
    step,
    to_build,
    to_delete,
    to_prepare,
    to_reach,
    to_run,
)
from muster.workflows.triggers import Form

MOST_LANES = 256
# In the runner's temporary folder: the file of the artifact that says what a run tested.
MARKER_FILE = "muster-tested.txt"

_ANY_CELLS = "needs.plan.outputs.cells != ''"
_HAS_INPUTS = "needs.plan.outputs.inputs != ''"
_CELLS = expression("needs.plan.outputs.cells")
_IMAGES = expression("runner.temp") + "/muster-images"
_LANE = expression("matrix.lane")
# Empty unless the plan job has run, and so unless the run was admitted. act also gives a skipped job's outputs.
_CHECK = "needs.plan.result != 'skipped' && needs.plan.outputs.check"
_NOT_RUN = """\
echo "::notice title=Not run::$WHY"
echo "$WHY" >>"$GITHUB_STEP_SUMMARY"
"""
_PURPOSES = {
    "plan": "Lists the jobs that muster.yml asks for, and fails if this file no longer matches it.",
    "images": "Builds the images that the tests use, from this commit.",
    "cluster": "Creates the cluster that this run uses.",
    "prepare": "Runs the cluster's `prepare` steps, once for all tests.",
    "test": "Gets nodes, runs the tests on them and releases them.",
    "cleanup": "Waits until all that this run created is gone, also after a failure or a cancel.",
    "gate": "The check to require. It always runs, since GitHub counts a skipped job as passed.",
}


class SuiteWorkflow:
    """Builds one suite's workflow, with a method for each of its jobs."""

    def __init__(self, config: Config, suite: Suite, lanes: Sequence[Lane], home: pins.ActionSource) -> None:
        check_size(suite, lanes)
        self.suite, self.home = suite, home
        self.cells = [cell for lane in lanes for cell in lane.cells]
        forks.check_open_to_forks(config, self.cells)
        self.runners = LaneRunners(config, suite, self.cells)
        self.on_own_runner = [cell.id for cell in self.cells if runner_is_pool(cell)]
        self.sweeps_runner = self.runners.may_hold_leftovers()
        self.earlier = earlier_jobs(self.cells)
        self.has_cleanup = bool(remote_clusters(clusters_of(self.cells)))
        self.form = Form.of(suite, self.cells)
        self.admission, self.check = triggers.admission_condition(suite), triggers.check_name(suite, self.form)
        # Whether every run reports the required check.
        self.always_counts = not (self.admission or self.form.untouched())
        self.to_run, self.to_delete = to_run(self.cells), to_delete(self.cells)
        token = {"token": suite.checkout_secret and expression(f"secrets.{suite.checkout_secret}")}
        # Job files, measured code and the actions themselves may be in a submodule.
        self.plan_checkout = {"submodules": checkout_options(self.cells).get("submodules"), **token}
        self.whole_checkout = {**checkout_options(self.cells), **token}
        # Suites' names can be prefixes of one another, and one run can call several suites.
        self.artifacts = f"muster.{suite.slug}.lane."
        self.image_artifacts = f"muster.{suite.slug}.image."
        self.image_folder = _IMAGES if "images" in self.earlier else ""

    def document(self) -> dict[str, Any]:
        jobs = {"plan": self._plan()}
        earlier = {"images": self._images, "cluster": self._cluster, "prepare": self._prepare}
        for name in self.earlier:
            jobs[name] = earlier[name](list(jobs) if name == "prepare" else ["plan"])
        jobs["test"] = self._test(needs=list(jobs))
        if self.has_cleanup:
            jobs["cleanup"] = self._cleanup(needs=list(jobs))
        jobs["gate"] = self._gate(needs=list(jobs))
        expressions = " ".join(re.findall(r"\$\{\{.*?}}", str(jobs)))
        secrets = re.findall(r"\bsecrets\.(\w+)", expressions)
        return {
            "name": f"muster {self.suite.name}",
            "on": triggers.events(self.suite, self.form, secrets),
            "permissions": {},
            "concurrency": triggers.concurrency(self.suite, self.form),
            "jobs": {name: Explained(job, _PURPOSES[name]) for name, job in jobs.items()},
        }

    def _job(self, name: str, needs: Sequence[str], when: str, minutes: int | str, **rest: Any) -> dict[str, Any]:
        head = {"name": name, "needs": needs, "if": when and Condition(expression(when)), "runs-on": self.suite.runs_on}
        return without_empty(head | {"container": self.suite.runner_container, "timeout-minutes": minutes} | rest)

    def _ready(self, needs: Sequence[str]) -> str:
        """Returns the `if` of a job that runs once the jobs that it `needs` have succeeded.

        GitHub skips a job after a skipped one, and `images` is skipped when the chosen cells use none.
        """
        # Had GitHub dropped the inputs, the cells would run with the defaults.
        planned = [_ANY_CELLS, _HAS_INPUTS if self.suite.inputs else ""]
        if "images" not in needs:
            return all_of(*planned)
        succeeded = {job: f"needs.{job}.result == 'success'" for job in needs}
        succeeded["images"] += " || needs.plan.outputs.images == '[]'"
        return all_of("!cancelled()", *planned, *succeeded.values())

    def _selection(self) -> dict[str, str]:
        inputs = expression("needs.plan.outputs.inputs") if self.suite.inputs else ""
        return {"suite": self.suite.slug, "inputs": inputs}

    def _plan(self) -> dict[str, Any]:
        inputs = {
            "suite": self.suite.slug,
            "form": expression("toJSON(inputs)"),
            "generated-for": "".join(f"{line}\n" for line in generated_for(self.suite, self.cells, self.runners)),
        }
        outputs = ["matrix", "cells", "count", "partial"]
        granted, marking = permissions(), []
        if self.suite.triggers.label:
            inputs["token"] = expression("github.token")
            outputs.append("repeats")
            marking.append(self._marker_step())
            # A caller would have to grant it too. Without it, only a public repository's runs can be listed.
            if not self.suite.triggers.workflow_call:
                granted["actions"] = Commented("read", "to repeat an earlier verdict when only a label changed")
        if self.suite.inputs:
            outputs.append("inputs")
        if "images" in self.earlier:
            outputs.append("images")
        check = {} if self.always_counts else {"check": self.check}
        job = self._job(
            "plan",
            [],
            self.admission,
            SHORT_MINUTES,
            permissions=granted,
            outputs=check | {name: expression(f"steps.plan.outputs.{name}") for name in outputs},
            steps=[
                # A pull request's changes are those between its merge commit and the first parent.
                checkout(self.plan_checkout | {"fetch-depth": None if self.suite.paths is None else 2}),
                step("Choose the cells", self.home.action("plan"), inputs, id="plan"),
                *marking,
            ],
        )
        if self.admission:
            job["if"] = Explained(job["if"], "Which runs are admitted. Of any other, no code is checked out or run.")
        return job

    def _marker_step(self) -> Step:
        upload = {
            "name": expression("steps.plan.outputs.marker"),
            "path": f"{expression('runner.temp')}/{MARKER_FILE}",
            "overwrite": True,
            "if-no-files-found": "error",
        }
        return step("Record which head and base are tested", pins.UPLOAD, upload, when="steps.plan.outputs.marker")

    def _images(self, needs: Sequence[str]) -> dict[str, Any]:
        granted, image = to_build(self.cells), expression("matrix.image")
        build = self._selection() | {"image": image, "out": _IMAGES}
        upload = {
            "name": self.image_artifacts + image,
            "path": _IMAGES,
            "overwrite": True,
            "if-no-files-found": "error",
        }
        return self._job(
            f"image {image}",
            needs,
            "needs.plan.outputs.images != '[]'",
            _minutes(plan_needs.BUILD_SECONDS),
            environment=self.suite.environment,
            permissions=permissions(granted),
            strategy={"fail-fast": False, "matrix": {"image": expression("fromJSON(needs.plan.outputs.images)")}},
            steps=[
                checkout(self.whole_checkout),
                step("Build and push", self.home.action("build-image"), build, access=granted),
                step("Upload the digest", pins.UPLOAD, upload),
            ],
        )

    def _cluster(self, needs: Sequence[str]) -> dict[str, Any]:
        granted = to_reach(self.cells)
        inputs = self._selection() | {"cells": _CELLS, "prepare": False}
        return self._job(
            "cluster",
            needs,
            _ANY_CELLS,
            _minutes(plan_needs.CLUSTER_SECONDS),
            environment=self.suite.environment,
            permissions=permissions(granted),
            steps=[
                checkout(self.plan_checkout),
                step("Bring up the cluster", self.home.action("cluster-up"), inputs, access=granted),
            ],
        )

    def _prepare(self, needs: Sequence[str]) -> dict[str, Any]:
        granted = to_prepare(self.cells)
        inputs = self._selection() | {"cells": _CELLS, "images": self.image_folder}
        return self._job(
            "prepare",
            needs,
            self._ready(needs),
            _minutes(plan_needs.CLUSTER_SECONDS + plan_needs.phase_seconds(self.cells, "prepare")),
            environment=self.suite.environment,
            permissions=permissions(granted),
            steps=[
                checkout(self.whole_checkout),
                *self.suite.steps_before,
                *self._download_digests(),
                step("Prepare the cluster", self.home.action("cluster-up"), inputs, access=granted),
            ],
        )

    def _download_digests(self) -> list[Step]:
        inputs = {"pattern": f"{self.image_artifacts}*", "merge-multiple": True, "path": _IMAGES}
        return [step("Download the images' digests", pins.DOWNLOAD, inputs)] if self.image_folder else []

    def _test(self, needs: Sequence[str]) -> dict[str, Any]:
        strategy = {
            "fail-fast": False,
            "max-parallel": lanes_at_once(self.suite, self.cells),
            "matrix": expression("fromJSON(needs.plan.outputs.matrix)"),
        }
        granted = permissions(self.to_run)
        # As in `plan`, a caller would have to grant it too.
        if self.sweeps_runner and not self.suite.triggers.workflow_call:
            granted["actions"] = Commented(
                "read", "to ask whether the run that left something on this runner has ended"
            )
        return self._job(
            f"test {_LANE}",
            needs,
            self._ready(needs),
            expression("matrix.job-minutes"),
            environment=self.suite.environment,
            **self.runners.job_keys(),
            permissions=granted,
            strategy=without_empty(strategy),
            steps=[
                checkout(self.whole_checkout),
                *self.suite.steps_before,
                *self._download_digests(),
                *self._lane_steps(),
                *self.suite.steps_after,
            ],
        )

    def _lane_steps(self) -> list[Step]:
        action = self.home.action
        lane = self._selection() | {"lane": _LANE, "cells": expression("matrix.cells") if self.suite.reuse else ""}
        artifact = self.artifacts + _LANE
        restore = step(
            "Restore the cells that have passed",
            pins.DOWNLOAD,
            {"pattern": artifact, "merge-multiple": True, "path": DEFAULT_RESULTS},
            when="github.run_attempt != '1'",
            more={"continue-on-error": True},
        )
        create = lane | {"images": self.image_folder, "keep": expression("inputs.keep"), "wait": False}
        timeout = {"timeout-minutes": expression("matrix.minutes")}
        upload = {"name": artifact, "path": DEFAULT_RESULTS, "overwrite": True, "if-no-files-found": "ignore"}
        # Neither `cleanup` nor the sweeper reaches a lane's own runner, so the lanes that land there do their work.
        sweep = step(
            "Remove what ended runs left on this runner",
            action("sweep"),
            {"clusters": LOCAL_CLUSTER.name},
            when=IS_POOL if len(self.on_own_runner) < len(self.cells) else "",
            more={"continue-on-error": True, "timeout-minutes": 5},
        )
        waits = expression(IS_POOL) if self.has_cleanup and self.on_own_runner else not self.has_cleanup
        merge = step("Merge coverage", action("extract-coverage"), {"partial": True}, when=expression("!cancelled()"))
        return [
            *([sweep] if self.sweeps_runner else []),
            *([restore] if self.suite.reuse else []),
            step("Request the nodes", action("create-pool"), create, access=self.to_run),
            step("Launch the job", action("launch-job"), access=self.to_run),
            step("Follow the job", action("stream-logs"), access=self.to_run, more=timeout),
            step(
                "Dismiss the nodes",
                action("delete-pool"),
                lane | {"wait": waits},
                when="always()",
                access=self.to_delete,
            ),
            *([merge] if any(cell.job.settings.coverage for cell in self.cells) else []),
            step("Upload the results", pins.UPLOAD, upload | {"include-hidden-files": True}, when="always()"),
        ]

    def _cleanup(self, needs: Sequence[str]) -> dict[str, Any]:
        delete = self.home.action("delete-pool")
        return self._job(
            "cleanup",
            needs,
            f"always() && {_ANY_CELLS}",
            delete_minutes(self.cells),
            environment=self.suite.cleanup_environment,
            permissions=permissions(self.to_delete),
            steps=[
                checkout(self.plan_checkout, when="always()"),
                step("Wait until all is gone", delete, self._selection(), when="always()", access=self.to_delete),
            ],
        )

    def _gate(self, needs: Sequence[str]) -> dict[str, Any]:
        # Unless it is admitted, none of a pull request's code runs.
        when = all_of("always()", "env.ADMITTED == 'true'" if self.admission else "")
        downloads = expression("runner.temp") + "/muster-lanes"
        said = {
            "count": "needs.plan.outputs.count",
            "repeats": "needs.plan.outputs.repeats" if self.suite.triggers.label else "",
            "has-inputs": _HAS_INPUTS if self.suite.inputs else "",
        }
        lines = [f"{name}={expression(value)}" for name, value in said.items() if value]
        lines.append(f"suite={self.suite.name}")
        if self.has_cleanup and self.on_own_runner:
            lines.append(f"beyond-cleanup={' '.join(self.on_own_runner)}")
        report = {
            "from": downloads,
            "cells": _CELLS,
            "plan": "".join(f"{line}\n" for line in lines),
            "partial": expression("needs.plan.outputs.partial"),
            "jobs": "".join(f"{job}={expression(f'needs.{job}.result')}\n" for job in needs),
        }
        merged = {
            "name": f"muster.{self.suite.slug}.report",
            "path": "".join(f"{DEFAULT_RESULTS}/{name}\n" for name in ("summary.md", "*.xml", "htmlcov")),
            "overwrite": True,
            "if-no-files-found": "ignore",
        }
        steps = [
            *([self._not_run_step()] if self.admission else []),
            checkout(self.plan_checkout, when=when),
            step(
                "Download the results", pins.DOWNLOAD, {"pattern": f"{self.artifacts}*", "path": downloads}, when=when
            ),
            step("Judge the run", self.home.action("report"), report, id="report", when=when),
            step("Upload the report", pins.UPLOAD, merged, when="always() && steps.report.outcome != 'skipped'"),
            *self._codecov(),
        ]
        not_run = literal(f"muster {self.suite.name} (not run)")
        name = self.check if self.always_counts else expression(f"{_CHECK} || {not_run}")
        env = {"ADMITTED": expression(f"{_CHECK} != ''")} if self.admission else None
        return self._job(name, needs, "always()", SHORT_MINUTES, permissions=permissions(), env=env, steps=steps)

    def _not_run_step(self) -> Step:
        why = Paragraph(forks.why_not_run(self.suite))
        when = "needs.plan.result == 'skipped'"
        return {"name": "Say why nothing ran", "if": when, "shell": "bash", "run": _NOT_RUN, "env": {"WHY": why}}

    def _codecov(self) -> list[Step]:
        if not (codecov := self.suite.codecov):
            return []
        inputs = {
            "files": expression("steps.report.outputs.coverage-xml"),
            "flags": ",".join(
                require_no_expression(flag, "a Codecov flag", self.suite.place) for flag in codecov.flags
            ),
            "token": expression(f"secrets.{codecov.token_secret}"),
            "disable_search": True,
            "fail_ci_if_error": False,
        }
        # A part of the matrix would look like a drop in coverage.
        when = expression("!cancelled() && steps.report.outputs.coverage-xml && needs.plan.outputs.partial == 'false'")
        never_fails = {"continue-on-error": True, "timeout-minutes": 5}
        return [step("Upload to Codecov", pins.CODECOV, inputs, when=when, more=never_fails)]


def generated_for(suite: Suite, cells: Sequence[Cell], runners: LaneRunners) -> list[str]:
    """Returns the lines by which the plan job tells that a workflow is no longer that of muster.yml."""
    # With `never` the label is not listed, since released workflows lack that line.
    label = f" with the label {suite.triggers.label!r}" if suite.triggers.label else ""
    admits = [] if suite.triggers.forks == "never" else [f"forks {suite.triggers.forks}{label}"]
    return [*inventory(cells), *runners.inventory(), *admits]


def check_size(suite: Suite, lanes: Sequence[Lane]) -> None:
    """Raises BadInput if the suite has more lanes than a matrix of GitHub's can hold."""
    if len(lanes) > MOST_LANES:
        message = (
            f"suite {suite.name} needs {len(lanes)} jobs, and GitHub starts no matrix of more than {MOST_LANES}; "
            "set `reuse: true` with a `max-parallel` to run several cells in each job, or split the suite"
        )
        raise BadInput(Problem(message, suite.place))


def _minutes(seconds: int) -> int:
    return math.ceil(seconds / 60) + SHORT_MINUTES
