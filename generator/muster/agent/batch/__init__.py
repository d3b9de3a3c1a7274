"""Runs a user's batch script inside an allocation of Slurm's, and watches the steps that it starts."""
