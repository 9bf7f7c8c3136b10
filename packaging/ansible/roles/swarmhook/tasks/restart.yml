# `configure --restart` would refuse this too, but only after the drain.
- name: Stop at a unit that has changed on disk
  ansible.builtin.fail:
    msg: >-
      docker.service on {{ inventory_hostname }} has changed on disk, so a restart would use its old flags.
      Run 'systemctl daemon-reload' there while no GPU job is running, and run this again.
  when: "'NeedDaemonReload=yes' in swarmhook_docker_unit.stdout_lines"

- name: Restart Docker on a node that is in no swarm
  ansible.builtin.command:
    argv: "{{ swarmhook_configure + ['--restart'] }}"
  changed_when: true
  when: not swarmhook_is_in_a_swarm

- name: Drain the node, restart Docker, and give the node back
  ansible.builtin.include_tasks: drained.yml
  when: swarmhook_is_in_a_swarm
