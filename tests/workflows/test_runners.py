"""Lanes on their node types' own runners."""

import json
import re

import pytest

from muster.core.errors import BadInput
from tests.support import lint
from tests.support.act import REPOSITORY_ID, Act, pull_request
from tests.workflows.helpers import CLOUD, JOB, config, evaluate, generate, secrets_of, step
from tests.workflows.rest_api import TOKEN, RestApi


def boxes(**node_types):
    """The cloud's node types, and these on `local`."""
    local = {name: {"cluster": "local", **keys} for name, keys in node_types.items()}
    return CLOUD | {"node-types": CLOUD["node-types"] | local}


def plan(repo, workflow, code=0, **inputs):
    """Runs the plan step, and returns the matrix's entries, or what it printed if it is to fail."""
    env = {
        "MUSTER_INPUT_GENERATED_FOR": step(workflow["jobs"]["plan"], "plan")["with"]["generated-for"],
        "MUSTER_INPUT_FORM": json.dumps(inputs),
        "GITHUB_OUTPUT": repo.temp / "outputs",
    }
    done = repo.action("plan", code=code, env=env)
    if code:
        return done.output
    return json.loads(re.findall(r"matrix<<\w+\n(.*)", (repo.temp / "outputs").read_text())[-1])["include"]


def for_each_lane(repo, field, entries, **inputs):
    """Returns the value that GitHub gives the workflow's field in each of the matrix's jobs."""
    source = field.removeprefix("${{").removesuffix("}}")
    context = {"github": {"run_id": "99"}, "vars": {"BOXES": '["a", "b"]', "ODD": 'a"b'}, "inputs": inputs}
    asked = [(f"toJSON({source})", context | {"matrix": entry}) for entry in entries]
    return [json.loads(each) for each in evaluate(repo, asked)]


# What a node type has, and what its lane's job gets.
RUNNERS = [
    ("it's {0}", "it's {0}"),
    (["self-hosted", "${{ matrix.gpu }}"], ["self-hosted", "rocm"]),
    ({"group": "gpus", "labels": "h100"}, {"group": "gpus", "labels": ["h100"]}),
    ("run=${{ github.run_id }}/{it's}", "run=99/{it's}"),
    ("${{ fromJSON(vars.BOXES) }}", ["a", "b"]),
    ({"group": "${{ vars.ODD }}", "labels": ["r-${{ muster.run }}"]}, {"group": 'a"b', "labels": ["r-99"]}),
    ("${{ muster.inputs.size }}-${{ muster.inputs.zone }}", "large-east"),
]


def test_only_a_lanes_own_job_goes_to_its_runner(repo):
    own = {f"box{number}": {"runs-on": written} for number, (written, _) in enumerate(RUNNERS)}
    inputs = {"size": {"default": "small"}, "zone": {"default": "east"}}
    matrix = {"node-type": [*own, "local", "t4"], "gpu": ["rocm"]}
    small = ["self-hosted", "linux"]
    workflow = generate(repo, config(boxes(**own), matrix=matrix, inputs=inputs, **{"runs-on": small}))
    jobs = workflow["jobs"] | generate(repo, name="sweep")["jobs"]
    test, entries = jobs.pop("test"), plan(repo, workflow, size="large")

    assert for_each_lane(repo, test["runs-on"], entries, size="large") == [*(each for _, each in RUNNERS), small, small]
    assert [job["runs-on"] for job in jobs.values()] == [small] * 4
    on_a_box = [True] * len(own) + [False, False]
    assert for_each_lane(repo, step(test, "delete-pool")["with"]["wait"], entries) == on_a_box
    assert for_each_lane(repo, step(test, "sweep")["if"], entries) == on_a_box
    beyond = " ".join(entry["cells"] for entry in entries[: len(own)])
    assert f"beyond-cleanup={beyond}\n" in step(jobs["gate"], "report")["with"]["plan"]
    assert lint.findings(repo.root) == ""


def test_reuse_keeps_runners_apart_and_gives_each_lane_time_for_its_cells(repo):
    matrix = {"node-type": ["box"], "gpu": ["cuda", "rocm"], "n": ["1", "2"], "exclude": [{"gpu": "rocm", "n": "2"}]}
    workflow = generate(repo, config(boxes(box={"runs-on": "${{ matrix.gpu }}"}), matrix=matrix, reuse=True))
    entries = two, one = plan(repo, workflow)
    assert for_each_lane(repo, workflow["jobs"]["test"]["runs-on"], entries) == ["cuda", "rocm"]
    assert [len(each["cells"].split()) for each in entries] == [2, 1]
    assert two["job-minutes"] > two["minutes"] > 1.9 * one["minutes"]


def test_a_change_to_the_config_alone_reaches_no_other_runner(repo):
    workflow = generate(repo, config(boxes(box={"runs-on": "gpu"}), matrix={"node-type": ["box"]}))
    assert workflow["jobs"]["test"]["runs-on"] == "gpu"
    assert list(workflow["jobs"]) == ["plan", "test", "gate"]
    repo.write({"muster.yml": config(boxes(box={"runs-on": "deploy"}), matrix={"node-type": ["box"]})})
    assert "stale (it lacks runner box-" in plan(repo, workflow, code=2)


