# Each node needs Debian or Ubuntu, and Docker running under systemd. A node with GPUs also needs NVIDIA's driver and
# container toolkit. The role installs none of these, and needs root.

# The Debian package, as a path on the machine that runs Ansible. `make deb` builds it. Required.
swarmhook_package: ""

# The inventory name of a swarm manager, through which nodes are drained. It may have GPUs and be restarted itself.
# Required for the workers of a swarm.
swarmhook_manager: "{{ inventory_hostname }}"

# A machine without GPUs is recognised: it gets the package and the monitor, and unless it has a --device,
# its Docker is left alone. Set this to false to treat a machine that has GPUs in the same way.
swarmhook_has_gpus: true

# The node's whole set of choices, as arguments of `swarmhook configure`, one word to an item:
#     [--share, gpu_l4=4, --exclude, 0, --device, rdma=/dev/infiniband]
# For programs that deploy services and cannot reserve a GPU, add [--unreserved, open].
# Every choice that is not here returns to its default, so run with --check first on nodes that were set up by hand.
swarmhook_choices: []

# The arguments of `swarmhook monitor`, one word to an item, as in [--listen, "127.0.0.1:9477"].
swarmhook_monitor_options: []

# How long a node's jobs may take to end while it is paused, and then its tasks to leave once it is drained. After that
# the play stops, with Docker not restarted.
swarmhook_drain_seconds: 600

# After a restart, how long swarm may take to see the node again, and then to run the replicas that ran before.
swarmhook_return_seconds: 600

# A reload that changes labels, or the restart of a manager, can make swarm stop running GPU tasks. The play stops
# beforehand if `swarmhook status` names such a danger. Set this to true to go on and lose those tasks.
swarmhook_accept_dangers: false
