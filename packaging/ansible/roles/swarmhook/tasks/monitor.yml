- name: Ask whether the monitor starts at boot
  ansible.builtin.command:
    argv: [systemctl, is-enabled, swarmhook-monitor]
  register: swarmhook_enabled
  check_mode: false
  changed_when: ansible_check_mode and swarmhook_enabled.stdout != 'enabled'
  failed_when: false

# With --root, systemctl only makes the link. Otherwise it reloads systemd, which can take the GPUs from containers.
- name: Start the monitor at boot where configure does not run
  ansible.builtin.command:
    argv: [systemctl, --root=/, enable, swarmhook-monitor]
  changed_when: true
  when: swarmhook_enabled.stdout != 'enabled'

- name: Write the monitor's options
  ansible.builtin.copy:
    dest: /etc/default/swarmhook-monitor
    content: |
      # Written by Ansible, from swarmhook_monitor_options.
      OPTIONS={{ _words | join(' ') | quote }}
    mode: "644"
  vars:
    # systemd unquotes twice: when it reads the file, and when it splits the variable.
    _words: "{{ swarmhook_monitor_options | map('string') | map('to_json', ensure_ascii=false) | list }}"
  register: swarmhook_options

- name: Note the monitor's last report
  ansible.builtin.stat:
    path: "{{ swarmhook_report }}"
  register: swarmhook_report_before

- name: Run the monitor
  ansible.builtin.systemd:
    name: swarmhook-monitor.service
    state: "{{ 'restarted' if swarmhook_options is changed else 'started' }}"
  register: swarmhook_monitor

# systemd calls it started even if it ends at once, as it does for a mistake in its options.
- name: See that the monitor works
  when: swarmhook_monitor is changed and not ansible_check_mode
  block:
    - name: Wait for a new report
      ansible.builtin.stat:
        path: "{{ swarmhook_report }}"
      register: swarmhook_report_now
      until: swarmhook_report_now.stat.mtime | default(0) != swarmhook_report_before.stat.mtime | default(0)
      retries: 30
      delay: "{{ swarmhook_poll_seconds }}"
  rescue:
    - name: Stop at a monitor that does not report
      ansible.builtin.fail:
        msg: The monitor on {{ inventory_hostname }} does not report. See why with 'journalctl -u swarmhook-monitor'.
