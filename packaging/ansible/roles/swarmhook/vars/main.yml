# Not settings: names for what the tasks have found out.

swarmhook_kept_package: /var/cache/swarmhook/swarmhook.deb
swarmhook_report: /run/swarmhook/report/report.json
swarmhook_poll_seconds: 2
swarmhook_return_tries: "{{ swarmhook_return_seconds | int // swarmhook_poll_seconds + 1 }}"
# These braces are Docker's.
swarmhook_as_json: !unsafe "--format={{json .}}"

swarmhook_configure: "{{ ['swarmhook', 'configure', '--exact'] + swarmhook_choices | map('string') | list }}"
swarmhook_plan: "{{ swarmhook_planned.stdout | from_json }}"
swarmhook_wants_restart_flag: "{{ 'add --restart' in swarmhook_written.stderr | default('') }}"
swarmhook_outlook:
  nothing: Docker needs neither a reload nor a restart.
  reload: Docker needs a reload, for which the node is not drained unless configure insists on --restart.
  restart: Docker needs a restart, for which the node is drained.

swarmhook_docker: "{{ swarmhook_docker_info.stdout | from_json }}"
swarmhook_node_id: "{{ swarmhook_docker.Swarm.NodeID }}"
swarmhook_is_in_a_swarm: "{{ swarmhook_docker.Swarm.LocalNodeState != 'inactive' }}"
swarmhook_is_manager: "{{ swarmhook_docker.Swarm.ControlAvailable }}"

swarmhook_nodes: "{{ swarmhook_node_list.stdout_lines | map('from_json') | list }}"
# The node's own row, from before the drain.
swarmhook_node: "{{ swarmhook_nodes | selectattr('ID', 'eq', swarmhook_node_id) | first }}"
swarmhook_availability: "{{ swarmhook_node.Availability | lower }}"
swarmhook_give_back: [docker, node, update, "--availability={{ swarmhook_availability }}", "{{ swarmhook_node_id }}"]

swarmhook_list_services: [docker, service, ls, --filter=mode=replicated, "{{ swarmhook_as_json }}"]
# As Docker shows a service that has all its replicas: "3/3", or "3/3 (max 1 per node)".
swarmhook_all_replicas: '(\d+)/\1\b'

swarmhook_list_jobs: [docker, ps, --filter=label=swarmhook.job, !unsafe "--format=the job {{.Label \"swarmhook.job\"}} still runs"]
