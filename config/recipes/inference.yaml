# A model server that keeps answering through an update, with no spare GPU.
#
#     docker stack deploy -c inference.yaml llm
#     MODEL=another/model docker stack deploy -c inference.yaml llm
version: "3.8"

services:
  server:
    image: ${IMAGE:-vllm/vllm-openai}
    entrypoint: [vllm, serve, "${MODEL:-Qwen/Qwen3-0.6B}"]
    ports:
      - "8000:8000"
    # Swarm sends a task no request, and stops no other replica, until this passes.
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/health"]
      interval: 5s
      start_period: 15m  # long enough to download and load the model
    stop_grace_period: 1m
    deploy:
      replicas: 2
      update_config:
        parallelism: 1
        order: stop-first  # the new task takes the old one's GPU; start-first would wait for a spare
        delay: 5s  # with none, swarm can stop the next replica before it notices that this one has failed
        failure_action: rollback
        monitor: 30s
      rollback_config:
        parallelism: 1
        order: stop-first
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_l4
                value: 1
