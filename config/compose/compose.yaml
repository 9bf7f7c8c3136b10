# Without swarm: each replica takes one free T4. With `count: 1` both would get the same card.
# CUDA numbers a container's GPUs from 0, so each replica uses device 0.
services:
  worker:
    image: ${IMAGE:-ubuntu}
    command: ["sleep", "infinity"]
    network_mode: none
    environment:
      DOCKER_RESOURCE_GPU_T4: "1"
    deploy:
      replicas: 2
