import pytest

from tests.hosts.sites import PLATFORMS, Site


@pytest.fixture(params=PLATFORMS)
def site(request, hosts, repo):
    made = Site(request.param, hosts, repo)
    yield made
    repo.close()
