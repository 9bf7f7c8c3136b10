# docker stack deploy -c stack.yaml demo
version: "3.8"

services:
  inference:
    image: ${IMAGE:-ubuntu}
    command: ["sleep", "infinity"]
    deploy:
      replicas: 2
      update_config:
        order: stop-first  # start-first would need a spare GPU
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_t4
                value: 1
