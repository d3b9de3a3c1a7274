"""muster's own job files, the defaults under them, and their placeholders."""

import os
import subprocess

import pytest

from muster.agent.spec import Role
from muster.model.job import AgentJob, Checkout, Coverage, Nodes, Repository, RunnerScript, Settings
from tests.config.conftest import SHA


def test_every_key_reaches_the_job(project):
    job = project.job("""
        image: >
          i:1
        nodes: 3
        processes: 2
        launcher: plain
        python: 3.10
        packages: torch>=2
        index-url: https://example.com/simple
        pre: true
        setup: make
        pytest: tests -m "gpu and not slow"
        pytest-args: [-k, a b]
        allow-no-tests: true
        env: {A: 010, B: true, C: ""}
        secrets: {TOKEN: HF}
        checkout: {git: true, include: ./data/, repos: {url: u, path: other}}
        coverage: {source: pkg, fail-under: 80.5, branch: false}
        outputs: ./m/*.json
        expect: {files: {final.json: {equals: 1.10}}}
        pod: {spec: {priority: 3, affinity: null}}
        shared: true
        timeout: 1h
        start-timeout: 2m
        silence-timeout: 3m
        test-timeout: 4m
        grace: 0s
        keep: 5m
        infra-retries: 0
        test-retries: 2
    """).only_job()
    role = Role(3, pytest=[["tests", "-m", "gpu and not slow", "-k", "a b"]])
    assert (job.workload, job.nodes) == (AgentJob((role,), "i:1", "plain", 2), Nodes(3, 3))
    assert job.settings == Settings(
        python="3.10",
        packages=("torch>=2",),
        index_url="https://example.com/simple",
        pre=True,
        setup="make",
        allow_no_tests=True,
        env={"A": "010", "B": "true", "C": ""},
        secrets={"TOKEN": "HF"},
        checkout=Checkout(git=True, include=("data",), repos=(Repository("u", "other"),)),
        coverage=Coverage(("pkg",), branch=False, fail_under=80.5),
        outputs=("m/*.json", "final.json"),
        expect={"files": {"final.json": {"equals": "1.10"}}},
        options={"pod": {"spec": {"priority": 3, "affinity": None}}},
        shared={},
        timeout=3600,
        start_timeout=120,
        silence_timeout=180,
        test_timeout=240,
        grace=0,
        keep=300,
        infra_retries=0,
        test_retries=2,
    )


def test_a_job_file_wins_over_the_defaults_and_adds_to_their_mappings(project):
    defaults = "{pytest: t, test-timeout: 1m, timeout: 5m, env: {A: a, B: a}, secrets: [S], coverage: {source: p}}"
    job = project.job("runner: ./x\nenv: {B: b}\nsecrets: {T: U}\ncoverage: {branch: true}", defaults).only_job()
    assert job.workload == RunnerScript("./x")
    assert (job.settings.env, job.settings.secrets) == ({"A": "a", "B": "b"}, {"S": "S", "T": "U"})
    assert (job.settings.timeout, job.settings.coverage) == (300, Coverage(("p",), branch=True))


def test_an_elastic_job_restarts_three_times(project):
    job = project.job("nodes: {min: 2, max: 4}\nrun: x ${{ muster.nodes }}\ncoverage: false").only_job()
    assert job.nodes == Nodes(2, 4, elastic=True)
    assert job.workload == AgentJob((Role(4, script="x 4"),), restarts=3)
    assert job.settings.coverage is None


