"""Beyond this machine: the swarm, stack files and Slurm."""
