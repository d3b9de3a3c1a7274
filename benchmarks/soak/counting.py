"""The job that the soak runs, and the check that its logs are whole."""

TICKS = 2000

# The ranks count in step over a socket, and fail as gloo does when it closes. They end once $GATE/open is there.
PROGRAM = f"""
    import os, socket, time

    # This fails if a rank of another run, or of an earlier try, is still on the node.
    (alone := socket.socket(socket.AF_UNIX)).bind("\\0soak")
    gate, rank, address = os.environ["GATE"], os.environ["RANK"], (os.environ["MASTER_ADDR"], 23456)
    print("rank", rank, "is on", socket.gethostname())
    if rank == "0":
        peer = socket.create_server(address).accept()[0]
    else:
        while (peer := socket.socket()).connect_ex(address):
            time.sleep(0.05)

    def both_see_it_open():
        assert not os.path.exists(gate + "/fail-" + rank), "told to fail"
        while os.path.exists(gate + "/hang-" + rank):
            time.sleep(1)
        mine = b"%d" % os.path.exists(gate + "/open")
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


def check_logs(repo):
    """No log of any try may skip or repeat a line, and those of a pass must have them all."""
    cell = repo.cell_folder()
    last_try = [cell / f"logs/rank-{rank}.log" for rank in (0, 1)]
    for log in [*last_try, *cell.glob("earlier-tries/*/logs/rank-*.log")]:
        ticks = [line for line in (log.read_text() if log.exists() else "").splitlines() if line.startswith("tick ")]
        count = TICKS if log in last_try and repo.result()["verdict"] == "passed" else len(ticks)
        assert ticks == [f"tick {number}" for number in range(count)], f"{log} lost or repeated a line"
