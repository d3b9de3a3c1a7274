"""The schemas that editors use, which see a file as plain YAML 1.2."""

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from muster.config.editors import config_schema, job_schema

CONFIG, JOB = config_schema(), job_schema()


def faults(schema, text):
    return list(Draft7Validator(schema).iter_errors(YAML(typ="safe").load(text)))


def test_what_muster_takes_is_not_underlined():
    Draft7Validator.check_schema(JOB)
    config = """
        x-gpu: &gpu {gpus: "${{ matrix.gpus }}"}
        node-types: {t4: {<<: *gpu, cluster: ci, machine: g4dn.xlarge}}
        suites: {s: {on: {push: , schedule: nightly}, matrix: {python: 3.10, amp: [true]}}}
    """
    assert faults(CONFIG, config) == []
    assert faults(JOB, "python: 3.10\nnodes: ${{ matrix.n }}\nenv: {A: 1}\npackages: torch\ntimeout: 1h30m") == []


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (CONFIG, "suites: {s: {max_parallel: 2}}"),
        (CONFIG, "suites: {s: {}}\nclusters: {c: {provider: gke, region: us-east-2}}"),
        (JOB, "timeout: 90"),
        (JOB, "launcher: srun"),
        (JOB, "nodes: {min: 1}"),
    ],
)
def test_a_mistake_is_underlined(schema, text):
    assert faults(schema, text)
