"""`prepare` and `teardown`, which every provider of Kubernetes clusters has among its keys."""

from __future__ import annotations

from muster.config.keys import VARIABLE, WORDS, Schema, duration, integer, listing, mapping, record, text

_TO_AWAIT: Schema = {
    **WORDS,
    "pattern": r"^(deployments|(deployment|statefulset|daemonset|job)/[a-z0-9]([a-z0-9.-]*[a-z0-9])?)$",
    "patternErrorMessage": "write `deployments`, or deployment/NAME, statefulset/NAME, daemonset/NAME or job/NAME",
}
_ANY_STEP: dict[str, Schema] = {
    "name": text("Shown in the log."),
    "run": text("A shell script, run in the repository's root on the runner, with KUBECONFIG set."),
    "env": mapping("Environment variables for `run`.", propertyNames=VARIABLE),
    "secrets": listing("Names of secrets for `run`. Their values come from the caller's environment.", VARIABLE),
    "namespace": text("The namespace to work in. Default: the cluster's."),
    "retries": integer("More tries after a failure, with growing pauses.", maximum=20, default=0),
    "timeout": duration("How long one try may take.", default="15m"),
}
_PREPARING: dict[str, Schema] = {
    "manifests": listing("Files or globs to apply, with the run's images in them.", minItems=1),
    "wait": listing("What must become ready: `deployments`, or such as `deployment/NAME`.", _TO_AWAIT, minItems=1),
    "outputs": listing("Files, folders or globs that the step makes. Every cell gets them in its checkout."),
}
_TEARING_DOWN: dict[str, Schema] = {"delete": listing("Files or globs of manifests to delete.", minItems=1)}

PREPARE_KEYS: dict[str, Schema] = {
    "prepare": listing(
        "Steps that run once per cluster and run, before any node is requested.",
        record("A step, with one of `run`, `manifests` and `wait`.", _ANY_STEP | _PREPARING),
    ),
    "teardown": listing(
        "Steps that run at the end of a run, whatever happened.",
        record("A step, with either `run` or `delete`.", _ANY_STEP | _TEARING_DOWN),
    ),
}
