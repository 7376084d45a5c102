"""A run as Slurm jobs: queueing them, and following them."""
