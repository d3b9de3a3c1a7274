"""Jobs that are written as batch scripts for Slurm's sbatch."""
