# The manager that is asked may be the node that restarts, or need it for a majority, so each later question is retried.
- name: Ask the manager about the nodes
  ansible.builtin.command:
    argv: [docker, node, ls, "{{ swarmhook_as_json }}"]
  delegate_to: "{{ swarmhook_manager }}"
  register: swarmhook_node_list
  changed_when: false

- name: Stop at a node of another swarm
  ansible.builtin.fail:
    msg: "{{ swarmhook_manager }} does not know {{ inventory_hostname }}. Set swarmhook_manager to one of its managers."
  when: swarmhook_node_id not in swarmhook_nodes | map(attribute='ID')

- name: Stop at a manager that would come back locked
  ansible.builtin.fail:
    msg: >-
      {{ inventory_hostname }} manages a swarm with autolock, and would wait for its key after a restart.
      Drain it, run '{{ (swarmhook_configure + ['--restart']) | map('quote') | join(' ') }}' and 'docker swarm unlock'
      there, make it active, and run this again.
  when: swarmhook_docker.Swarm.Cluster.Spec.EncryptionConfig.AutoLockManagers | default(false)

- name: Stop at a manager that the swarm cannot spare
  ansible.builtin.fail:
    msg: >-
      The manager {{ _unreachable | map(attribute='Hostname') | join(', ') }} is unreachable, so a restart of
      {{ inventory_hostname }} could leave the swarm with no leader. Bring it back or demote it, and run this again.
  vars:
    _unreachable: "{{ swarmhook_nodes | selectattr('ManagerStatus', 'eq', 'Unreachable') | list }}"
  when: swarmhook_is_manager and _unreachable != []

- name: Note which services have all their replicas
  ansible.builtin.command:
    argv: "{{ swarmhook_list_services }}"
  delegate_to: "{{ swarmhook_manager }}"
  register: swarmhook_services_before
  changed_when: false

# A drain would send each job back to its beginning. A paused node gets no new one.
- name: Look for running jobs
  ansible.builtin.command:
    argv: "{{ swarmhook_list_jobs }}"
  register: swarmhook_jobs
  changed_when: false

- name: Let the running jobs end
  when: swarmhook_jobs.stdout != '' and swarmhook_availability != 'drain'
  block:
    - name: Pause the node
      ansible.builtin.command:
        argv: [docker, node, update, --availability=pause, "{{ swarmhook_node_id }}"]
      delegate_to: "{{ swarmhook_manager }}"
      changed_when: true

    - name: Wait for its jobs to end
      ansible.builtin.command:
        argv: "{{ swarmhook_list_jobs }}"
      register: swarmhook_jobs
      changed_when: false
      until: swarmhook_jobs.rc == 0 and swarmhook_jobs.stdout == ''
      retries: "{{ swarmhook_drain_seconds | int // swarmhook_poll_seconds + 1 }}"
      delay: "{{ swarmhook_poll_seconds }}"
  rescue:
    - name: Give the node back, with its jobs
      ansible.builtin.command:
        argv: "{{ swarmhook_give_back }}"
      delegate_to: "{{ swarmhook_manager }}"
      changed_when: true

    - name: Stop at jobs that still run
      ansible.builtin.fail:
        msg: >-
          Docker on {{ inventory_hostname }} was left alone, because {{ swarmhook_jobs.stdout_lines | join(' and ') }}.
          Raise swarmhook_drain_seconds, or drain the node yourself, which sends its jobs back into the queue.

- name: Drain the node
  ansible.builtin.command:
    argv: [docker, node, update, --availability=drain, "{{ swarmhook_node_id }}"]
  delegate_to: "{{ swarmhook_manager }}"
  register: swarmhook_drain
  changed_when: true
  until: swarmhook_drain.rc == 0
  delay: "{{ swarmhook_poll_seconds }}"
  when: swarmhook_availability != 'drain'

