"""Whether a node suits a service, by swarm's own rules and whatever units are free there. Pure."""

from swarmhook.engine.client import dig

from . import constraints
from .state import Node, Service, Task, architecture_of


def suits(service: Service, node: Node) -> bool:
    return (
        node.is_open
        and all(kind in node.resources and node.total(kind) >= number for kind, number in service.wants.items())
        and has_its_platform(service, node)
        and constraints.allow(service.constraints, node)
        and not holders_of_its_ports(service, node)
    )


def has_its_platform(service: Service, node: Node) -> bool:
    """An image that names no system or no architecture runs on any."""
    supported, actual = dig(service.template, "Placement", "Platforms"), dig(node.raw, "Description", "Platform")
    return not supported or any(
        architecture_of(each) in ("", architecture_of(actual)) and each.get("OS", "") in ("", dig(actual, "OS"))
        for each in supported
    )


def holders_of_its_ports(service: Service, node: Node) -> list[Task]:
    wanted = service.host_ports
    return [task for task in node.tasks if task.is_holding and wanted & task.service.host_ports] if wanted else []


def replicas_left(service: Service, node: Node) -> int | None:
    """How many more of its tasks the node may have, or None if there is no limit."""
    limit: int | None = dig(service.template, "Placement", "MaxReplicas")
    return limit - sum(task.service is service and task.is_holding for task in node.tasks) if limit else None
