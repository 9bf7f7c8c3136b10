"""A job's service, in each state of the job. Pure.

Scaling a service down deletes its logs. So a job is stopped by a constraint that no node meets, and the task that then
waits in its place reserves nothing. Any other change to the task's template would run a finished job again.
"""

import copy
from dataclasses import replace

from swarmhook.runtime.docker_records import GRACE_LABEL, JOB_LABEL, OWNER_LABEL
from swarmhook.swarm.state import MEASURES, Json, Node

from .record import FORMAT, RUN_LABEL, Job, Place, Record
from .rooms import wants_of

_NOWHERE = "node.id==stopped-by-swarmhook"
_RANK_VARIABLES = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT")
# Below the ports that the kernel hands out.
_PORTS = range(29500, 32000)


def new(name: str, record: Record, template: Json) -> Json:
    template = copy.deepcopy(template)
    container = template["ContainerSpec"]
    grace = str(container["StopGracePeriod"] // 10**9)
    container["Labels"] = {**container["Labels"], JOB_LABEL: name, OWNER_LABEL: record.owner, GRACE_LABEL: grace}
    template["RestartPolicy"] = {"Condition": "none"}
    if record.need.nodes > 1:
        # Ranks need no overlay network then, and reach each other at the full speed of their nodes.
        template["Networks"] = [{"Target": "host"}]
    return {
        "Name": name,
        "Labels": {JOB_LABEL: _encoded(record)},
        "TaskTemplate": template,
        "Mode": {"Replicated": {"Replicas": 0}},
        "UpdateConfig": {"Parallelism": 0, "FailureAction": "continue"},
        "EndpointSpec": {"Mode": "dnsrr"},  # or each waiting job would use up an address
    }


def _encoded(record: Record) -> str:
    return FORMAT.encode(record).decode().strip()


def admitted(record: Record, place: Place, ports_in_use: set[int], now: float) -> Record:
    port = next(port for port in _PORTS if port not in ports_in_use) if len(place.nodes) > 1 else 0
    return replace(
        record, state="starting", run=record.run + 1, place=place, port=port, admitted=now, passed=0, note=""
    )


def must_be_stopped(job: Job, record: Record) -> bool:
    """A job of one node that has ended by itself is left as it is, unless swarm has made another task for it."""
    if record.is_active or RUN_LABEL not in job.service.template["ContainerSpec"].get("Labels", {}):
        return False
    has_all_ended = bool(job.ranks) and all(task.has_ended for task in job.ranks)
    return not (record.has_ended and has_all_ended and record.need.nodes == 1)


def with_record(job: Job, record: Record, nodes: list[Node]) -> Json:
    spec: Json = copy.deepcopy(job.service.raw["Spec"])
    spec["Labels"][JOB_LABEL] = _encoded(record)
    template = spec["TaskTemplate"]
    if record.run != job.record.run and record.place:
        spec["Mode"] = {"Replicated": {"Replicas": len(record.place.nodes)}}
        _start(template, record, record.place, nodes)
    elif must_be_stopped(job, record):
        template["Placement"] = {"Constraints": [_NOWHERE]}
        template["Resources"].pop("Reservations", None)
        del template["ContainerSpec"]["Labels"][RUN_LABEL]
    return spec


def _start(template: Json, record: Record, place: Place, nodes: list[Node]) -> None:
    wants = wants_of(record.need, place.kind, place.units)
    kinds = [{"DiscreteResourceSpec": {"Kind": kind, "Value": wants[kind]}} for kind in wants if kind not in MEASURES]
    reservations: Json = {"GenericResources": kinds}
    reservations.update((key, amount) for key, amount in wants.items() if key in MEASURES)
    template.setdefault("Resources", {})["Reservations"] = reservations

    first = next(node for node in nodes if node.id == place.nodes[0])
    if len(place.nodes) == 1:
        template["Placement"] = {"Constraints": [f"node.id=={first.id}"]}
        values = ["0", "1", "127.0.0.1", str(_PORTS.start)]
    else:
        # Constraints know no "or", and templates no arithmetic.
        others = [f"node.id!={node.id}" for node in nodes if node.id not in place.nodes]
        template["Placement"] = {"Constraints": others, "MaxReplicas": 1}
        rank = "".join(f'{{{{if eq .Node.ID "{node}"}}}}{rank}{{{{end}}}}' for rank, node in enumerate(place.nodes))
        values = [rank, str(len(place.nodes)), first.address, str(record.port)]

    container = template["ContainerSpec"]
    container["Labels"][RUN_LABEL] = str(record.run)
    own = [entry for entry in container.get("Env", ()) if entry.partition("=")[0] not in _RANK_VARIABLES]
    container["Env"] = own + [f"{name}={value}" for name, value in zip(_RANK_VARIABLES, values, strict=True)]
