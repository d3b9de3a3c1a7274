import pytest

from tests.clouds.standins import Eks
from tests.pipelines.katib import Katib
from tests.pipelines.registry import Registry
from tests.support import sandbox
from tests.support.lab import PROGRAMS
from tests.support.tools import installed


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    if not sandbox.inside():
        pytest.skip("buildah runs only inside the sandbox, which needs root on Linux")
    installed(PROGRAMS / "installed")
    made = Registry(tmp_path_factory.mktemp("registry"))
    yield made
    made.close()


@pytest.fixture
def katib(repo, lab, cluster, registry, tmp_path):
    with Eks(tmp_path, cluster) as cloud:
        made = Katib(repo, cluster, cloud, registry)
        yield made
        repo.close()
        made.kubectl("delete", "namespace", made.namespace, "--wait=false", "--ignore-not-found")
