"""The soak on SSH hosts, of which a run needs two out of three."""

from benchmarks.soak.hosts import HOST_FAULTS, HostsTrial


class SshTrial(HostsTrial):
    platform = "ssh"
    faults = HOST_FAULTS

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        # The second outlasts a reboot.
        self.workdir = self.random.choice(["/tmp", "/var/tmp"])

    def victim(self):
        return self.hosts.nodes[self.rank]
