# `swarmhook slurm run` turns CUDA_VISIBLE_DEVICES into the UUIDs of the job's own GPUs.
services:
  train:
    image: ${IMAGE:-ubuntu}
    command: ["sh", "-c", "ls /dev/nvidia[0-9]*; sleep ${SECONDS_TO_RUN:-5}"]
    network_mode: none
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${CUDA_VISIBLE_DEVICES:?run this in a Slurm job}"]
              capabilities: [gpu]
