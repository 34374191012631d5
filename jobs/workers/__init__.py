"""The worker loop, chunk claims, and launching workers locally or on Slurm."""
