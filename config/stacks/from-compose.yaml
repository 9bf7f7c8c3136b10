# Compose's GPU syntax, which a stack rejects:
#   swarmhook stack convert --kind gpu_t4 from-compose.yaml > stack.yaml
version: "3.3"

x-common: &common
  image: ${IMAGE:-ubuntu}
  command: ["sleep", "infinity"]

services:
  train:
    <<: *common
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  # The older way to ask.
  serve:
    <<: *common
    runtime: nvidia
    environment:
      - NVIDIA_VISIBLE_DEVICES=0
      - MODEL=small
