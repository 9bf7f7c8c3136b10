# roles/swarmhook/defaults/main.yml explains each variable.
all:
  vars:
    swarmhook_package: "{{ playbook_dir }}/../../dist/swarmhook_0.4.0_all.deb"
    swarmhook_manager: manager1

managers:
  hosts:
    manager1:

gpu_workers:
  hosts:
    gpu1:
    gpu2:
      swarmhook_choices: [--kind, gpu_6gb, --share, 6GB]
