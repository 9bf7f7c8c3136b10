#!/bin/sh
#SBATCH --gres=gpu:1

# Containers are outside the job's cgroup, so the job has to remove them itself.
trap 'swarmhook slurm run -- docker compose down' EXIT
trap 'exit 143' TERM
# scancel signals this shell alone, and a shell runs no trap while a command is in the foreground.
swarmhook slurm run -- docker compose up --abort-on-container-exit &
wait $!