- name: Restart Docker while the node is drained
  block:
    - name: Wait for its tasks to leave
      ansible.builtin.command:
        argv: [docker, ps, --filter=label=com.docker.swarm.task.id, !unsafe "--format={{.Names}} is still running"]
      register: swarmhook_tasks
      changed_when: false
      until: swarmhook_tasks.rc == 0 and swarmhook_tasks.stdout == ''
      retries: "{{ swarmhook_drain_seconds | int // swarmhook_poll_seconds + 1 }}"
      delay: "{{ swarmhook_poll_seconds }}"

    - name: Write the choices and restart Docker
      ansible.builtin.command:
        argv: "{{ swarmhook_configure + ['--restart'] }}"
      changed_when: true

    - name: Ask Docker what it advertises now
      ansible.builtin.command:
        argv: [docker, info, "{{ swarmhook_as_json }}"]
      register: swarmhook_restarted
      changed_when: false

    # Or swarm could place tasks by what the node advertised before.
    - name: Wait for swarm to see the node as it is now
      ansible.builtin.command:
        argv: [docker, node, inspect, "{{ swarmhook_as_json }}", "{{ swarmhook_node_id }}"]
      delegate_to: "{{ swarmhook_manager }}"
      register: swarmhook_seen
      changed_when: false
      vars:
        _node: "{{ swarmhook_seen.stdout | from_json }}"
        _offered: "{{ _node.Description.Resources.GenericResources | default([]) }}"
        _advertised: "{{ (swarmhook_restarted.stdout | from_json).GenericResources or [] }}"
      until:
        - swarmhook_seen.rc == 0
        - _node.Status.State == 'ready'
        - _node.ManagerStatus.Reachability | default('reachable') == 'reachable'
        - _offered | map('to_json', sort_keys=true) | sort == _advertised | map('to_json', sort_keys=true) | sort
      retries: "{{ swarmhook_return_tries }}"
      delay: "{{ swarmhook_poll_seconds }}"

    - name: Examine the node
      ansible.builtin.command:
        argv: [swarmhook, doctor, --json]
      register: swarmhook_doctor
      changed_when: false
      failed_when: swarmhook_doctor.stdout == ''

    - name: Stop at a node that could not run GPU tasks
      ansible.builtin.fail:
        msg: "{% for finding in _faults %}{{ finding.message }}: {{ finding.fix }}. {% endfor %}"
      vars:
        _failures: "{{ (swarmhook_doctor.stdout | from_json).checks | selectattr('status', 'eq', 'fail') }}"
        # A failed card is out of service by itself, and the others can work.
        _faults: "{{ _failures | rejectattr('check', 'eq', 'health') | list }}"
      when: _faults != []

    - name: Give the node the availability that it had
      ansible.builtin.command:
        argv: "{{ swarmhook_give_back }}"
      delegate_to: "{{ swarmhook_manager }}"
      register: swarmhook_given_back
      changed_when: true
      until: swarmhook_given_back.rc == 0
      retries: "{{ swarmhook_return_tries }}"
      delay: "{{ swarmhook_poll_seconds }}"
      when: swarmhook_availability != 'drain'
  rescue:
    - name: Leave the node drained, and stop
      ansible.builtin.fail:
        msg: >-
          {{ inventory_hostname }} failed at '{{ ansible_failed_task.name }}', as shown above, and is left drained.
          Mend it and run this again. That keeps a drained node drained, so afterwards run
          'docker node update --availability {{ swarmhook_availability }} {{ swarmhook_node.Hostname }}' on a manager.

# Or the next drain could take a service's last replica, and a kind that no service reserves could spread to all nodes.
- name: Give the services time to recover
  vars:
    _before: "{{ swarmhook_services_before.stdout_lines | map('from_json') | list }}"
    _now: "{{ swarmhook_services.stdout_lines | map('from_json') | list }}"
    _whole: "{{ _before | selectattr('Replicas', 'match', swarmhook_all_replicas) | map(attribute='Name') | list }}"
    _short: "{{ _now | rejectattr('Replicas', 'match', swarmhook_all_replicas) | map(attribute='Name') | list }}"
    _harmed: "{{ _whole | intersect(_short) }}"
  # A paused node takes no task back, so those that fit nowhere else stay pending.
  when: swarmhook_availability == 'active'
  block:
    - name: Wait for the services to have their replicas again
      ansible.builtin.command:
        argv: "{{ swarmhook_list_services }}"
      delegate_to: "{{ swarmhook_manager }}"
      register: swarmhook_services
      changed_when: false
      until: swarmhook_services.rc == 0 and _harmed == []
      retries: "{{ swarmhook_return_tries }}"
      delay: "{{ swarmhook_poll_seconds }}"
  rescue:
    - name: Stop at services that did not recover
      ansible.builtin.fail:
        msg: >-
          {{ inventory_hostname }} is active again, but {{ _harmed | join(', ') or 'a service' }} still lacks replicas.
          See why with 'swarmhook explain SERVICE' on a manager. Run this again to go on with the next node.
