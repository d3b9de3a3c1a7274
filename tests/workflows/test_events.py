"""Which runs get nodes, which may set the required check, and which replace each other, by GitHub's own evaluator."""

import re

import pytest

from tests.support.act import GITHUB_REPOSITORY, pull_request
from tests.workflows.helpers import config, evaluate, generate

LABEL = "it's gpu"
FULL, PARTIAL, NOT_RUN = "muster s", "muster s (partial)", "muster s (not run)"
FORM = {"lr": "(all)", "image": "stock", "keep": ""}
OWN_GROUP, BRANCH_GROUP, PULL_GROUP = "99", "refs/heads/main", "7"
OTHER_LABEL = pull_request(labels=[LABEL, "x"], action="labeled", label="x")


def closed(payload):
    return payload | {"pull_request": payload["pull_request"] | {"state": "closed", "merged": True}}


# (event, payload, inputs): (whether `plan` runs, the gate's name, the concurrency group)
EVENTS = [
    (("push", {}, {}), (True, FULL, BRANCH_GROUP)),
    (("schedule", {}, {}), (True, FULL, OWN_GROUP)),
    (("merge_group", {}, {}), (True, FULL, OWN_GROUP)),
    (("workflow_dispatch", {}, FORM), (True, FULL, OWN_GROUP)),
    (("workflow_dispatch", {}, FORM | {"keep": "1h"}), (True, FULL, OWN_GROUP)),
    (("workflow_dispatch", {}, FORM | {"lr": "0"}), (True, PARTIAL, OWN_GROUP)),
    (("workflow_dispatch", {}, FORM | {"image": "mine"}), (True, PARTIAL, OWN_GROUP)),
    (("pull_request", pull_request(labels=[LABEL]), {}), (True, FULL, PULL_GROUP)),
    (("pull_request", pull_request(labels=[LABEL], action="labeled", label=LABEL), {}), (True, FULL, PULL_GROUP)),
    (("pull_request", OTHER_LABEL, {}), (True, FULL, PULL_GROUP)),
    (("pull_request", closed(OTHER_LABEL), {}), (False, NOT_RUN, OWN_GROUP)),
    (("pull_request", pull_request(labels=["x"], action="labeled", label="x"), {}), (False, NOT_RUN, OWN_GROUP)),
    (("pull_request", pull_request(labels=["x"]), {}), (False, NOT_RUN, OWN_GROUP)),
    (("pull_request", pull_request(labels=[LABEL], fork=True), {}), (False, NOT_RUN, OWN_GROUP)),
]
CALLS = [
    (("pull_request_target", pull_request(labels=[LABEL]), FORM), (False, NOT_RUN, OWN_GROUP)),
    (("pull_request_target", closed(pull_request(labels=[LABEL])), FORM), (True, FULL, PULL_GROUP)),
    (("pull_request_target", pull_request(labels=[LABEL], fork=True), FORM), (False, NOT_RUN, OWN_GROUP)),
    (("pull_request", pull_request(labels=[LABEL]), FORM | {"lr": "1"}), (True, PARTIAL, OWN_GROUP)),
    (("push", {}, FORM | {"lr": "1"}), (True, PARTIAL, OWN_GROUP)),
]


@pytest.mark.parametrize("called", [False, True])
def test_only_a_whole_run_counts_or_replaces_another(repo, called):
    on = {"push": {}, "pull_request": {"label": LABEL}} | ({"workflow_call": {}} if called else {})
    workflow = generate(repo, config(on=on, matrix={"lr": ["0", "1"]}, inputs={"image": {"default": "stock"}}))
    assert workflow["on"]["pull_request"]["types"] == ["opened", "synchronize", "reopened", "labeled"]
    assert_decisions(repo, workflow, EVENTS + (CALLS if called else []))


def assert_decisions(repo, workflow, cases):
    jobs, concurrency = workflow["jobs"], workflow["concurrency"]
    admitted = [jobs["plan"].get("if"), jobs["gate"].get("env", {}).get("ADMITTED")]
    fields = [*(each or "${{ true }}" for each in admitted), jobs["gate"]["name"], *concurrency.values()]
    sources = [re.findall(r"\$\{\{ (.*?) }}", field)[-1] for field in fields]
    # GitHub counts a skipped job as a success.
    assert jobs["gate"]["if"] == "${{ always() }}"

    github = {"repository": GITHUB_REPOSITORY, "ref": BRANCH_GROUP, "run_id": OWN_GROUP}
    asked = [
        (source, {"github": github | {"event_name": name, "event": payload}, "inputs": inputs})
        for (name, payload, inputs), _ in cases
        for source in sources
    ]
    answers = iter(evaluate(repo, asked))
    for event, (planned, name, group) in cases:
        is_other_label = event[1].get("label") == {"name": "x"} and "types" in (workflow["on"]["pull_request"] or {})
        cancels = "pull_request" in event[1] and not is_other_label
        expected = [str(planned).lower(), str(planned).lower(), name, group, str(cancels).lower()]
        assert [next(answers) for _ in sources] == expected, event


LABELLING = pull_request(fork=True, labels=[LABEL], action="labeled", label=LABEL)
DELETED_FORK = pull_request(fork=True, labels=[LABEL])
DELETED_FORK["pull_request"]["head"]["repo"] = None
# The label is on, but nobody has vouched for this commit.
UNVOUCHED = [
    *(pull_request(fork=True, labels=[LABEL], action=each) for each in ("opened", "synchronize", "reopened")),
    pull_request(fork=True, labels=[LABEL, "x"], action="labeled", label="x"),
    pull_request(fork=True, labels=[LABEL], action="unlabeled", label=LABEL),
    closed(LABELLING),
    DELETED_FORK,
]


@pytest.mark.parametrize(
    ("forks", "label", "admitted"),
    [
        ("never", LABEL, []),
        ("reviewed", LABEL, []),
        ("reviewed", None, []),
        ("run", LABEL, [LABELLING]),
        ("run", None, [LABELLING, *UNVOUCHED]),
    ],
)
def test_which_events_admit_a_fork(repo, forks, label, admitted):
    on = {"pull_request": {"forks": forks} | ({"label": label} if label else {})}
    workflow = generate(repo, config(on=on, matrix={"lr": ["0", "1"]}, inputs={"image": {"default": "stock"}}))
    of_forks = [
        (("pull_request", each, {}), (True, FULL, PULL_GROUP) if each in admitted else (False, NOT_RUN, OWN_GROUP))
        for each in [LABELLING, *UNVOUCHED]
    ]
    others = [each for each in EVENTS if label or each[0][0] != "pull_request"]
    assert_decisions(repo, workflow, of_forks + others)


QUEUE = "gh-readonly-queue/**"


@pytest.mark.parametrize(
    ("written", "generated"),
    [
        ({}, {"branches-ignore": [QUEUE], "tags": ["**"]}),
        ({"branches": ["main"]}, {"branches": ["main"]}),
        ({"branches": ["**"]}, {"branches": ["**", f"!{QUEUE}"]}),
        ({"branches-ignore": ["wip"]}, {"branches-ignore": ["wip", QUEUE]}),
        ({"tags": ["v*"]}, {"tags": ["v*"]}),
    ],
)
def test_the_merge_queues_own_push_starts_no_second_run(repo, written, generated):
    assert generate(repo, config(on={"push": written, "merge_group": {}}))["on"]["push"] == generated
    assert generate(repo, config(on={"push": written}))["on"]["push"] == (written or None)
