# One node's turn. Nothing has been written for Docker yet, so a node that stops here is as it was.
- name: Stop if another node has failed
  ansible.builtin.assert:
    that: _failed == []
    fail_msg: >-
      Docker on {{ inventory_hostname }} was left alone, because the play has failed on {{ _failed | join(', ') }}.
      Mend that, or leave it out with --limit, and run this again.
    quiet: true
  vars:
    _failed: "{{ ansible_play_hosts_all | difference(ansible_play_hosts) }}"

- name: Ask Docker about its swarm
  ansible.builtin.command:
    argv: [docker, info, "{{ swarmhook_as_json }}"]
  register: swarmhook_docker_info
  changed_when: false

- name: Stop at a node that cannot be drained
  ansible.builtin.assert:
    that:
      - swarmhook_docker.Swarm.LocalNodeState in ['active', 'inactive']
    fail_msg: >-
      {{ inventory_hostname }} is {{ swarmhook_docker.Swarm.LocalNodeState }} in its swarm.
      See why with 'docker info', and run this again once it is active.
    quiet: true

- name: Stop at a worker that has no manager to ask
  ansible.builtin.fail:
    msg: "{{ inventory_hostname }} is a worker. Set swarmhook_manager to the inventory name of one of its managers."
  when: swarmhook_is_in_a_swarm and not swarmhook_is_manager and swarmhook_manager == inventory_hostname

- name: Look for tasks that swarm would stop
  ansible.builtin.include_tasks: dangers.yml
  when:
    - swarmhook_is_in_a_swarm and not swarmhook_accept_dangers | bool
    - swarmhook_plan.node_update or (swarmhook_is_manager and swarmhook_plan.docker_needs == 'restart')

- name: Reload or restart Docker
  ansible.builtin.include_tasks: "{{ swarmhook_plan.docker_needs }}.yml"
