# Not `configure --restart`, which would follow a reload that failed with a restart, under the node's tasks.
- name: Write the choices
  ansible.builtin.command:
    argv: "{{ swarmhook_configure }}"
  changed_when: true
  when: swarmhook_plan.changed

- name: Reload Docker
  ansible.builtin.systemd:
    name: docker.service
    state: reloaded

- name: Wait for Docker to take up the choices
  ansible.builtin.command:
    argv: "{{ swarmhook_configure + ['--check', '--fail-if-pending'] }}"
  register: swarmhook_reloaded
  changed_when: false
  until: swarmhook_reloaded.rc == 0
  retries: 10
  delay: "{{ swarmhook_poll_seconds }}"
