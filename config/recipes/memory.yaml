# Services that reserve gigabytes of a card, and keep to them.
#
#     sudo swarmhook configure --kind gpu_1gb --share 1GB --restart    # on each node
#     docker stack deploy -c memory.yaml shared
#
# Each of these programs takes a fraction of the total that CUDA reports. That total is the card's, unless the node has
# --limit-memory. Then it is the task's own share, and NVIDIA_GPU_MEMORY_LIMIT is set.
# Each is given 90% of its share, because CUDA itself takes some hundreds of MB beside it. Small shares need more room.
version: "3.8"

services:
  vllm:
    image: ${IMAGE:-vllm/vllm-openai}
    entrypoint:
      - sh
      - -ec
      - |
        share=$${SWARMHOOK_GPU_MEMORY_FRACTION:?}
        if [ -n "$$NVIDIA_GPU_MEMORY_LIMIT" ]; then share=1; fi
        exec vllm serve Qwen/Qwen3-0.6B --gpu-memory-utilization "$$(awk "BEGIN { print 0.9 * $$share }")"
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_1gb
                value: 10

  pytorch:
    image: ${IMAGE:-registry.example.com/pytorch-app}
    # These lines can as well be the first of app.py. They are right with a limit and without.
    entrypoint:
      - python
      - -c
      - |
        import os, runpy, torch
        share = int(os.environ["SWARMHOOK_GPU_MEMORY_MIB"]) * 2**20
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(0.9 * min(share / total, 1.0))
        runpy.run_path("app.py", run_name="__main__")
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_1gb
                value: 6

  jax:
    image: ${IMAGE:-registry.example.com/jax-app}
    # Older releases of JAX read only XLA_PYTHON_CLIENT_MEM_FRACTION. Newer ones refuse to have both.
    entrypoint:
      - sh
      - -ec
      - |
        share=$${SWARMHOOK_GPU_MEMORY_FRACTION:?}
        if [ -n "$$NVIDIA_GPU_MEMORY_LIMIT" ]; then share=1; fi
        export XLA_CLIENT_MEM_FRACTION="$$(awk "BEGIN { print 0.9 * $$share }")"
        exec python app.py
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_1gb
                value: 6
