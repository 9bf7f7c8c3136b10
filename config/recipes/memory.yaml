# Services that reserve gigabytes of a card, and keep to them.
#
#     sudo swarmhook configure --kind gpu_1gb --share 1GB --restart    # on each node
#     docker stack deploy -c memory.yaml shared
#
# Each of these programs takes a fraction of the total that CUDA reports. That total is the card's, unless the node
# enforces shares. Then it is the task's own share, and NVIDIA_GPU_MEMORY_LIMIT is set.
# Each is given its share less 1 GB, because CUDA itself takes memory beside it. So reserve at least 2.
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
        fraction=$$(awk "BEGIN { print $$share * (1 - 1024 / $$SWARMHOOK_GPU_MEMORY_MIB) }")
        exec vllm serve Qwen/Qwen3-0.6B --gpu-memory-utilization "$$fraction"
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_1gb
                value: 8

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
        torch.cuda.set_per_process_memory_fraction((min(share, total) - 2**30) / total)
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
        fraction=$$(awk "BEGIN { print $$share * (1 - 1024 / $$SWARMHOOK_GPU_MEMORY_MIB) }")
        export XLA_CLIENT_MEM_FRACTION="$$fraction"
        exec python app.py
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_1gb
                value: 6
