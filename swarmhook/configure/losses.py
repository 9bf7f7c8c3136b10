"""Who would lose a GPU by a change, or be stopped by it. `configure` names them before that happens."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmhook.base import ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.labels import JOB_LABEL
from swarmhook.base.words import listed
from swarmhook.engine import client, containers, resources
from swarmhook.engine.client import dig
from swarmhook.node import occupants, survey
from swarmhook.node.offers import Offers
from swarmhook.node.settings import Settings
from swarmhook.node.survey import Survey
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import spec, task_store, toolkit
from swarmhook.swarm import constraints, state

from . import counts
from .setup import Setup

if TYPE_CHECKING:
    import docker

_MOST_NAMES = 12


@dataclass(frozen=True)
class _Service:
    """A service that can have tasks on this node, whether or not one runs now."""

    name: str
    image: str
    env: dict[str, str]  # with the image's own, where this node has the image
    reserves: dict[str, int]  # by variable


def of_gpus(
    setup: Setup, inventory: Inventory, old: Settings, new: Settings, offers: Offers
) -> tuple[list[Problem], list[str]]:
    """Reasons to ask the owner first, because someone would lose a GPU, and warnings about those who keep one."""
    policy = new.choices.unreserved_policy
    is_new_policy = (policy, new.choices.has_open_cards) != (old.choices.unreserved_policy, old.choices.has_open_cards)
    running = resources.group(setup.running_resources())
    newly_counted = [
        kind for kind, offer in offers.items() if offer.count and resources.count_in(running.get(kind, ["0"])) is None
    ]
    if policy == "allow" or not new.choices.has_safe_defaults or not (is_new_policy or newly_counted):
        return [], []
    services = _services(setup)
    refusals, warnings = _of_zero_reservations(services, newly_counted)
    if is_new_policy:
        losers, keepers = _by_the_policy(setup, survey.survey(setup.root, inventory=inventory), new, services)
        refusals += [_loss(losers, policy)] if losers else []
        if keepers:
            warnings.append(
                f"no task gets a card while {listed(sorted(keepers), _MOST_NAMES)} has it with no reservation; "
                f"a container that only watches the GPUs should set {toolkit.OPT_OUT}=allow"
            )
    return refusals, warnings


def _loss(names: set[str], policy: str) -> Problem:
    message = f"{listed(sorted(names), _MOST_NAMES)} reserved no GPU and would lose one at the next start"
    fix = (
        f"give each a reservation and add --unreserved {policy}, add --unreserved open if what deploys it cannot "
        "reserve, or add --unreserved allow to keep things as they are"
    )
    if policy == "open":
        fix = "give each a reservation, since a card that a task holds is no longer open to it"
    return Problem(message, fix)


def _by_the_policy(setup: Setup, node: Survey, new: Settings, services: list[_Service]) -> tuple[set[str], set[str]]:
    """The names of those who would lose a card, and of those who would keep tasks off one."""
    policy = new.choices.unreserved_policy
    leases = [lease for lease in node.leases() if not lease.get("is_open")]
    holders = {lease["container"] for lease in leases}
    closed = set(ids.gpus_of(unit for lease in leases for unit in lease["units"]))
    closed |= {uuid for uuid, card in node.table.gpus.items() if card.state in ("cordoned", "failed")}
    known = {container.id: container for container in setup.containers}
    by_name = {service.name: service for service in services}
    losers: set[str] = set()
    keepers: set[str] = set()
    for each in occupants.of_running_containers(node, leases):
        if each.container in holders or set(each.variables) & set(new.runtime["gpu_variables"]):
            continue
        container = known.get(each.container) or containers.Container(each.container)
        service = by_name.pop(container.service, None) if container.task else None
        if each.way in ("monitoring", "privileged") or (service and 0 in service.reserves.values()):
            continue
        has_a_claim = each.way != "image" or toolkit.takes_open_cards(container.env, policy)
        is_kept = has_a_claim and new.choices.has_open_cards
        if is_kept:
            keepers.add(container.short_name)
        if not is_kept or closed.intersection(each.gpus):
            losers.add(container.short_name)
    if node.settings.exposes_gpus() or node.settings.choices.unreserved_policy == "open":
        for service in filter(_relies_on_its_variable, by_name.values()) if _serves_the_variable(setup) else ():
            is_kept = toolkit.takes_open_cards(service.env, policy) and new.choices.has_open_cards
            (keepers if is_kept else losers).add(service.name)
    return losers, keepers - losers


def _serves_the_variable(setup: Setup) -> bool:
    """Whether a task that has only NVIDIA_VISIBLE_DEVICES gets GPUs from the present default runtime."""
    default = (setup.info or {}).get("DefaultRuntime") or setup.daemon().default_runtime
    return default not in ("", "runc", "crun")


def _relies_on_its_variable(service: _Service) -> bool:
    is_monitor = toolkit.only_watches(service.env, service.image)
    reserves_gpus = any(ids.names_gpus(name.removeprefix(ids.VARIABLE_PREFIX), []) for name in service.reserves)
    return bool(toolkit.named_in_variable(service.env)) and not is_monitor and not reserves_gpus


def _of_zero_reservations(services: list[_Service], kinds: list[str]) -> tuple[list[Problem], list[str]]:
    """With counts swarm gives such a task nothing. The runtime makes up for that, if the container mentions GPUs."""
    refusals, warnings = [], []
    for kind in kinds:
        for service in (each for each in services if each.reserves.get(ids.variable_of(kind)) == 0):
            reserves = f"{service.name} reserves 0 of {kind}"
            command = f"'docker service update --generic-resource-add {kind}=1 {service.name}'"
            if toolkit.named_in_variable(service.env):
                warnings.append(f"{reserves}, and so gets every open card of that kind; for one card, run {command}")
            else:
                fix = f"run {command}, or give it {toolkit.VISIBLE_DEVICES}=all for every open card"
                refusals.append(Problem(f"{reserves}, and would get no GPU once this node advertises counts", fix))
    return refusals, warnings


def _services(setup: Setup) -> list[_Service]:
    """A worker knows only those whose containers it still has."""
    if setup.info and client.is_manager(setup.info):
        with suppress(SwarmhookError), client.connect(setup.root, local=True) as api:
            return list(_of_the_swarm(api, dig(setup.info, "Swarm", "NodeID")))
    tasks = sorted((each for each in setup.containers if each.task), key=lambda each: each.started or 0)
    services = []
    for name, task in {each.service: each for each in tasks}.items():
        zeros = task_store.kinds_reserved_with_zero(setup.data_root, task.task)
        reserves = {**dict.fromkeys(task.variables, 1), **dict.fromkeys(map(ids.variable_of, zeros), 0)}
        services.append(_Service(name, task.image, task.env, reserves))
    return services


def _of_the_swarm(api: "docker.APIClient", node_id: str) -> Iterator[_Service]:
    swarm = state.fetch(api)
    here = [node for node in swarm.nodes if node.id == node_id]
    for service in swarm.services:
        if not service.is_queued and any(constraints.allow(service.constraints, node) for node in here):
            env = {**_variables_of_image(api, service.image), **service.variables}
            reserves = {ids.variable_of(kind): number for kind, number in service.wants.items()}
            yield _Service(service.name, service.image, env, reserves)


def _variables_of_image(api: "docker.APIClient", image: str) -> dict[str, str]:
    import docker

    for name in (image, image.partition("@")[0]):
        with suppress(docker.errors.APIError):
            entries = dig(api.inspect_image(name), "Config", "Env") or ()  # type: ignore[no-untyped-call]
            return spec.environment_of(entries)
    return {}


def of_a_restart(setup: Setup) -> tuple[list[Problem], list[str]]:
    """A refusal if jobs run here, since they would begin again, and a warning that names what else is stopped."""
    running = [each for each in setup.containers if each.is_live and not each.role]
    if setup.info and setup.info.get("LiveRestoreEnabled"):
        return [], []
    if jobs := sorted({each.labels[JOB_LABEL] for each in running if JOB_LABEL in each.labels}):
        message = f"Docker has to restart for this, which would stop the running jobs: {listed(jobs, _MOST_NAMES)}"
        fix = (
            f"run {counts.availability_command('pause')} on a manager and wait for them to end, or drain the node, "
            "which sends them back into the queue; then run this again, and make the node active"
        )
        return [Problem(message, fix)], []
    names = sorted(each.short_name for each in running)
    return [], [f"the restart of Docker stops {listed(names, _MOST_NAMES)}"] if names else []
