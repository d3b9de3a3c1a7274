"""Judges what a job ran on: the checkout's code, the matrix's versions, its GPUs, and one world of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from muster.agent import devices, events, versions
from muster.agent.events import PythonRun
from muster.agent.reasons import Reason
from muster.agent.versions import WantedVersion
from muster.verdict.evidence import Evidence
from muster.verdict.findings import Cause, Finding

_HIDES = "the command of {} replaces or ignores PYTHONPATH (keep `$PYTHONPATH` in it), which may hide its real work"
_NO_AGENT = "runs without muster's agent"
_FIX_WORLDS_OF_ONE = {
    "mpi": "Their MPI library is not the one that mpirun belongs to; name the right program with `mpirun`",
    "batch": "Give srun the `--mpi` that their MPI library speaks, such as pmix or pmi2",
}
_FIX_RAN = (
    f"{versions.VERSION_ADVICE}, and see that the command uses it "
    "(`uv run`, tox and conda have environments of their own)"
)


@dataclass(frozen=True)
class _Rank:
    """A rank in one launch, a service or a working container. `pythons` is None where nobody could watch it."""

    name: str
    node: int
    group: str
    pythons: list[PythonRun] | None
    # Its place in the MPI world, as its launcher saw it.
    mpi: events.Membership | None = None

    @property
    def deciding(self) -> list[PythonRun]:
        """Returns the Pythons that did the job's work, as against those that only prepared it."""
        pythons = self.pythons or []
        tiers = [[each for each in pythons if each["work"] == work] for work in ("tests", "project")]
        tiers.append([each for each in pythons if each["work"] == "other" and each["imported"]])
        # Beside a tool such as tox, a Python that did nothing of note may only have asked for a version.
        tiers.append([] if any(each["work"] == "tool" for each in pythons) else pythons)
        return next(filter(None, tiers), [])

    @property
    def unseen(self) -> str:
        """Says why nothing is known of this rank's Python."""
        if self.pythons is None:
            return f"{self.name} {_NO_AGENT}"
        return f"{self.name} was not seen to run Python (muster cannot see one that drops PYTHONPATH)"


