import pytest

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
