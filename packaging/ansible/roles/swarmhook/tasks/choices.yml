# Not `docker info`, which would start a Docker that someone has stopped.
- name: Check that Docker runs
  ansible.builtin.command:
    argv: [systemctl, show, --property=ActiveState, --property=NeedDaemonReload, docker.service]
  register: swarmhook_docker_unit
  check_mode: false
  changed_when: false

- name: Stop at a Docker that does not run
  ansible.builtin.fail:
    msg: Docker is not running on {{ inventory_hostname }}. Start it with 'systemctl start docker', and run this again.
  when: "'ActiveState=active' not in swarmhook_docker_unit.stdout_lines"

- name: Compare the node with its choices
  ansible.builtin.command:
    argv: "{{ swarmhook_configure + ['--dry-run', '--json'] }}"
  register: swarmhook_planned
  check_mode: false
  changed_when: false

- name: Stop at a Docker that does not answer
  ansible.builtin.fail:
    msg: Docker runs on {{ inventory_hostname }} but does not answer. See why with 'journalctl -u docker'.
  when: swarmhook_plan.docker_needs is none

# After the drain, configure could no longer see the tasks that this is about.
- name: Stop at containers that would lose their GPUs
  ansible.builtin.fail:
    msg: "On {{ inventory_hostname }}, {{ _losses | first }}. An option goes in swarmhook_choices."
  vars:
    _losses: "{{ swarmhook_plan.warnings | select('search', 'would lose one at the next start; |would get no GPU once .*; ') | list }}"
  when: _losses != []

- name: Show what differs
  ansible.builtin.debug:
    msg:
      docker: "{{ swarmhook_outlook[swarmhook_plan.docker_needs] }}"
      files: "{{ swarmhook_plan.files | map(attribute='path') | list }}"
      diff: "{{ (_settings | map(attribute='diff') | join).splitlines() }}"
      warnings: "{{ swarmhook_plan.warnings }}"
  vars:
    _settings: "{{ swarmhook_plan.files | selectattr('path', 'search', '[.](toml|json)$') }}"
  changed_when: ansible_check_mode
  when: swarmhook_plan.changed or swarmhook_plan.docker_needs != 'nothing'

- name: Write the choices that do not concern Docker
  ansible.builtin.command:
    argv: "{{ swarmhook_configure }}"
  changed_when: true
  when: swarmhook_plan.changed and swarmhook_plan.docker_needs == 'nothing'
