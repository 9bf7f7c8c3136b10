"""Checks of each card's health, and of who is on it.

The functions that take cards are pure, and serve a card in another node's report as well as one here.
"""

from collections.abc import Iterator

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.words import listed
from swarmhook.node import occupants
from swarmhook.node.cards import LOOK_FOR_IT, Card, User
from swarmhook.nvidia.health import HINDRANCES, NEEDS_REBOOT
from swarmhook.runtime import toolkit

from .facts import Facts, fail, ok, skip, warn
from .hardware import START_FABRIC_MANAGER

START_MONITOR = "'sudo swarmhook configure --monitor'"
_ROUTES = {
    "gpus": "--gpus",
    "device": "--device",
    "privileged": "privileged",
    "image": "NVIDIA_VISIBLE_DEVICES",
}
_RESERVE = f"start it with a GPU of its own, by -e {ids.ANY_GPU}=1 or --generic-resource"


def health(facts: Facts) -> Iterator[Problem]:
    yield from health_of(facts.cards)
    yield ok("no GPU or device has failed" if facts.node.devices else "no GPU has failed")


def users(facts: Facts) -> Iterator[Problem]:
    yield from misuse(facts.cards)
    if not occupants.may_look(facts.root):
        yield occupants.NEEDS_ROOT
    yield ok("nobody is on a GPU that another holds")


def health_of(cards: list[Card]) -> Iterator[Problem]:
    yield from withdrawn(cards)
    yield from _replugged(cards)
    yield from _lost_by_docker(cards)
    unknown: dict[str, list[Card]] = {}
    for card in cards:
        if card.parent or card.state not in ("ready", "partitioned"):
            continue
        if card.unheeded_fault:
            yield fail(
                f"{card.name} is still given to tasks, though {card.unheeded_fault}",
                f"take it out with 'sudo swarmhook cordon {card.handle}', or let {START_MONITOR} do so and put it back",
            )
        elif not card.health_known:
            unknown.setdefault(card.why_health_unknown or "its node does not say why", []).append(card)
    for reason, affected in unknown.items():
        yield skip(f"health unknown for {_indices(affected)}: {reason}")


def _replugged(cards: list[Card]) -> Iterator[Problem]:
    for card in cards:
        for holder in (holder for holder in card.holders if holder.has_a_dead_node):
            restart = f"service update --force {holder.service}" if holder.task else f"restart {holder.short_name}"
            fix = "cancel the job and submit it again" if holder.owner else f"restart it with 'docker {restart}'"
            yield fail(f"{holder.short_name} cannot open {card.name}, which has been plugged in again", fix)


def _lost_by_docker(cards: list[Card]) -> Iterator[Problem]:
    for card in cards:
        for holder in (holder for holder in card.holders if holder.lost_pid):
            yield fail(
                f"{holder.short_name} runs on {card.name} unknown to Docker, which ended while it was starting it",
                f"end it with '{holder.stop_command}'",
            )


def _indices(cards: list[Card]) -> str:
    return f"{'GPU' if len(cards) == 1 else 'GPUs'} {listed([card.handle for card in cards], 16)}"


def withdrawn(cards: list[Card]) -> Iterator[Problem]:
    """A slice that only shares its card's fate is not named again."""
    states = {card.uuid: card.state for card in cards}
    for card in cards:
        if card.parent and states.get(card.parent) == card.state:
            continue
        reason = f": {card.reason}" if card.reason else ""
        if card.state == "failed":
            yield fail(f"{card.name} has failed{reason}", _way_back(card, cards))
        elif card.state == "cordoned":
            fix = f"put it back with 'sudo swarmhook uncordon {card.handle}'"
            yield warn(f"{card.name} is cordoned{reason}", fix)


