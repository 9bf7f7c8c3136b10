- name: Check that the package is named
  ansible.builtin.assert:
    that: swarmhook_package | length > 0
    fail_msg: Set swarmhook_package to the path of the Debian package, which 'make deb' builds.
    quiet: true

- name: Check that arguments are lists
  ansible.builtin.assert:
    that:
      - swarmhook_choices is sequence and swarmhook_choices is not string and swarmhook_choices is not mapping
      - swarmhook_monitor_options is sequence and swarmhook_monitor_options is not string
      - swarmhook_monitor_options is not mapping
    fail_msg: Write swarmhook_choices and swarmhook_monitor_options as lists of words, as in [--share, 6GB].
    quiet: true

- name: Check that the choices are only choices
  ansible.builtin.assert:
    that: _refused == []
    fail_msg: >-
      Take {{ _refused | join(' and ') }} out of swarmhook_choices.
      It holds only the choices that 'swarmhook configure' remembers, and none of those has a $ or a ~.
    quiet: true
  vars:
    # --restart would stop the tasks of every node at once. Ansible expands $ and ~ in arguments, even with no shell.
    _pattern: ^--(restart|undo|remove|check|dry-run|fail-if-pending|root|help)(=|$)|[$~]
    _refused: "{{ swarmhook_choices | map('string') | select('search', _pattern) | list }}"