def test_a_list_of_tests(project):
    listed = """
        # slow ones
        t.py::a  # why

        .\\sub\\t.py::b[x y-[1]]
           "t.py::c[a # b\\n]"   # the first # is part of the id
    """
    job = project.job("pytest-each: ./list.txt\npytest-args: -x", files={"list.txt": listed}).only_job()
    launches = [["t.py::a", "-x"], ["sub/t.py::b[x y-[1]]", "-x"], ["t.py::c[a # b\\n]", "-x"]]
    assert job.workload.roles[0].pytest == launches

    job = project.job("pytest-each: [t/*.py, u.py::a]", files={"t/a.py": "", "t/b.py": ""}).only_job()
    assert job.workload.roles[0].pytest == [["t/a.py"], ["t/b.py"], ["u.py::a"]]

    job = project.job("pytest-each: list.txt", files={"list.txt": "t/*.py\nt/aa.py::x"}).only_job()
    assert job.workload.roles[0].pytest == [["t/a.py"], ["t/b.py"], ["t/aa.py::x"]]
    assert job.notes == ("list.txt:2: there is no t/aa.py in the checkout; did you mean `t/a.py`?",)

    job = project.job("pytest: -x t/*.py --ignore-glob *b.py").only_job()
    assert job.workload.roles[0].pytest == [["-x", "t/a.py", "t/b.py", "--ignore-glob", "*b.py"]]

    project.job("pytest-each: list.txt", files={"list.txt": "a.py\npytest b.py\na.py\n"})
    assert [each[:30] for each in project.mistakes()] == [
        "list.txt:2: is not a test; lis",
        "list.txt:3: is already listed ",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodes: 2", "1: has nothing to run"),
        ("pytets: a", "1: pytets: unknown key; did you mean `pytest`?"),
        ("command: a", "1: command: unknown key; did you mean `run`?"),
        ("run: a\ngpus: 8", "2: gpus: unknown key; it belongs in muster.yml, in one of the `node-types`"),
        ("run: a\ntype: pytorch", "2: type: unknown key"),
        ("run: [a, b]", "1: run: must be text, not a list; write a script's lines after `|`"),
        ("run:\n  python a.py\n  python b.py", "1: run: YAML would join these lines into one command"),
        ("run: python a.py \\\n  --fast", "1: run: YAML would join these lines into one command"),
        ("run: A=1 torchrun a.py", "1: run: each rank would start `torchrun` again"),
        ("run: a\npackages: torch numpy", "2: packages: must be one requirement"),
        ("run: a ${ matrix.torch }", "1: run: `${ matrix.torch` does not make a placeholder"),
        ("run: a ${{ matrx.torch }}", "does not make a placeholder; write ${{ matrix.torch }}"),
        ("run: a\npytest: b", "2: pytest: cannot stand beside `run`"),
        ("run: a\nnodes: 0", "2: nodes: must be at least 1, not `0`"),
        ("run: a\nnodes: 2-4", "2: nodes: must be a whole number or a mapping"),
        ("run: a\nnodes: {min: 3, max: 2}", "2: nodes: `min` must not be above `max`"),
        ("run: a\nnodes: {min: 1, max: 2}\nlauncher: plain", "3: launcher: an elastic job needs `launcher: torchrun`"),
        ("pytest: a\nnodes: {min: 1, max: 2}", "2: nodes: pytest needs the same ranks"),
        ("run: a\nrestarts: 1", "2: restarts: only an elastic job restarts"),
        ("run: a\ntest-timeout: 1m", "2: test-timeout: applies to `pytest` and `pytest-each`"),
        ("run: a\ntimeout: 0s", "2: timeout: must be longer than 0s"),
        ("run: a\nenv: {A-B: c}", "2: env.A-B: `A-B` will not do"),
        ("run: a\nenv: {A: c}\nsecrets: A", "2: env.A: is also in `secrets`"),
        ("run: a\noutputs: [x, /tmp/y]", "2: outputs[1]: `/tmp/y` is outside the repository"),
        ("run: a\nset: {a: b}", "2: set: applies only to another system's job file"),
        ("run: a\nexpect: {logs: {matches: '('}}", "2: expect.logs.matches: not a regular expression"),
        ("pytest: -k 'a", "1: pytest: cannot be split into arguments: no closing quotation"),
        ("pytest: python -m pytest t", "1: pytest: holds only pytest's arguments"),
        ("pytest-each: [gone/*.py]", "1: pytest-each[0]: no file matches `gone/*.py`"),
        ("pytest: gone/*.py", "1: pytest: no file matches `gone/*.py`"),
        ("pytest-each: gone.txt", "1: pytest-each: no file matches `gone.txt`"),
        ("run: ${{ matrix.tocrh }}", "1: run: ${{ matrix.tocrh }}: matrix has no `tocrh` here; did you mean `torch`?"),
        ("run: a\nnodes: ${{ muster.node }}", "2: nodes: ${{ muster.node }}: muster has no `node` here; did you mean"),
        ("run: ${{ matrix.torch || 'x' }}", "it has no operators"),
        ("run: a ${{ matrix.o }}", "is an object; name one of its keys, as in ${{ matrix.o.k }}"),
        (
            "run: a\nnodes: ${{ matrix.o.k }}",
            "2: nodes: must be a whole number or a mapping of keys to values, not `v`",
        ),
    ],
)
def test_a_mistake_in_a_job_is_said_once_for_all_its_cells(project, text, said):
    (mistake,) = project.job(text, matrix="torch: [1, 2], o: {k: v}").mistakes()
    assert mistake.startswith("job.yml:") and said in mistake


def test_all_of_a_jobs_mistakes_come_at_once(project):
    project.job("""
        nodse: 2
        pytest-each: gone.txt
        timeout: 0s
        outputs: [/a, /b]
        image: ${{ matrix.image }}
        checkout: {include: ../c}
    """)
    places = ["1: nodse", "2: pytest-each", "3: timeout", "4: outputs[0]", "4: outputs[1]", "5: image", "6: checkout"]
    for mistake, place in zip(project.mistakes(), places, strict=True):
        assert mistake.startswith(f"job.yml:{place}")


def test_what_only_looks_like_a_mistake(project):
    text = """
        launcher: none
        run: torchrun a.py
          --fast
        setup: python -c "print(f'{matrix.torch}')" ${other.torch}
        packages: ["torch >= 2, < 3", "a[b] ; os_name == 'posix'", c @ https://example.com/c.whl]
    """
    job = project.job(text, matrix="torch: 1").only_job()
    assert (job.workload.roles[0].script, len(job.settings.packages)) == ("torchrun a.py --fast", 3)


