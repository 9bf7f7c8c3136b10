- name: Make a folder for the package
  ansible.builtin.file:
    path: "{{ swarmhook_kept_package | dirname }}"
    state: directory
    mode: "755"

# The node keeps the file, by which a new build of the same version is noticed.
- name: Copy the package
  ansible.builtin.copy:
    src: "{{ swarmhook_package }}"
    dest: "{{ swarmhook_kept_package }}"
    mode: "644"
  register: swarmhook_copy

- name: Ask which version is installed
  ansible.builtin.command:
    argv: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", swarmhook]
  register: swarmhook_present
  check_mode: false
  changed_when: false
  failed_when: swarmhook_present.rc > 1

- name: Ask which version the file holds
  ansible.builtin.command:
    argv: [dpkg-deb, --show, "--showformat=installed ${Version}", "{{ swarmhook_kept_package }}"]
  register: swarmhook_wanted
  check_mode: false
  changed_when: false
  when: swarmhook_copy is not changed

- name: Install the file
  when: swarmhook_copy is changed or swarmhook_present.stdout != swarmhook_wanted.stdout
  block:
    - name: Run dpkg
      ansible.builtin.command:
        argv: [dpkg, --install, "{{ swarmhook_kept_package }}"]
      changed_when: true
      when: not ansible_check_mode

    - name: Say what is left unchecked
      ansible.builtin.debug:
        msg: The package would be installed. Until it is, the node's choices and units cannot be checked.
      changed_when: true
      when: ansible_check_mode
      register: swarmhook_would_install
  rescue:
    - name: Remove the file, so that the next run tries again
      ansible.builtin.file:
        path: "{{ swarmhook_kept_package }}"
        state: absent

    - name: Stop at a package that did not install
      ansible.builtin.fail:
        msg: "dpkg did not install {{ swarmhook_package }}: {{ ansible_failed_result.stderr | default('') }}"

- name: Note whether the package can be used
  ansible.builtin.set_fact:
    swarmhook_is_installed: "{{ swarmhook_would_install is skipped }}"
