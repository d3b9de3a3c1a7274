"""`muster images build`, with a real buildah and a real registry."""

import json
import re

import pytest

from tests.pipelines.registry import BASE, CREDENTIALS


def project(repo, address, build, **matrix):
    images = {"registry": address, "credentials": CREDENTIALS, "build": {"app": build}}
    defaults = {"image": "${{ muster.images.app }}", "run": "true"}
    config = {
        "clusters": {"c": {"provider": "kubernetes"}},
        "node-types": {"n": {"cluster": "c"}},
        "images": images,
        "suites": {"s": {"matrix": {"node-type": "n", **matrix}, "defaults": defaults}},
    }
    return repo.write({"muster.yml": config}).git("rev-parse", "HEAD")


@pytest.mark.cluster
def test_buildah_pushes_each_variant_and_reuses_layers_from_the_registry(repo, registry, tmp_path):
    repo.env |= registry.env | {"TOKEN": "a-build-secret"}
    script = "echo torch=$TORCH $(/busybox cat /run/secrets/token)"
    dockerfile = f"""
        FROM {BASE}
        RUN ["/busybox", "touch", "/common"]
        ARG TORCH
        RUN --mount=type=secret,id=token ["/busybox", "sh", "-c", "{script}"]
    """
    repo.write({"docker/Dockerfile": dockerfile})
    build = {"context": "docker", "args": {"TORCH": "${{ matrix.torch }}"}, "secrets": {"token": "TOKEN"}}
    commit = project(repo, f"{registry.host}/variants", build, torch=["2.8", "2.9"])

    first = repo.muster("images", "build", "--out", tmp_path / "records")
    for torch in ("2.8", "2.9"):
        variant = torch.replace(".", "-")
        image = f"{registry.host}/variants/app@{registry.digest('variants/app', f'{commit}-{variant}')}"
        assert f"\n[app.{variant}] torch={torch} ***\n" in first.stdout
        assert f"\napp.{variant} {image}\n" in first.stdout
        assert json.loads((tmp_path / f"records/app.{variant}.json").read_text())["image"] == image

    # Another runner has none of the layers, and still does not run the step. A changed file is not the commit's.
    with open(repo.root / "docker/Dockerfile", "a") as file:
        file.write("ENV CHANGED=1\n")
    second = repo.muster("images", "build", "--image", "app.2-8", env={"BUILDAH_STORE": tmp_path / "store"})
    # Which variant's later layers the cache holds is a race, since buildah gives their ARG step one key.
    assert re.search(r'"/common"\]\n.*Cache pulled from remote', second.stdout) and "app.2-9" not in second.output
    assert registry.digest("variants/app", f"{commit}-2-8-dirty") in second.stdout
    assert registry.digest("variants/app", f"{commit}-2-8") in first.stdout


@pytest.mark.cluster
def test_a_failed_build_is_the_codes_fault_and_a_refused_push_is_not(repo, registry):
    repo.env |= registry.env
    repo.write({"Dockerfile": f'FROM {BASE}\nRUN ["/busybox", "sh", "-c", "echo no compiler; exit 7"]\n'})
    project(repo, f"{registry.host}/failing", {})
    failed = repo.muster("images", "build", code=1)
    assert re.search(r"the build of image app exited with 7\n(.*\n)*  no compiler", failed.stderr)

    repo.write({"Dockerfile": "FROM scratch\nCOPY Dockerfile /\n"})
    refused = repo.muster("images", "build", env={"REGISTRY_PASSWORD": "wrong-password"}, code=3)
    assert "cannot push" in refused.stderr

    missing = repo.muster("images", "build", env={"REGISTRY_PASSWORD": None}, code=2)
    assert "needs the secret REGISTRY_PASSWORD" in missing.stderr
