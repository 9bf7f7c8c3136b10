# Training over two nodes, with one task on each.
#
#     docker stack deploy -c training.yaml train
#     docker stack rm train    # once `docker stack ps train` shows both tasks complete
#
# Swarm starts each task as soon as it has GPUs for that one. The first holds its GPUs while it waits for the second.
version: "3.8"

services:
  trainer:
    image: ${IMAGE:-registry.example.com/training}
    # Swarm numbers the tasks from 1, and the overlay network knows each by its hostname.
    hostname: "trainer-{{.Task.Slot}}"
    environment:
      SLOT: "{{.Task.Slot}}"
      NCCL_SOCKET_IFNAME: eth0  # the overlay network; the other interface reaches only this node
    command:
      - sh
      - -c
      - >-
        exec torchrun --nnodes 2 --node-rank $$((SLOT - 1)) --nproc-per-node gpu
        --master-addr trainer-1 --master-port 29500 train.py
    networks: [ranks]
    # A stack ignores shm_size, which would leave NCCL and the data loaders 64 MB.
    volumes:
      - type: tmpfs
        target: /dev/shm
        tmpfs:
          size: 17179869184  # 16 GB; only what is used takes memory
    deploy:
      replicas: 2
      endpoint_mode: dnsrr
      placement:
        max_replicas_per_node: 1
      # A task that is started again keeps its number, so train.py should resume from its last checkpoint.
      restart_policy:
        condition: on-failure
        max_attempts: 3
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_l4
                value: 1  # for each node

networks:
  ranks:
    driver: overlay
