"""The exit codes by which a verb tells the runner what went wrong. They differ from those of ssh and of srun."""

RELEASED, EXPIRED, STOPPED = "released", "expired", "stopped"
# {why a pool has ended: the code of whoever was following one of its jobs}
ENDINGS = {RELEASED: 70, EXPIRED: 71}
NO_KEEPER = 72
# Both come with a message on stderr. Only the second is worth another try.
UNFIT, FAILED = 73, 74
# No keeper has come in the time that was given, and nothing shows that there has been one.
NO_KEEPER_YET = 75
NO_PYTHON = 127