class Conditions:
    """Makes the checks `code`, `versions`, `devices` and `world`, from what was seen of each rank's Pythons."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._job = evidence, evidence.job
        self._ranks = list(_containers(evidence) if evidence.job.has_controller else _ranks(evidence))
        self._nodes = {each.node: each for each in evidence.all(events.NodeReady)}

    def findings(self) -> dict[str, Finding | None]:
        """Returns each check by its name, with None for one that does not apply."""
        return {"code": self._code(), "versions": self._versions(), "devices": self._devices(), "world": self._world()}

    def versions(self) -> dict[str, str]:
        """Returns the versions that the ranks ran on. Where none was seen, the nodes' own may stand in."""
        found = {}
        seen = [rank for rank in self._ranks if not self._may_hide_tests(rank)]
        packages = {"python": "python", **{each["label"]: each["package"] for each in self._job.versions}}
        for label, package in packages.items():
            pythons: Sequence[versions.Installation] = [each for rank in seen for each in _using(rank, package)]
            pythons = pythons or [each.python for each in self._nodes.values() if not each.switches]
            if had := sorted(set(filter(None, (versions.found_in(each, package) for each in pythons)))):
                found[label] = ", ".join(had)
        return found

    def other_copies(self) -> list[str]:
        """Returns the paths of the project's modules that ran with other content than the checkout's."""
        observed = self._evidence.all(events.RankObserved)
        return sorted({copy["path"] for each in observed for python in each.pythons for copy in python["other_copies"]})

    def _code(self) -> Finding | None:
        """Checks that the project's modules that ran have the checkout's content."""
        if not self._job.ships_checkout:
            return None
        # An installer may import an older release of the project for its own ends.
        ran = [(rank, each) for rank in self._ranks for each in rank.pythons or [] if each["work"] != "tool"]
        copies = [(rank, copy) for rank, python in ran for copy in python["other_copies"]]
        if copies:
            # One without an excuse comes first.
            rank, copy = min(copies, key=lambda each: bool(each[1]["excuse"]))
            more = len({each["file"] for _, each in copies}) - 1
            what = f"{rank.name} ran {copy['path']}, which is not the checkout's {copy['file']}"
            what += f" ({more} more file(s) differ)" if more else ""
            if copy["excuse"]:
                return Finding.unproven(f"{what}: {copy['excuse']}")
            fix = "Remove that copy, or install the checkout with `setup: pip install -e .`. "
            fix += "If the copy is as meant, set `checks: {code: off}`"
            return Finding.failed(Reason.WRONG_CODE, f"{what}. {fix}")
        if gap := self._unwatched():
            return gap
        if hidden := next(filter(self._may_hide_tests, self._ranks), None):
            return Finding.unproven(_HIDES.format(hidden.name))
        count = max((python["own_files"] for _, python in ran), default=0)
        if not count:
            return Finding.unproven("no rank was seen to run a Python file of the checkout")
        return Finding.proven(f"the project's modules that ran have the checkout's content ({count} file(s))")

    def _may_hide_tests(self, rank: _Rank) -> bool:
        """Says whether the rank's real work may have run in a Python that muster could not see."""
        node = self._nodes.get(rank.node)
        return bool(node and node.hides and rank.deciding and rank.deciding[0]["work"] != "tests")

    def _unwatched(self) -> Finding | None:
        """Returns an unproven finding if no rank started, or if one ran without an agent to watch it."""
        if not self._ranks:
            return Finding.unproven("no rank was seen to start")
        return next((Finding.unproven(rank.unseen) for rank in self._ranks if rank.pythons is None), None)

    def _versions(self) -> Finding | None:
        """Checks that the ranks ran on the versions that the matrix names."""
        if stopped := self._stopped_for(Reason.VERSION_MISMATCH):
            return stopped
        had = self.versions()
        pythons = [each.python for each in self._nodes.values()]
        pythons += [each for rank in self._ranks for each in rank.pythons or []]
        claims = [
            wanted
            for wanted in self._job.versions
            if wanted["if_absent"] != "ignored" or any(wanted["package"] in each["packages"] for each in pythons)
        ]
        if not claims:
            return None
        found = [each for wanted in claims for rank in self._ranks if (each := self._version(wanted, rank, had))]
        if failed := [each for each in found if each.state == "failed"]:
            return failed[0]
        if gap := self._unwatched():
            return Finding.unproven(f"{gap.cause.message}, so {_listed(claims)} could not be confirmed")
        if found:
            return found[0]
        return Finding.proven("the ranks ran on " + ", ".join(f"{e['label']} {had.get(e['label'])}" for e in claims))

    def _version(self, wanted: WantedVersion, rank: _Rank, had: dict[str, str]) -> Finding | None:
        """Returns what stands against one claim on one rank."""
        package, claim = wanted["package"], _listed([wanted])
        using = _using(rank, package)
        if not using:
            node = self._nodes.get(rank.node)
            if node and not node.switches and (wrong := versions.mismatch(wanted, node.python)):
                return Finding.failed(
                    Reason.VERSION_MISMATCH, f"on node {rank.node}, {wrong}. {versions.VERSION_ADVICE}"
                )
            return Finding.unproven(f"{rank.unseen}, so {claim} could not be confirmed")
        if self._may_hide_tests(rank):
            return Finding.unproven(f"{_HIDES.format(rank.name)}, so {claim} could not be confirmed")
        at_work = [each for each in rank.pythons or [] if each["work"] in ("project", "tests")]
        importers = [each for each in rank.pythons or [] if package in each["imported"] and each["work"] != "tool"]
        others = at_work if package == "python" else importers
        wrong = next(filter(None, (versions.mismatch(wanted, each) for each in [*using, *others])), "")
        # A Python without the package may only drive the one that has it.
        drives = not any(package in each["imported"] for each in using) and any(each in at_work for each in importers)
        if all(versions.mismatch(wanted, each) for each in using) and not drives:
            return Finding.failed(Reason.VERSION_MISMATCH, f"in the Python that {rank.name} ran, {wrong}. {_FIX_RAN}")
        if wrong:
            return Finding.unproven(f"{rank.name} ran several Pythons, and in one of them {wrong}")
        if not wanted["specifier"]:
            ran_on = f"; the ranks had {had[wanted['label']]}" if wanted["label"] in had else ""
            return Finding.unproven(f"{claim} is nothing that muster can compare{ran_on}")
        if not all(versions.found_in(each, package) for each in using):
            return Finding.unproven(f"{claim} names no package that {rank.name} had")
        return None

    def _devices(self) -> Finding | None:
        """Checks that each node had its GPUs, and that nothing kept the ranks from using them."""
        needed = self._job.gpus
        if not needed:
            return None
        if stopped := self._stopped_for(Reason.NO_DEVICES):
            return stopped
        answers = {each.node: each for each in self._evidence.all(events.DevicesSeen)}
        asked = [answers[rank.node] for rank in self._ranks if rank.node in answers]
        short = [each for each in asked if each.count < needed]
        # A container may ask for a part of its node's GPUs, and a launcher for none, as long as the work has some.
        has_servers = any(each.role == "server" for each in self._evidence.all(events.ContainerStarted))
        none_at_all = len(asked) == len(self._ranks) and not has_servers and not any(each.count for each in asked)
        if short and (none_at_all or any(each.count < each.needed for each in short)):
            advice = devices.GPU_ADVICE if short[0].needed else "Ask for them under the container's `resources.limits`"
            shortage = devices.shortage(short[0], needed)
            return Finding.failed(Reason.NO_DEVICES, shortage if self._job.rehearsed else f"{shortage}. {advice}")
        if short:
            return Finding.unproven(devices.shortage(short[0], needed))
        if gap := self._unwatched():
            return gap
        if len(asked) < len(self._ranks):
            return Finding.unproven(
                "the driver was not asked: muster asks only for NVIDIA and AMD GPUs on a job's nodes"
            )
        for rank in self._ranks:
            if rank.deciding and all(each["without_gpu"] for each in rank.deciding):
                return Finding.unproven(f"the GPUs are there, but on {rank.name} {rank.deciding[0]['without_gpu']}")
        selections: dict[int, list[str | None]] = {}
        for rank in self._ranks:
            selections.setdefault(rank.node, []).extend(each["visible_gpus"] for each in rank.deciding)
        for seen in dict.fromkeys(asked):
            chosen = selections[seen.node]
            if chosen and None not in chosen and (left := _usable(chosen, seen.count)) < needed:
                what = f"the job's own CUDA_VISIBLE_DEVICES left it {left} of {needed}"
                return Finding.unproven(f"the GPUs are there, but on node {seen.node} {what}")
        return Finding.proven(
            f"{asked[0].answer} shows {min(each.count for each in asked)} GPU(s) or more to each node"
        )

    def _stopped_for(self, reason: Reason) -> Finding | None:
        """Returns the failure of a node that did not start its ranks for this reason."""
        faults = (each for each in self._evidence.all(events.Fault) if each.reason is reason)
        return next((Finding("failed", Cause.of(each)) for each in faults), None)

    def _world(self) -> Finding | None:
        """Checks that the ranks of a launch met in one PyTorch, MPI or JAX group."""
        launches: dict[str, list[_Rank]] = {}
        for rank in self._ranks:
            launches.setdefault(rank.group, []).append(rank)
        several = [ranks for ranks in launches.values() if len(ranks) > 1]
        if not several:
            return None
        if gap := self._unwatched():
            return gap
        whole = next(filter(None, map(_group_of_all, several)), None)
        alone = next((ranks for ranks in several if not _group_of_all(ranks) and all(map(_alone_in_mpi, ranks))), None)
        if alone:
            what = f"each of the {len(alone)} ranks was an MPI world of one, so they never met"
            if whole or self._job.has_controller:
                return Finding.unproven(f"in one launch, {what}" if whole else what)
            fix = _FIX_WORLDS_OF_ONE.get(self._job.launcher, "Set `launcher: mpi`")
            return Finding.failed(Reason.RANKS_APART, f"{what}. {fix}")
        if whole:
            return Finding.proven(whole)
        sizes = sorted({each["size"] for rank in self._ranks for each in _memberships(rank)})
        seen = f"; the groups seen had {' or '.join(map(str, sizes))} member(s)" if sizes else ""
        seen += ", but not one from each rank" if max(sizes, default=0) >= len(several[0]) else ""
        return Finding.unproven(f"no PyTorch, MPI or JAX group was seen to have all {len(several[0])} ranks{seen}")


