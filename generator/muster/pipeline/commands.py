"""`muster cluster up` and `muster cluster down`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from muster import console, context, providers
from muster.config.model import Config
from muster.config.suggest import hint
from muster.errors import BadInput
from muster.images.building import Building
from muster.pipeline import needs
from muster.pipeline.clusters import RunCluster, all_of, bring_up, run_clusters
from muster.pipeline.model import steps_of
from muster.plan.cost import check_budget
from muster.plan.lanes import plan_lanes
from muster.plan.model import Selection
from muster.providers.per_run import is_per_run
from muster.providers.whole import WholeCluster


def cluster_up(config: Config, selection: Selection, inputs: Mapping[str, str], *, prepare: bool) -> None:
    clusters = _first_claims(_clusters(config, selection, inputs))
    check_budget(config, [lane for cluster in clusters for lane in cluster.lanes])
    to_prepare = [cluster for cluster in clusters if prepare and steps_of(cluster.config, "prepare")]
    for cluster in to_prepare:
        cluster.check_secrets()
    builds = [build for build in needs.builds(cell for each in to_prepare for cell in each.cells) if build.prepares]
    with (
        tempfile.TemporaryDirectory(prefix="muster-images-") as scratch,
        Building(config.root, builds, Path(scratch)) as building,
    ):
        if not context.known_run() and any(cluster.has_ending for cluster in clusters):
            run = clusters[0].context.run
            console.notice(f"to use this run, and to end it with `muster cluster down`: export MUSTER_RUN={run}")
        for cluster in clusters:
            if isinstance(cluster.provider, WholeCluster):
                node_types = {lane.node_type.name: lane.node_type for lane in cluster.lanes}
                cluster.provider.up(cluster.owner, list(node_types.values()))
        bring_up([each for each in clusters if not isinstance(each.provider, WholeCluster)], building.raise_if_failed)
        built = building.finish()
    for cluster in to_prepare:
        cluster.prepare(config.root, built, again_if_failed=True)
    for name in dict.fromkeys(cluster.config.name for cluster in clusters):
        console.info(f"cluster {name} is ready")


def cluster_down(
    config: Config, selection: Selection, inputs: Mapping[str, str], *, keep: Sequence[str], wait: bool, force: bool
) -> None:
    clusters = _clusters(config, selection, inputs)
    parts = [part for each in clusters if isinstance(each.provider, WholeCluster) for part in each.provider.parts]
    if unknown := [part for part in keep if part not in parts]:
        advice = hint(unknown[0], parts) if parts else "these clusters have none"
        raise BadInput(f"--keep: there is no part `{unknown[0]}`; {advice}")
    if not context.known_run() and (per_run := [each.config.name for each in clusters if is_per_run(each.config)]):
        raise BadInput(
            f"cluster {per_run[0]} is made for each run; set MUSTER_RUN to the run whose cluster is to go. "
            "`muster sweep --dry-run` lists what is there"
        )
    actions: list[Callable[[], None]] = []
    for cluster in clusters:
        if isinstance(cluster.provider, WholeCluster):
            actions.append(partial(cluster.provider.down, cluster.owner, keep))
        elif cluster.has_ending:
            actions.append(partial(cluster.end, config.root, wait=wait, force=force))
        else:
            console.info(f"muster did not make cluster {cluster.config.name}, and it has no `teardown`: nothing to do")
    all_of(actions)


def _clusters(config: Config, selection: Selection, inputs: Mapping[str, str]) -> list[RunCluster]:
    run = context.detect(config.root, inputs)
    lanes = [lane for lane in plan_lanes(config, selection, run) if providers.known()[lane.cluster.provider].remote]
    if not lanes:
        raise BadInput("these cells run on this machine, so there is no cluster to bring up or take down")
    clusters = run_clusters(lanes, run)
    for cluster in clusters:
        cluster.parallel = config.suites[cluster.lanes[0].suite].max_parallel or len(cluster.lanes)
    return clusters


def _first_claims(clusters: Sequence[RunCluster]) -> list[RunCluster]:
    """Of those that want one thing in different states, only the first can be up. The others' lanes change it later."""
    states: dict[str, str] = {}
    claims = ((cluster, providers.known()[cluster.config.provider].claim(cluster.config)) for cluster in clusters)
    return [cluster for cluster, claim in claims if not claim or states.setdefault(*claim) == claim[1]]
