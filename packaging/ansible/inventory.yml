# roles/swarmhook/defaults/main.yml explains each variable.
all:
  vars:
    swarmhook_package: "{{ playbook_dir }}/../../dist/swarmhook_0.2.0_all.deb"
    swarmhook_manager: manager1

managers:
  hosts:
    manager1:
  vars:
    swarmhook_has_gpus: false

gpu_workers:
  hosts:
    gpu1:
    gpu2:
      swarmhook_choices: [--counts, --kind, gpu_6gb, --share, 6GB]
  vars:
    swarmhook_choices: [--counts]
