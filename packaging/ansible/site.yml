# ansible-playbook -i inventory.yml site.yml --check    says what it would do
# ansible-playbook -i inventory.yml site.yml
- name: Set up swarmhook
  hosts: managers:gpu_workers
  become: true
  gather_facts: false
  roles:
    - swarmhook
