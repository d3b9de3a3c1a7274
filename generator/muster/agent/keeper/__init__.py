"""What runs on an SSH host or a Slurm node outside any job: the keeper, and the verbs by which the runner reaches it.

A keeper holds its machine for one pool, starts the agent of each job, and removes everything when the pool ends.
The runner sends this code along with each command, so nothing is installed, and no folder's code is ever run to
clean up.
"""
