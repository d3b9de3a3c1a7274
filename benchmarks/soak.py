"""Many two-node runs on the lab, each with a random fault at a random moment. Needs root.

    python -m benchmarks.soak [--runs 100] [--seed 1] [--workers 5]

Exits 1 after a wrong verdict, a hang, a lost line or anything left in the cluster. `--only N...` repeats runs.
"""

import argparse
import json
import queue
import random
import shutil
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from benchmarks.on_lab import clocks, start_lab
from tests.kube.jobs import outcome, write_job
from tests.kube.proxy import Proxy
from tests.support.cluster import Cluster
from tests.support.lab import SHARED_NODES
from tests.support.repo import Repo
from tests.support.waiting import wait_for

HANG_SECONDS = 180
TICKS = 2000

# The ranks count in step over a socket, and fail as gloo does when it closes. They end once /gate/open is there.
PROGRAM = f"""
    import os, socket, time

    rank, address = os.environ["RANK"], (os.environ["MASTER_ADDR"], 23456)
    if rank == "0":
        peer = socket.create_server(address).accept()[0]
    else:
        while (peer := socket.socket()).connect_ex(address):
            time.sleep(0.05)

    def both_see_it_open():
        assert not os.path.exists("/gate/fail-" + rank), "told to fail"
        while os.path.exists("/gate/hang-" + rank):
            time.sleep(1)
        mine = b"%d" % os.path.exists("/gate/open")
        try:
            peer.sendall(mine)
            theirs = peer.recv(1)
        except OSError:
            theirs = b""
        if not theirs:
            raise RuntimeError("Connection closed by peer")
        return mine == theirs == b"1"

    for number in range({TICKS}):
        print("tick", number)
        while not both_see_it_open():
            time.sleep(0.1)
            if number < {TICKS} - 1:
                break
"""

PASSED, LOST = ("passed", "ok"), ("infrastructure", "node-lost")


