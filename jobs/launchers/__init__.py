"""Carrying out a job: here, on Slurm, or as a dry run."""