def test_a_lane_that_starts_containers_is_in_no_runner_container(repo):
    top = boxes(a={"runs-on": "a", "container": True}, b={"runs-on": "b"}, c={"container": True})
    suite = {"runner-container": "python:3.12"}
    workflow = generate(repo, config(top, matrix={"node-type": ["a", "b", "local"]}, **suite))
    containers = for_each_lane(repo, workflow["jobs"]["test"]["container"], plan(repo, workflow))
    assert containers == ["", "python:3.12", "python:3.12"]

    jobs = generate(repo, config(top, matrix={"node-type": ["a"]}, **suite))["jobs"]
    assert [job.get("container") for job in jobs.values()] == ["python:3.12", None, "python:3.12"]
    with pytest.raises(BadInput, match=r"runner-container: node type c starts containers.* give that node type a"):
        generate(repo, config(top, matrix={"node-type": ["c"]}, **suite))


@pytest.mark.parametrize(
    ("login", "secrets", "packages"),
    [({}, {"GITHUB_TOKEN"}, "read"), ({"credentials": {"username": "USER", "password": "KEY"}}, {"USER", "KEY"}, None)],
)
def test_a_box_can_pull_an_image_that_a_small_runner_built(repo, login, secrets, packages):
    repo.write({"Dockerfile": "FROM scratch\n"})
    top = boxes(box={"runs-on": "gpu", "container": True})
    top |= {"images": {"registry": "ghcr.io/example", "build": {"app": {}}, **login}}
    job = JOB | {"image": "${{ muster.images.app }}"}
    jobs = generate(repo, config(top, matrix={"node-type": ["box"]}, defaults=job))["jobs"]
    assert jobs["images"]["runs-on"] == "ubuntu-24.04"
    assert jobs["test"]["permissions"].get("packages") == packages
    assert all(secrets_of(step(jobs["test"], each)) == secrets for each in ("create-pool", "launch-job", "stream-logs"))


@pytest.mark.cluster
def test_a_forks_labelled_commit_runs_on_two_kinds_of_box(repo):
    """act gives all jobs of a matrix the runner of any one of them, so it cannot show which lane went where."""
    top = boxes(cuda={"runs-on": {"group": "nvidia", "labels": ["h100"]}}, rocm={"runs-on": ["amd", "mi300"]})
    on = {"pull_request": {"forks": "run", "label": "gpu"}}
    generate(repo, config(top, on=on, matrix={"node-type": ["cuda", "rocm"]}))
    payload = pull_request(fork=True, labels=["gpu"], action="labeled", label="gpu")

    run = Act(repo, runners=["h100", "mi300"]).run("muster-s.yml", "pull_request", payload=payload)

    assert run.outcomes() == {"plan": ["success"], "test": ["success"] * 2, "gate": ["success"]}
    assert run.job("gate").name == "muster s"
    assert [result["cleanup"] for result in run.results().values()] == ["deleted"] * 2


@pytest.mark.cluster
def test_a_lane_first_removes_what_a_run_that_has_ended_left_on_its_runner(repo):
    job = JOB | {"run": "echo started; ${{ muster.inputs.then }}"}
    suite = {"matrix": {"node-type": ["box"]}, "inputs": {"then": {"default": "true"}}, "defaults": job}
    generate(repo, config(boxes(box={"runs-on": "gpu"}), **suite))
    for run in ("100", "101"):
        env = {"GITHUB_REPOSITORY_ID": REPOSITORY_ID, "GITHUB_RUN_ID": run}
        repo.muster("pool", "create", "--input=then=sleep 600", f"--out={repo.temp / run}", env=env)
        repo.muster("job", "launch", env=env)

    with RestApi() as api:
        api.add_run([], "")
        api.add_run([], "", status="in_progress")
        act = Act(repo, secrets={"GITHUB_TOKEN": TOKEN}, env={"GITHUB_API_URL": api.url})
        log = act.run("muster-s.yml", job="test").job("test").log

    assert re.findall(r"deleted local job .*: attempt 1 of run (\d+) is over", log) == ["100"]
    assert "101" in repo.muster("pool", "list", f"--repo={REPOSITORY_ID}").stdout
    repo.muster("pool", "delete", "--run=101", f"--repo={REPOSITORY_ID}")


@pytest.mark.parametrize("runs_on", ["windows-latest", ["self-hosted", "Windows"], {"labels": ["windows-2025"]}])
def test_a_windows_runner_is_refused_for_a_node_type_and_warned_of_for_a_suite(repo, capfd, runs_on):
    with pytest.raises(BadInput, match=r"node-types\.box\.runs-on: .* is a Windows runner"):
        generate(repo, config(boxes(box={"runs-on": runs_on}), matrix={"node-type": ["box"]}))
    generate(repo, config(**{"runs-on": runs_on}))
    assert "is a Windows runner" in capfd.readouterr().err