def _ranks(evidence: Evidence) -> Iterator[_Rank]:
    observed = {(each.group, each.rank): each.pythons for each in evidence.all(events.RankObserved)}
    in_mpi = {
        (each.group, each.rank): events.Membership(library="MPI", size=each.size, member=each.rank % each.size)
        for each in evidence.all(events.MpiStarted)
    }
    for start in evidence.deciding_ranks():
        key = (start.group, start.rank)
        yield _Rank(f"rank {start.rank}", start.node, start.group, observed.get(key), in_mpi.get(key))
    for service in evidence.all(events.ServiceEnded):
        # A service that has nothing to do with the project, such as a database, may run on whatever it likes.
        if any(each["work"] in ("project", "tests") or each["imported"] for each in service.pythons):
            name = f"the service on node {service.node}"
            yield _Rank(name, service.node, name, service.pythons)


def _containers(evidence: Evidence) -> Iterator[_Rank]:
    observed = {each.node: each.pythons for each in evidence.all(events.RankObserved)}
    nodes = evidence.deciding_nodes()
    for start in dict.fromkeys(evidence.all(events.ContainerStarted)):
        if start.role == "worker" and start.node in nodes:
            # Trials and steps that the job can do without are not ranks of one world.
            group = start.name if start.dispensable else ""
            yield _Rank(start.name, start.node, group, observed.get(start.node))