class Trial:
    """One run. Each `fault_` method injects its fault, and returns the outcome that it must lead to."""

    def __init__(self, cluster, folder, number, seed):
        self.random = random.Random(f"{seed}-{number}")
        self.fault = self.random.choice(FAULTS)
        self.moment = self.random.choice(["submitted", "scheduled", "running", "running", "ending"])
        self.rank = self.random.randrange(2)
        self.cluster, self.repo, self.gate = cluster, Repo(folder), folder / "gate"
        self.gate.mkdir()
        self.proxy = Proxy(cluster.kubeconfig)
        kubeconfig = self.proxy.write_kubeconfig(folder / "kubeconfig")
        self.repo.env |= {"KUBECONFIG": kubeconfig, "MUSTER_STATE": folder / "state"}
        self.killed = self.first_deletion = None
        # {what: seconds}, for the faults whose handling has a promised time.
        self.timed = {}
        self.proxy.before_request = self._note_request

    def play(self):
        """Returns the seconds from the fault to the verdict."""
        keys = {"infra_retries": 0, "grace": "2s", "silence_timeout": "5s" if self.fault == "hang" else "10m"}
        self.repo.write({"count.py": PROGRAM})
        write_job(
            self.repo, self.cluster, run="python count.py", mounts={"/gate": {"host-path": str(self.gate)}}, **keys
        )
        self.run = self.repo.start("run")
        self._reach_moment()
        struck = time.monotonic()
        expected = getattr(self, f"fault_{self.fault.replace('-', '_')}")()
        if expected == PASSED:
            (self.gate / "open").touch()
        wait_for(lambda: self.run.code is not None or self.repo.results(), "a verdict", HANG_SECONDS)
        seconds = time.monotonic() - struck
        self._time_the_promises(struck, seconds)
        self.run.wait(None, HANG_SECONDS)
        if self.fault == "muster-killed":
            self.repo.muster("pool", "delete")
        elif self.fault == "signal":
            self.cluster.wait_until_empty()
        self.cluster.assert_empty()
        self._check(expected)
        return seconds

    def _reach_moment(self):
        wait_for(lambda: any("watch=true" in line for line, _ in self.proxy.requests), "muster to attach")
        if self.moment == "scheduled":
            wait_for(self._pod)
        elif self.moment != "submitted":
            self.run.wait_for_line("tick 0$", count=2)
        if self.moment == "ending":
            (self.gate / "open").touch()
        time.sleep(self.random.uniform(0, 0.3 if self.moment == "submitted" else 1))

    def _note_request(self, line):
        if line.startswith("DELETE"):
            self.first_deletion = self.first_deletion or time.monotonic()

    def _time_the_promises(self, struck, seconds):
        if self.fault == "signal" and (self.first_deletion or 0) > struck:
            self.timed["from a signal to the request for deletion"] = self.first_deletion - struck
        ended = time.time() - (time.monotonic() - struck - seconds)
        for node in self.cluster.kubectl.get(f"node/{self.killed}") if self.killed else ():
            ready = next(each for each in node["status"]["conditions"] if each["type"] == "Ready")
            if ready["status"] != "True":
                noticed = datetime.strptime(ready["lastTransitionTime"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
                self.timed["from the cluster noticing a dead node to the verdict"] = ended - noticed

    def _check(self, expected):
        result = self.repo.result()
        # A fault at the very end may come too late to matter.
        assert outcome(result) == expected or (self.moment, outcome(result)) == ("ending", PASSED), result["message"]
        code = {"passed": 0, "infrastructure": 3, "cancelled": 130}.get(result["verdict"], 1)
        signalled_while_leaving = self.fault in ("signal", "muster-killed") and self.moment == "ending"
        assert self.run.code == code or signalled_while_leaving, f"exit code {self.run.code}"
        assert result["verdict"] != "failed" or result["culprit_rank"] == self.rank
        for rank in (0, 1):
            log = self.repo.cell_folder() / f"logs/rank-{rank}.log"
            ticks = [
                line for line in (log.read_text() if log.exists() else "").splitlines() if line.startswith("tick ")
            ]
            count = TICKS if result["verdict"] == "passed" else len(ticks)
            assert ticks == [f"tick {number}" for number in range(count)], f"rank {rank} lost or repeated a line"

    def _pod(self):
        pods = self.cluster.kubectl.get("pods", "-l", f"batch.kubernetes.io/job-completion-index={self.rank}")
        return next((pod for pod in pods if pod["spec"].get("nodeName")), None)

    def _victim(self):
        """None if the job is already over."""
        wait_for(lambda: self.run.code is not None or self._pod())
        return self._pod()

    def _lose_node(self, how):
        if pod := self._victim():
            self.killed = pod["spec"]["nodeName"]
            how(self.killed)
        return LOST

    def fault_node_kill(self):
        return self._lose_node(self.cluster.lab.kill_node)

    def fault_node_cut(self):
        return self._lose_node(self.cluster.lab.cut_node)

    def fault_node_removed(self):
        return self._lose_node(self.cluster.lab.remove_node)

    def fault_eviction(self):
        if pod := self._victim():
            name = pod["metadata"]["name"]
            eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            path = f"/api/v1/namespaces/{self.cluster.namespace}/pods/{name}/eviction"
            self.cluster.kubectl("create", "--raw", path, "-f", "-", input=eviction, check=False)
        return "infrastructure", "evicted"

    def fault_rank_fails(self):
        (self.gate / f"fail-{self.rank}").touch()
        return "failed", "exit-code"

    def fault_hang(self):
        (self.gate / f"hang-{self.rank}").touch()
        return "timed-out", "silence"

    def fault_api_outage(self):
        self.proxy.cut(self.random.choice(["away", 429, 500, 503]))
        time.sleep(self.random.uniform(0, 8))
        self.proxy.cut()
        return PASSED

    def fault_quiet_streams(self):
        self.proxy.mute()
        return PASSED

    def fault_signal(self):
        self.run.signal(self.random.choice([signal.SIGINT, signal.SIGTERM]))
        return "cancelled", "cancelled"

    def fault_muster_killed(self):
        self.run.signal(signal.SIGKILL).wait(None)
        if not self.repo.results():
            self.run = self.repo.start("job", "wait")
        return PASSED

    def close(self):
        self.repo.close()
        self.proxy.close()
        if self.killed:
            self.cluster.lab.remove_node(self.killed)
            self.cluster.add_nodes(1)


FAULTS = [name.removeprefix("fault_").replace("_", "-") for name in vars(Trial) if name.startswith("fault_")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"runs": 100, "seed": 1, "workers": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", type=int, nargs="+", metavar="N")
    options = parser.parse_args()
    lab, folder = start_lab("soak")
    for name in SHARED_NODES:
        lab.remove_node(name)
    idle = queue.SimpleQueue()
    for _ in range(options.workers):
        cluster = Cluster(lab.kubeconfig, lab)
        cluster.add_nodes(2)
        idle.put(cluster)

    timed, began = {}, clocks()

    def attempt(number):
        trial = Trial(idle.get(), folder / f"run-{number}", number, options.seed)
        try:
            seconds = trial.play()
            said = f"{'/'.join(outcome(trial.repo.result()))} after {seconds:.1f} s"
        except (AssertionError, OSError) as error:
            seconds, said = None, f"WRONG, see {folder}/run-{number}: {error}"
            trial.repo.close()
            trial.cluster.kubectl("delete", "jobs,pods,services", "--all", "--force")
        trial.close()
        idle.put(trial.cluster)
        print(f"run {number}: {trial.fault} when {trial.moment}: {said}", flush=True)
        for what, taken in trial.timed.items():
            timed.setdefault(what, []).append(taken)
        return trial.fault, seconds

    with ThreadPoolExecutor(options.workers) as workers:
        results = list(workers.map(attempt, options.only or range(options.runs)))
    print("\n| fault | runs | wrong | median s to the verdict | longest |\n|---|---|---|---|---|")
    for fault in FAULTS:
        times = [seconds for name, seconds in results if name == fault]
        if good := [each for each in times if each is not None]:
            spread = f"{statistics.median(good):.1f} | {max(good):.1f}"
            print(f"| {fault} | {len(times)} | {len(times) - len(good)} | {spread} |")
    wrong = sum(seconds is None for _, seconds in results)
    print()
    for what, times in timed.items():
        print(f"{what}: median {statistics.median(times):.1f} s, longest {max(times):.1f} s")
    print(f"{len(results)} runs with seed {options.seed} in {clocks() - began}, {wrong} wrong")
    if not wrong:
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
