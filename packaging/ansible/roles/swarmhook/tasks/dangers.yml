# Swarm looks over a node's tasks when its labels change, and over every node's when a manager takes the lead.
- name: Ask the manager which tasks are in danger
  ansible.builtin.command:
    argv: [swarmhook, status, --json]
  delegate_to: "{{ swarmhook_manager }}"
  register: swarmhook_status
  changed_when: false
  failed_when: false

- name: Stop if the manager cannot tell
  ansible.builtin.assert:
    that: _status.cluster.dangers is defined
    fail_msg: >-
      'swarmhook status' on {{ swarmhook_manager }} does not say which tasks are in danger.
      Check that it is a manager, and run this play on it first. {{ swarmhook_status.stderr | default('') }}
    quiet: true
  vars:
    _status: "{{ swarmhook_status.stdout | default('{}', true) | from_json }}"

- name: Stop if running tasks would be lost
  ansible.builtin.assert:
    that: _feared == []
    fail_msg: >-
      Docker on {{ inventory_hostname }} was left alone.
      {% for danger in _feared %}On {{ danger.node }}, {{ danger.message }}: {{ danger.fix }}. {% endfor %}
      To go on and lose those tasks, set swarmhook_accept_dangers=true.
    quiet: true
  vars:
    _dangers: "{{ (swarmhook_status.stdout | from_json).cluster.dangers | selectattr('tasks') | list }}"
    _anywhere: "{{ _dangers | selectattr('cause', 'eq', 'old-manager') | list }}"
    _here: "{{ _dangers | selectattr('node', 'eq', swarmhook_docker.Name) | list }}"
    # A restart drains this node first, so only the others' tasks are at stake.
    _feared: "{{ (_here if swarmhook_plan.node_update else _dangers | difference(_here)) | union(_anywhere) }}"
