"""The services whose tasks run without a GPU because they reserved none. Pure."""

from collections.abc import Iterable

from swarmhook.base.errors import Problem
from swarmhook.base.words import listed
from swarmhook.node.reports import Report
from swarmhook.runtime.toolkit import OPT_OUT, VISIBLE_DEVICES, takes_open_cards

from .placement import update_command
from .state import Service, Swarm, Task


def find(swarm: Swarm, reports: Iterable[Report]) -> dict[str, Problem]:
    """By the service's name. Only the last run in each place counts, so a service that was mended is not named."""
    denied = {container for report in reports for container in report.denied}
    has_run = sorted((task for task in swarm.tasks if task.container), key=lambda task: task.created)
    latest = {(task.service.id, task.place): task for task in has_run}
    by_service: dict[str, list[Task]] = {}
    for task in latest.values():
        if task.container[:12] in denied and task.service.raw and not _reserves_gpus(swarm, task.service):
            by_service.setdefault(task.service.name, []).append(task)
    return {name: _problem(swarm, tasks) for name, tasks in sorted(by_service.items())}


def _reserves_gpus(swarm: Swarm, service: Service) -> bool:
    return any(number and kind in swarm.nvidia_kinds for kind, number in service.wants.items())


def _problem(swarm: Swarm, tasks: list[Task]) -> Problem:
    service = tasks[0].service
    nodes = [node for node in swarm.nodes if any(task.node_id == node.id for task in tasks)]
    kinds = [kind for node in nodes for kind in node.gpu_kinds if kind in swarm.nvidia_kinds]
    reserve = update_command(service, f"--generic-resource-add {kinds[0] if kinds else 'KIND'}=1")
    message = f"the service {service.name} got no GPU on {listed([node.name for node in nodes])}"
    if takes_open_cards(service.variables, ""):
        return Problem(f"{message}, because none was open", f"reserve one with {reserve}", "warn")
    fix = (
        f"reserve one with {reserve}. If what deploys it cannot send a reservation, give it {OPT_OUT}=open, or run "
        f"'sudo swarmhook configure --unreserved open' on the nodes. If it needs no GPU, give it {VISIBLE_DEVICES}=void"
    )
    return Problem(f"{message}, because it reserves none", fix, "warn")
