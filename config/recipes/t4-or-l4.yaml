# "A T4 or an L4". Swarm cannot ask for one kind or another, so the nodes put both models under one kind:
#
#     sudo swarmhook configure --kind gpu_t4=gpu_inference --restart    # on each node with T4s
#     sudo swarmhook configure --kind gpu_l4=gpu_inference --restart    # on each node with L4s
#     docker stack deploy -c t4-or-l4.yaml pool
#
# Other models keep their kinds. A constraint on a label cannot do this: a label describes a node, and not a card.
version: "3.8"

services:
  worker:
    image: ${IMAGE:-ubuntu}
    command: [sh, -c, "nvidia-smi -L; exec sleep infinity"]
    deploy:
      replicas: 2
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_inference
                value: 1
