import pytest

from tests.hosts.sites import Site


class BatchSite(Site):
    def write_script(self, directives, body, files=None, suite=None, **defaults):
        """Makes the job a batch script with these options. The defaults' keys have `_` for `-`."""
        keys = {"coverage": False, "infra-retries": 0} | {
            name.replace("_", "-"): each for name, each in defaults.items()
        }
        config = self.config(defaults=keys, **{"matrix": {"job": ["job.sbatch"]}, **(suite or {})})
        text = f"#!/bin/bash\n#SBATCH {directives}\n{body}\n"
        return self.repo.write({"muster.yml": config, "job.sbatch": text, **(files or {})})


@pytest.fixture
def slurm(hosts, repo):
    yield BatchSite("slurm", hosts, repo)
    repo.close()
