# Not `configure --restart`, which would follow a reload that failed with a restart, under the node's tasks.
- name: Write the choices
  ansible.builtin.command:
    argv: "{{ swarmhook_configure }}"
  register: swarmhook_written
  changed_when: swarmhook_written.rc == 0
  failed_when: swarmhook_written.rc != 0 and not swarmhook_wants_restart_flag
  when: swarmhook_plan.changed

# Some changes, such as taking the hook out, are written only with --restart. That is safe only on a drained node.
- name: Write the choices with leave to restart
  ansible.builtin.include_tasks: restart.yml
  when: swarmhook_wants_restart_flag

- name: Have Docker take up the choices by a reload
  when: not swarmhook_wants_restart_flag
  block:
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