def test_only_a_cluster_needs_an_image(project):
    project.job("run: x\nprocesses: ${{ muster.gpus }}", matrix="node-type: a100")
    assert project.mistakes() == ["job.yml: needs an `image` to run on node type a100, whose nodes are containers"]
    (cell,) = project.cells(local=True, keep=60)
    assert (cell.cluster.provider, cell.node_type.name, cell.matrix["node-type"]) == ("local", "local", "a100")
    assert (cell.rehearsed, cell.job.workload.processes, cell.job.settings.keep) == (True, None, 60)


def test_placeholders(project):
    config = """
        clusters:
          c: {provider: eks, name: "ci-${{ matrix.k8s | slug }}", region: r, namespace: ns}
        node-types:
          n: {cluster: c, machine: "${{ matrix.hw.machines }}", gpus: "${{ matrix.hw.gpus }}"}
        suites:
          s:
            matrix:
              k8s: [1.30]
              hw: [{name: big, machines: [a, b], gpus: 4, env: {X: "null"}}]
              node-type: [n]
              mode: [short, long]
              include: [{mode: long, limit: 2h}]
            inputs: {tag: {default: v1}}
            defaults:
              image: i:${{ muster.inputs.tag }}
              env: ${{ matrix.hw.env }}
              timeout: ${{ matrix.limit }}
              setup: ${{matrix.k8s}} ${{ muster.gpus }} ${{ muster.namespace }} [${{ matrix.limit }}] ${{ inputs.x }}
              run: ${{ muster.sha }} ${{ muster.short-sha }} ${{ muster.run }} ${{ muster.cell }}
    """
    short, long = project.write({"muster.yml": config}).cells()
    assert (short.cluster.options["name"], short.node_type.machines, short.node_type.gpus) == ("ci-1-30", ("a", "b"), 4)
    assert (short.job.workload.image, short.job.settings.env) == ("i:v1", {"X": "null"})
    assert short.job.settings.setup == "1.30 4 ns [] ${{ inputs.x }}"
    assert short.job.workload.roles[0].script == f"{SHA} 0123456 42 s_k8s1.30_big_n_short"
    assert (short.job.settings.timeout, long.job.settings.timeout) == (1800, 7200)


def test_an_expression_that_only_github_knows_gets_a_note(project):
    job = project.job("run: x\nenv:\n  TOKEN: ${{ secrets.TOKEN }}").only_job()
    assert job.settings.env == {"TOKEN": "${{ secrets.TOKEN }}"}
    assert job.notes == ("job.yml:3: env.TOKEN: ${{ secrets.TOKEN }} stays as it is; list the name under `secrets`",)


ODD_TEXTS = ["a  b", "$(touch x); `touch x`", 'it\'s "so" \\', "${{ muster.sha }}", "*", "1\nEND\ntouch x"]


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_an_input_stays_text_in_commands(project, text):
    suite = """
        inputs: {my-note: }
        matrix: {args: [-a -b]}
        defaults:
          setup: |
            # it's a comment
            printf '<%s>' ${{ muster.inputs.my-note }} "a ${{ muster.inputs.my-note }}" 'b ${{ muster.inputs.my-note }}'
            cat > /dev/null <<END
            ${{ muster.inputs.my-note }}
            END
          pytest: ${{ matrix.args }} -k ${{ muster.inputs.my-note }} -m "not ${{ muster.inputs.my-note }}"
    """
    job = project.suite(suite).only_job(inputs={"my-note": text})
    env = {**os.environ, **job.settings.env}
    done = subprocess.run(["sh", "-ec", job.settings.setup], cwd=project.root, env=env, capture_output=True, text=True)
    assert done.stdout == f"<{text}><a {text}><b {text}>"
    assert not (project.root / "x").exists()
    assert job.workload.roles[0].pytest == [["-a", "-b", "-k", text, "-m", f"not {text}"]]


MANIFEST = """
    apiVersion: batch/v1
    kind: Job
    metadata: {name: j}
    spec:
      template:
        spec:
          containers:
            - name: main
              image: i:TAG
              command: [sh, -c, "echo ${{ muster.inputs.b }}"]
              env: [{name: C, value: "${{ muster.inputs.c }}"}]
"""


def test_an_input_is_refused_where_another_system_could_run_it(project):
    suite = """
        inputs: {a: {default: x}, b: {default: x}, c: {default: x}}
        matrix: {job: job.yml, node-type: a100}
        defaults: {replace: {TAG: "${{ muster.inputs.a }}"}}
    """
    project.suite(suite, {"job.yml": MANIFEST})
    assert "'a; b'" in repr(project.only_job(inputs={"c": "a; b"}).workload)
    for name, place in {"a": "muster.yml:5: suites.s.defaults.replace.TAG", "b": "job.yml:10"}.items():
        (mistake,) = project.mistakes(inputs={name: "a; b"})
        assert mistake.startswith(f"{place}: ${{{{ muster.inputs.{name} }}}} could be read as code")
