# Every waiting node includes this file for every turn. If each included only its own turn, Ansible would order the
# turns by which node answered first, and not as the inventory does.
- name: Take the turn of {{ swarmhook_turn }}
  ansible.builtin.include_tasks: turn.yml
  when: inventory_hostname == swarmhook_turn
