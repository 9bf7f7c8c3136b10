"""Stack and Compose files that both the unit tests and the real `docker stack config` judge."""

from textwrap import dedent, indent


def service(body, head=""):
    return dedent(head) + "services:\n  app:\n    image: cuda\n" + indent(dedent(body).lstrip("\n"), "    ")


def reserving(items, head="", deploy=""):
    body = f"deploy:\n{indent(deploy, '  ')}  resources:\n    reservations:\n      generic_resources:\n"
    return service(body + indent(dedent(items).lstrip("\n"), " " * 8), head)


def count_of(value, kind="gpu_t4", **more):
    return reserving(f"- discrete_resource_spec:\n    kind: {kind}\n    value: {value}\n", **more)


def devices(items):
    return service("deploy:\n  resources:\n    reservations:\n      devices:\n" + indent(dedent(items), " " * 8))


CONVERTIBLE = {
    "count": devices("- driver: nvidia  # why\n  count: 2\n  capabilities: [gpu]\n"),
    "ids": devices("- capabilities: [gpu]\n  device_ids: ['0', '3']\n"),
    "cdi": devices("- driver: cdi\n  device_ids: [nvidia.com/gpu=0]\n  capabilities: [gpu]\n"),
    "gpus": service("gpus:\n- driver: nvidia\n  count: 1\ncommand: run\n"),
    "runtime": service("runtime: nvidia\nenvironment:\n  NVIDIA_VISIBLE_DEVICES: 0,1\n", head="version: '2.3'\n"),
    "flow": "services: {app: {image: cuda, runtime: nvidia, environment: [A=b, NVIDIA_VISIBLE_DEVICES=0]}}",
    "empty deploy": service("deploy:\n\n# next\ngpus: [{count: 1}]\n"),
    "other resources": reserving("- discrete_resource_spec: {kind: ssd, value: 1}\n") + "    gpus: 1\n",
    "variables": service(
        "runtime: ${ENGINE:-nvidia}\nenvironment: ['NVIDIA_VISIBLE_DEVICES=${CARDS:-${GPUS:-2,3}}']\n"
    ),
    "driver variable": devices("- driver: ${VENDOR:-nvidia}\n  count: ${GPUS-2}\n  capabilities: [gpu]\n"),
    "device files": service("devices:\n  - /dev/nvidia1:/dev/nvidia0\n  - /dev/nvidiactl\n  - /dev/nvidia-uvm\n"),
    "cdi devices": service("devices: [nvidia.com/gpu=0, {source: nvidia.com/gpu=1, target: nvidia.com/gpu=1}]\n"),
    "said three times": service("runtime: nvidia\ngpus: [{count: 1}]\ndevices: [/dev/nvidia0]\n"),
    "video": devices("- driver: nvidia\n  count: 1\n  capabilities: [gpu, video]\n"),
    "shm": service("gpus: 1\nshm_size: 4gb  # for NCCL\nvolumes:\n- /data:/data\n", head="version: '3.5'\n"),
    "shm in brackets": service("gpus: 1\nshm_size: 1g\nvolumes: [/data:/data, ]\n"),
    "shared volumes and environment": dedent("""\
        x-base: &base
          image: cuda
          volumes: &volumes [/data:/data]
          environment: &environment
            NVIDIA_VISIBLE_DEVICES: all
            MODEL: small
        services:
          encode:
            <<: *base
            shm_size: 1g
            gpus: [{count: 1, capabilities: [video]}]
          train:
            <<: *base
            gpus: [{count: 2}]
        """),
    "shared by all": dedent("""\
        x-gpu: &gpu
          deploy:
            resources:
              reservations:
                devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
        services:
          one: {<<: *gpu, image: cuda}
          two:
            <<: *gpu
            image: cuda
        """),
    "shared by some": dedent("""\
        x-deploy: &deploy
          replicas: 2
          resources:
            limits: {memory: 1G}
        x-runtime: &runtime
          runtime: nvidia
        services:
          gpu:
            <<: [*runtime]
            image: "cuda:${TAG:-latest}"
            deploy: *deploy
            environment:
              - NVIDIA_VISIBLE_DEVICES=0
            command: |
              run  # not a comment
          web:
            image: 'nginx'
            deploy: *deploy
        """),
}

REJECTED_BY_DOCKER = [
    *(CONVERTIBLE[name] for name in ("count", "ids", "gpus", "flow")),
    count_of('"1"'),
    count_of("${N}"),
    count_of(1, head='version: "3.4"\n'),
    reserving("- named_resource_spec:\n    kind: gpu_t4\n    value: GPU-1\n"),
    reserving("- discrete_resource_spec:\n  kind: gpu_t4\n  value: 1\n"),
]
