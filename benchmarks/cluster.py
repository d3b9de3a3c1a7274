"""muster against kubectl on the lab, each figure a ratio measured in this run. Needs root.

    python -m benchmarks.cluster [launch] [logs] [shipping] [pods]

The targets are for wall time. CPU time includes the lab's own, and suffers less from other load. In its breakdown,
`bash` stands for the pods that have ended, and `python` for muster and kubectl.
"""

import fcntl
import os
import random
import re
import shutil
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.on_lab import Cost, clocks, cpu_by_program, start_lab
from tests.kube.jobs import write_job
from tests.support.cluster import Cluster
from tests.support.repo import Repo
from tests.support.tools import tool
from tests.support.waiting import wait_for

PACKED = {"spec": {"affinity": None}}
MEGABYTE = 1_000_000


def cost(work):
    start = clocks()
    work()
    return clocks() - start


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def peak_megabytes(process):
    """Waits for its end. Not getrusage's figure, which starts from that of this process."""
    peak = 0
    while process.code is None:
        with suppress(OSError, TypeError):
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.popen.pid}/status").read_text())[1])
        time.sleep(0.05)
    process.wait(0)
    return peak * 1024 / MEGABYTE


def plain_job(cluster, pods, script, gate=None):
    container = {"name": "job", "image": cluster.image, "command": ["sh", "-c", f"trap exit TERM; {script}"]}
    spec = {"restartPolicy": "Never", "nodeSelector": cluster.selector, "tolerations": cluster.tolerations}
    if gate:
        spec["volumes"] = [{"name": "gate", "hostPath": {"path": str(gate)}}]
        container["volumeMounts"] = [{"name": "gate", "mountPath": "/gate"}]
    template = {"spec": spec | {"containers": [container]}}
    job = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "plain"}, "spec": job}


def running(cluster, count):
    def names():
        found = cluster.kubectl("get", "pods", "--field-selector=status.phase=Running", "-o", "name").split()
        return [each.removeprefix("pod/") for each in found] if len(found) == count else None

    return wait_for(names, f"{count} pods")


