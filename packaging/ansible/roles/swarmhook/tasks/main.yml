- name: Check the variables
  ansible.builtin.import_tasks: variables.yml

- name: Install the package
  ansible.builtin.import_tasks: package.yml

- name: Declare the node's choices
  ansible.builtin.import_tasks: choices.yml
  when: swarmhook_has_gpus | bool and swarmhook_is_installed

# Under the strategy "free" the turns below would overlap. Ansible refuses a pause there, even one that is skipped.
- name: Insist on the linear strategy
  ansible.builtin.pause:
  when: false

- name: Note whether Docker has something to take up
  ansible.builtin.set_fact:
    swarmhook_needs_a_turn: "{{ _has_a_plan and not ansible_check_mode and swarmhook_plan.docker_needs != 'nothing' }}"
  vars:
    _has_a_plan: "{{ swarmhook_planned is not skipped }}"

# Each pass of the loop is a whole turn for one node, whatever the play's `serial`.
- name: Have Docker take up the choices, one node at a time
  ansible.builtin.include_tasks: queue.yml
  loop: >-
    {{ ansible_play_batch | map('extract', hostvars) | selectattr('swarmhook_needs_a_turn', 'defined')
       | selectattr('swarmhook_needs_a_turn') | map(attribute='inventory_hostname') | list }}
  loop_control:
    loop_var: swarmhook_turn
  when: swarmhook_needs_a_turn

- name: Run the monitor with its options
  ansible.builtin.import_tasks: monitor.yml
  when: swarmhook_is_installed and '--no-monitor' not in swarmhook_choices
