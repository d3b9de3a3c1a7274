"""Runs each node of a job as a container on this machine, with Docker or podman."""