def launch(repo, cluster):
    def with_kubectl():
        cluster.kubectl.apply(plain_job(cluster, 2, "python -c 'print(1)'"))
        cluster.kubectl("wait", "--for=condition=Complete", "job/plain", "--timeout=120s")
        assert cluster.kubectl("logs", "-l", "job-name=plain") == "1\n1\n"
        cluster.kubectl("delete", "job/plain", "--cascade=foreground")

    write_job(repo, cluster, run="python -c 'print(1)'")
    pairs = [(cost(lambda: repo.muster("run")), cost(with_kubectl)) for _ in range(5)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    return f"two-node job: {ours.against(theirs, 'kubectl')}; target: at most 1.5x"


def logs(repo, cluster):
    (gate := repo.temp / "gate").mkdir()

    def script(size):
        return f"echo ready; until [ -e /gate/open ]; do sleep 0.02; done; (yes {'x' * 99} || :) | head -c {size}"

    def follow(size):
        write_job(repo, cluster, nodes=1, run=script(size), mounts={"/gate": {"host-path": str(gate)}})
        run = repo.start("run", env={"MUSTER_STATE": repo.temp / str(size)})
        run.wait_for_line("ready$")
        (log,) = (repo.temp / str(size)).rglob("rank-0.log")
        (gate / "open").touch()
        took = cost(lambda: wait_for(lambda: log.stat().st_size >= size))
        (gate / "open").unlink()
        return took, peak_megabytes(run)

    (_, small), (ours, large) = follow(10 * MEGABYTE), follow(100 * MEGABYTE)
    cluster.kubectl.apply(plain_job(cluster, 1, script(100 * MEGABYTE), gate))
    (pod,) = running(cluster, 1)
    follower = repo.spawn(tool("kubectl"), "logs", "-f", "-n", cluster.namespace, pod)
    follower.wait_for_line("ready$")
    (gate / "open").touch()
    theirs = cost(follower.wait)
    arrived = len(follower.stdout) / MEGABYTE
    ours, theirs = 100 / ours.wall, arrived / theirs.wall
    return (
        f"100 MB log: {ours:.0f} MB/s, kubectl {theirs:.0f} MB/s (it got {arrived:.0f} MB): "
        f"{ours / theirs:.2f}x; target: at least 0.5x. "
        f"Memory: {large:.0f} MB, and {small:.0f} MB for a log of 10 MB"
    )


def pods(repo, cluster):
    def open_watches():
        lines = cluster.kubectl("get", "--raw", "/metrics").splitlines()
        wanted = (line for line in lines if line.startswith("apiserver_longrunning_requests") and "WATCH" in line)
        return sum(
            int(line.split()[-1]) for line in wanted if re.search(r'"(pods|jobs|events)",scope="namespace"', line)
        )

    def run_with(count):
        (gate := repo.temp / f"gate-{count}").mkdir()
        script, mounts = "echo here; flock -s /gate true", {"/gate": {"host-path": str(gate)}}
        write_job(repo, cluster, nodes=count, run=script, mounts=mounts, pod=PACKED)
        fcntl.flock(closed := os.open(gate, os.O_RDONLY), fcntl.LOCK_EX)
        start, run = clocks(), repo.start("run")
        run.wait_for_line("here$", count, seconds=600)
        paused, watches = clocks(), open_watches()
        pause = clocks() - paused
        os.close(closed)
        memory = peak_megabytes(run)
        return clocks() - start - pause, memory, watches

    cluster.add_nodes(4)
    (few, _, few_watches), (many, memory, watches) = run_with(8), run_with(80)
    return (
        f"80 pods: {many.against(few, '8 pods')}; target: at most 10x. "
        f"Memory: {memory:.0f} MB; target: under 300. Watches: {watches}, and {few_watches} for 8 pods"
    )


def shipping(repo, cluster):
    """muster's time is what the checkout adds to a run, so it includes packing."""
    write_job(repo, cluster, nodes=8, run="true", pod=PACKED)
    empty = median(cost(lambda: repo.muster("run")) for _ in range(3))
    (data := repo.root / "data").mkdir()
    for number in range(1000):
        (data / f"{number}.bin").write_bytes(random.randbytes(100_000))
    full = median(cost(lambda: repo.muster("run")) for _ in range(3))
    cluster.kubectl.apply(plain_job(cluster, 8, "sleep 600 & wait"))
    names = running(cluster, 8)

    def with_kubectl():
        took = cost(lambda: [cluster.kubectl("cp", str(data), f"{name}:/tmp/data") for name in names])
        for name in names:
            cluster.kubectl("exec", name, "--", "rm", "-r", "/tmp/data")
        return took

    theirs = median(with_kubectl() for _ in range(3))
    return f"100 MB to 8 pods: {(full - empty).against(theirs, 'kubectl cp')}; target: under 1x"


BENCHMARKS = {each.__name__: each for each in (launch, logs, shipping, pods)}


def main():
    chosen = sys.argv[1:] or list(BENCHMARKS)
    if set(chosen) - set(BENCHMARKS):
        sys.exit(__doc__)
    lab, folder = start_lab("benchmark")
    for name in chosen:
        cluster, repo = Cluster(lab.kubeconfig, lab), Repo(folder / name)
        repo.env |= cluster.env
        before = cpu_by_program()
        print(BENCHMARKS[name](repo, cluster))
        busiest = ", ".join(
            f"{program} {seconds:.0f}" for program, seconds in (cpu_by_program() - before).most_common(6)
        )
        print(f"  CPU seconds of both sides: {busiest}", flush=True)
        cluster.kubectl("delete", "jobs", "--all", "--cascade=foreground")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
