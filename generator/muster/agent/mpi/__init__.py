"""Starts a job's ranks with Open MPI or MPICH. The agents stand in for ssh, and stay each rank's parent."""
