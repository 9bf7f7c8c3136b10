#!/bin/sh
#SBATCH --gres=gpu:1

# Containers are outside the job's cgroup, so the job has to remove them itself.
trap 'swarmhook slurm run -- docker compose down' EXIT
trap 'exit 143' TERM
swarmhook slurm run -- docker compose up --abort-on-container-exit
