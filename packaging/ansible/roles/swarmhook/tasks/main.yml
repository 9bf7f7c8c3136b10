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

# Each pass of the loop is a whole turn for one node, whatever the play's `serial`.
- name: Have Docker take up the choices, one node at a time
  ansible.builtin.include_tasks: turn.yml
  loop: "{{ ansible_play_batch }}"
  loop_control:
    loop_var: swarmhook_turn
  when:
    - inventory_hostname == swarmhook_turn
    - not ansible_check_mode
    - swarmhook_has_gpus | bool
    - swarmhook_plan.docker_needs != 'nothing'

- name: Turn on the units
  ansible.builtin.import_tasks: units.yml
  when: swarmhook_is_installed
