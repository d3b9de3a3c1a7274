import pytest

from tests.clouds.standins import Eks
from tests.pipelines.katib import Katib


@pytest.fixture
def katib(repo, lab, cluster, registry, tmp_path):
    with Eks(tmp_path, cluster) as cloud:
        made = Katib(repo, cluster, cloud, registry)
        yield made
        repo.close()
        made.kubectl("delete", "namespace", made.namespace, "--wait=false", "--ignore-not-found")
