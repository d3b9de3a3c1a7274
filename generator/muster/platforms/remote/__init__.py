"""What SSH hosts and Slurm share: the login, and all that happens on a node once it has been reserved."""
