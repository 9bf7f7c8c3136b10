"""A job's service, in each state of the job. Pure.

A job is stopped by a constraint that no node meets, and the task that then waits in its place reserves nothing. Scaling
it down would also delete its container, perhaps before the node has read how that ended.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace

from swarmhook.base.labels import GRACE_LABEL, JOB_LABEL, OWNER_LABEL, RUN_LABEL
from swarmhook.base.shapes import Json
from swarmhook.swarm import services
from swarmhook.swarm.state import MEASURES, Service

from .job import LABEL_FORMAT, Job
from .kept_output import DOCKER_FILE_MEGABYTES
from .record import Place, Record, Run
from .runs import Cluster

# The queue sets each of these, unless the job's owner has.
VARIABLES = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
HOST_NETWORK = "host"

_NOWHERE = {"Constraints": ["node.id==stopped-by-swarmhook"]}
# Below the ports that the kernel hands out.
_PORTS = range(29500, 32000)


def new(name: str, record: Record, template: Json, ports: list[Json] | None = None) -> Json:
    template = copy.deepcopy(template)
    container = template["ContainerSpec"]
    grace = str(container["StopGracePeriod"] // 10**9)
    container["Labels"] = {**container["Labels"], JOB_LABEL: name, OWNER_LABEL: record.owner, GRACE_LABEL: grace}
    template["RestartPolicy"] = {"Condition": "none"}
    template["Placement"] = _NOWHERE
    return {
        "Name": name,
        "Labels": {JOB_LABEL: _encoded(record)},
        "TaskTemplate": template,
        "Mode": {"Replicated": {"Replicas": 0}},
        "UpdateConfig": {"Parallelism": 0, "FailureAction": "continue"},
        "EndpointSpec": {"Mode": "dnsrr", "Ports": ports},  # in another mode each waiting job would take an address
    }


def _encoded(record: Record) -> str:
    return LABEL_FORMAT.encode(record).decode().strip()


def admitted(record: Record, place: Place, ports_in_use: set[int], now: float) -> Record:
    port = next(port for port in _PORTS if port not in ports_in_use)
    run = Run(record.last_run.number + 1 if record.last_run else 1, place, now, port)
    return replace(record, passed=0, runs=(*(each for each in record.runs if not each.never_began), run))


def must_be_stopped(service: Service, record: Record) -> bool:
    return not record.active_run and RUN_LABEL in service.template["ContainerSpec"].get("Labels", {})


def with_record(job: Job, record: Record, cluster: Cluster | None = None) -> Json:
    """The cluster is needed only to start a run."""
    assert job.service
    spec: Json = copy.deepcopy(job.service.raw["Spec"])
    spec["Labels"][JOB_LABEL] = _encoded(record)
    template = spec["TaskTemplate"]
    if cluster and record.active_run and not job.record.active_run:
        spec["Mode"] = {"Replicated": {"Replicas": len(record.active_run.place.nodes)}}
        _start(template, record, record.active_run, cluster)
    elif must_be_stopped(job.service, record):
        template["Placement"] = _NOWHERE
        template["Resources"].pop("Reservations", None)
        del template["ContainerSpec"]["Labels"][RUN_LABEL]
    return spec


def _start(template: Json, record: Record, run: Run, cluster: Cluster) -> None:
    wants = {run.place.kind: run.place.units, **dict(record.need.others)}
    kinds = [{"DiscreteResourceSpec": {"Kind": kind, "Value": wants[kind]}} for kind in wants if kind not in MEASURES]
    reservations: Json = {"GenericResources": kinds}
    reservations.update((key, amount) for key, amount in wants.items() if key in MEASURES)
    template.setdefault("Resources", {})["Reservations"] = reservations
    if len(run.place.nodes) == 1:
        template["Placement"] = {"Constraints": [f"node.id=={run.place.nodes[0]}"]}
    else:
        # Constraints know no "or".
        others = [f"node.id!={node_id}" for node_id in cluster.nodes if node_id not in run.place.nodes]
        template["Placement"] = {"Constraints": others, "MaxReplicas": 1}
    template["LogDriver"] = services.log_driver(DOCKER_FILE_MEGABYTES)

    container = template["ContainerSpec"]
    container["Labels"][RUN_LABEL] = str(run.number)
    # An image's check is for its server, and swarm would stop a job that does other work.
    container["Healthcheck"] = {"Test": ["NONE"]}
    replaced = set(VARIABLES) - set(record.own_variables)
    kept = [entry for entry in container.get("Env") or () if entry.partition("=")[0] not in replaced]
    container["Env"] = kept + [
        f"{name}={value}" for name, value in _variables(run, cluster).items() if name in replaced
    ]


def _variables(run: Run, cluster: Cluster) -> dict[str, str]:
    nodes = run.place.nodes
    variables = {"NODE_RANK": "0", "NNODES": str(len(nodes)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(run.port)}
    if len(nodes) == 1:
        return variables
    variables["NODE_RANK"] = _by_node({node_id: str(rank) for rank, node_id in enumerate(nodes)})
    variables["MASTER_ADDR"] = cluster.nodes[nodes[0]].address
    # Left to themselves, NCCL takes the first interface, which may be a container's, and Gloo the host name's.
    interfaces = {node_id: cluster.reports[node_id].interface for node_id in nodes}
    if all(name.replace("-", "").replace(".", "").replace("_", "").isalnum() for name in interfaces.values()):
        variables["GLOO_SOCKET_IFNAME"] = _by_node(interfaces)
        variables["NCCL_SOCKET_IFNAME"] = "=" + _by_node(interfaces)  # without the sign, it is only a prefix
    return variables


def _by_node(values: Mapping[str, str]) -> str:
    """A template that swarm turns into each node's own value."""
    return "".join(f'{{{{if eq .Node.ID "{node_id}"}}}}{value}{{{{end}}}}' for node_id, value in values.items())
