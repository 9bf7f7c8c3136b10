"""CDI specs in the shapes that AMD's and Intel's tools write."""


def amd_spec(nodes_by_card, kfd):
    """Each card has the shared /dev/kfd among its own nodes, and "all" has every node."""

    def device(name, nodes):
        return {"name": name, "containerEdits": {"deviceNodes": [*nodes, kfd]}}

    devices = [device(str(number), nodes) for number, nodes in enumerate(nodes_by_card)]
    everything = device("all", [node for nodes in nodes_by_card for node in nodes])
    return {"cdiVersion": "0.6.0", "kind": "amd.com/gpu", "devices": [*devices, everything]}


def intel_spec(nodes_by_name):
    devices = [{"name": name, "containerEdits": {"deviceNodes": nodes}} for name, nodes in nodes_by_name.items()]
    return {"cdiVersion": "0.5.0", "kind": "intel.com/gpu", "devices": devices}