def _using(rank: _Rank, package: str) -> list[PythonRun]:
    """Returns those of a rank's Pythons whose version of the package counts."""
    return [each for each in rank.deciding if package in each["imported"]] or rank.deciding


def _usable(selections: list[str | None], count: int) -> int:
    """Counts the GPUs that these values of CUDA_VISIBLE_DEVICES leave between them."""
    names = {name.strip() for each in selections for name in (each or "").split(",")}
    return sum(int(name) < count if name.isdecimal() else name.startswith(("GPU-", "MIG-")) for name in names)


def _listed(claims: list[WantedVersion]) -> str:
    return ", ".join(f"`{each['label']}: {each['written']}`" for each in claims)


def _memberships(rank: _Rank) -> list[events.Membership]:
    """Returns a rank's groups. The launcher's word on MPI counts only where the library itself was not asked."""
    seen = [each for python in rank.pythons or [] for each in python["groups"]]
    return [*seen, rank.mpi] if rank.mpi and not any(each["library"] == "MPI" for each in seen) else seen


def _group_of_all(ranks: list[_Rank]) -> str | None:
    """Describes a group in which every rank had a place. Two ranks in the same place were in two groups."""
    for library, size in dict.fromkeys((each["library"], each["size"]) for each in _memberships(ranks[0])):
        places = [
            {each["member"] for each in _memberships(rank) if (each["library"], each["size"]) == (library, size)}
            for rank in ranks
        ]
        if all(places) and sum(map(len, places)) == len(set().union(*places)):
            return f"all {len(ranks)} ranks were in one {library} group of {size}"
    return None


def _alone_in_mpi(rank: _Rank) -> bool:
    return {each["size"] for each in _memberships(rank) if each["library"] == "MPI"} == {1}
