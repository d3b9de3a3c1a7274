"""muster sweep"""

import time

from tests.clouds.lane import REPO, tags
from tests.clouds.project import only


def test_it_takes_what_has_expired_or_ended_from_every_page_and_goes_on_past_a_failure(repo, lab_cloud, cluster):
    cloud, later = lab_cloud, time.time() + 3600
    cloud.github.attempts = {("1", "1"): "completed", ("1", "2"): "in_progress", ("2", "1"): 500}
    spared = {
        "rerun": tags("1", attempt="2", expires=later),
        "outage": tags("2", expires=later),
        "unknown": tags("3", expires=later),
        "laptop": tags("r1a2b", expires=later),
        "muster-a": {},
        "otherrepo": tags("1", repo="999", expires=0),
        "newerkind": tags("1", expires=0) | {"muster-v": "2"},
        "noexpiry": tags("3", expires=0) | {"muster-expires": "never"},
    }
    doomed = {
        "astuck": tags("3", expires=0),
        "ended": tags("1", expires=later),
        "notkept": tags("1", expires=later, keep=600),
        "zexpired": tags("1", attempt="2", expires=0),
    }
    for name, each in (spared | doomed).items():
        cloud.plant(name, each)
    service = {"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}}
    cluster.kubectl.apply(
        *(service | {"metadata": {"name": name, "labels": (spared | doomed)[name]}} for name in ("ended", "rerun"))
    )
    repo.configure(cloud.config()).env |= cloud.github.api_env

    listed = repo.muster("sweep", "--dry-run").stdout
    assert {line.split()[4].rstrip(":") for line in listed.splitlines()} == set(doomed)
    cloud.assert_nothing_left(but=spared | doomed)

    cloud.undeletable = {"astuck"}
    assert "pool astuck" in repo.muster("sweep", code=3).stderr
    cloud.assert_nothing_left(but={*spared, "astuck"})
    cluster.assert_empty(but={"Service/rerun"})


def test_it_takes_the_clusters_of_earlier_runs_and_expired_pools_in_the_others(repo, lab_cloud):
    cloud, later = lab_cloud, time.time() + 3600
    cloud.github.attempts = {("1", "1"): "completed"}
    cloud.plant_cluster("ended", tags("1", expires=later))
    cloud.plant_cluster("expired", tags("2", expires=0))
    cloud.plant_cluster("live", tags("3", expires=later))
    cloud.plant_cluster("muster-theirs", tags("1", repo="999", expires=0))
    cloud.plant("inside", tags("1", expires=later), "ended")
    cloud.plant("old", tags("3", expires=0), "live")

    on_a_laptop = cloud.github.api_env | {"GITHUB_REPOSITORY_ID": None}
    repo.configure(cloud.config(ephemeral={})).muster("sweep", "--repo", REPO, env=on_a_laptop)

    cloud.assert_nothing_left(but={"live", "muster-theirs"})


@only("eks")
def test_a_cluster_that_is_not_there_does_not_keep_another_from_being_swept(repo, lab_cloud):
    config = lab_cloud.config()
    config["clusters"]["a-typo"] = config["clusters"]["cloud"] | {"name": "c1"}
    lab_cloud.plant("expired", tags(expires=0))

    assert "there is no cluster c1 in us-east-2" in repo.configure(config).muster("sweep", code=3).stderr
    lab_cloud.assert_nothing_left()


@only("eks")
def test_load_balancers_go_before_an_eks_cluster(repo, lab_cloud, cluster):
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    cluster.kubectl.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "front"}, "spec": spec})
    lab_cloud.plant_cluster("expired", tags(expires=0))
    lab_cloud.plant("system", tags(expires=0), "expired")
    seen = []
    lab_cloud.before = lambda call: call == "delete_pool" and seen.append(cluster.objects())

    repo.configure(lab_cloud.config(ephemeral={})).muster("sweep")

    assert seen == [set()]
    lab_cloud.assert_nothing_left()