def _way_back(card: Card, cards: list[Card]) -> str:
    """Never a restart of Docker, which would stop the tasks on the other cards."""
    if not card.is_gpu:
        return "plug it in, load its driver or renew its CDI spec. It then returns by itself"
    if card.reason == NEEDS_REBOOT:
        causes = [other for other in cards if other.state == "failed" and other.reason != NEEDS_REBOOT]
        cause = f", here most likely {min(causes, key=lambda other: other.since).name}" if causes else ""
        return (
            f"drain this node and reboot it. No reset helps: the driver asks this of every card when one fails{cause}"
        )
    gpu = card.handle
    if card.reason == HINDRANCES["prohibited"]:
        return f"run 'sudo nvidia-smi --compute-mode=DEFAULT -i {gpu}'. It then returns by itself"
    if card.reason == HINDRANCES["no_fabric"]:
        return f"{START_FABRIC_MANAGER}. It then returns by itself"
    family = [other for other in cards if other is card or (card.uuid and other.parent == card.uuid)]
    names = [holder.short_name for other in family for holder in other.holders]
    uncordon = f"'sudo swarmhook uncordon {gpu}'"

    if NEEDS_REBOOT in card.reason:
        mend = "drain this node and reboot it"
        otherwise = "If it fails again, have it replaced"
    elif card.index:
        mend = f"reset it with 'sudo nvidia-smi --gpu-reset -i {card.index.partition(':')[0]}', or reboot"
        otherwise = "If it fails again, have it replaced"
    else:
        mend = f"{LOOK_FOR_IT}, and reboot when you can"
        otherwise = f"If it has been taken out for good, run 'sudo swarmhook configure --exclude {gpu}'"
    if names:
        evict = f"move {listed(names)} off it with 'sudo swarmhook cordon {gpu} --evict'"
        return f"{evict}, then {mend}, and put it back with {uncordon}. {otherwise}"
    if card.since:  # the monitor withdrew it
        return f"{mend}. If the monitor does not then put it back, run {uncordon}. {otherwise}"
    return f"{mend}. It returns by itself once the driver can open it. {otherwise}"


def misuse(cards: list[Card]) -> Iterator[Problem]:
    yield from _intruders(cards)
    for card in cards:
        for holder in card.holders:
            if holder.uses_too_much:
                yield warn(
                    f"{holder.short_name} uses {holder.memory_used_mib} MiB of {card.name}, "
                    f"and reserved only {holder.memory_mib} MiB",
                    "reserve more for it, or have it keep to SWARMHOOK_GPU_MEMORY_MIB",
                )


def _intruders(cards: list[Card]) -> Iterator[Problem]:
    """One finding for each of them, however many cards it is on."""
    places: dict[str | int, list[tuple[Card, User]]] = {}
    for card in cards:
        for user in card.users:
            only_watches = user.route == "monitoring" and not user.pid
            if card.holders and not only_watches and user.route != "display":
                places.setdefault(user.container or user.pid, []).append((card, user))
    for found in places.values():
        running = [(card, user) for card, user in found if user.pid]
        affected = [card for card, _ in running or found]
        _, user = (running or found)[0]
        holders = list(dict.fromkeys(holder.short_name for card in affected for holder in card.holders))
        verb = "is using" if running else "can use"
        where = affected[0].name if len(affected) == 1 else _indices(affected)
        holds = "holds" if len(holders) == 1 else "hold"
        yield warn(f"{_describe(user)} {verb} {where}, which {listed(holders)} {holds}", _eviction(user))


def _describe(user: User) -> str:
    if not user.container:
        owner = f" of {user.user}" if user.user else ""
        return f"process {user.pid} ({user.command or 'unknown'}){owner}"
    how = route_of(user)
    return f"the container {user.short_name}" + (f" ({how})" if how else "")


def _eviction(user: User) -> str:
    if not user.container:
        return f"end it, or run it in a container with -e {ids.ANY_GPU}=1"
    if user.route == "monitoring":
        return f"{toolkit.OPT_OUT}=allow is for containers that only watch: {_RESERVE}"
    if user.route == "privileged":
        return f"drop --privileged, or set {toolkit.OPT_OUT}=allow if it is trusted to leave the GPUs alone"
    return f"{_RESERVE}; after 'sudo swarmhook configure --unreserved deny', no container can start like this"


def route_of(user: User) -> str:
    """In the words of whoever started it. A later release's route is shown as it comes."""
    return "" if user.route == "process" else _ROUTES.get(user.route, user.route)
