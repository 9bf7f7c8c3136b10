"""Checks of each card's health, and of who is on it.

The functions that take cards are pure, and serve a card in another node's report as well as one here.
"""

from collections.abc import Iterator

from swarmhook.node import access, occupants
from swarmhook.node.table import Table
from swarmhook.nvidia import verdicts
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import ids, routes
from swarmhook.runtime.errors import listed
from swarmhook.swarm.reports import Card, Holder, User

from .facts import Facts
from .findings import CONFIGURE, Finding, fail, ok, skip, warn

START_MONITOR = "'sudo systemctl enable --now swarmhook-monitor'"
_ROUTES = {
    "gpus": "--gpus",
    "device": "--device",
    "privileged": "privileged",
    "image": "NVIDIA_VISIBLE_DEVICES",
}
_RESERVE = f"start it with a GPU of its own, by -e {ids.ANY_GPU}=1 or --generic-resource"


def health(facts: Facts) -> Iterator[Finding]:
    yield from local_health(facts.node.table, facts.cards, facts.readings)
    yield ok("no GPU has failed")


def users(facts: Facts) -> Iterator[Finding]:
    yield from misuse(facts.cards)
    if not access.may_look(facts.root):
        yield Finding("skip", access.NEEDS_ROOT)
    yield ok("nobody is on a GPU that another holds")


def local_health(table: Table, cards: list[Card], readings: Readings) -> Iterator[Finding]:
    """With the driver at hand, it can also say why health is unknown, and what no monitor has acted on."""
    yield from withdrawn(cards)
    if readings.problem:
        yield skip(f"health unknown: {readings.problem.message}")
        return
    unknown: dict[str, list[Card]] = {}
    for card in _whole_cards_in_use(cards):
        reading = verdicts.reading_of_card(table.devices[card.uuid or card.index], readings)
        if evidence := verdicts.drivers_evidence(reading):
            yield fail(
                f"{name_of(card)} is still given to tasks, though {listed(list(dict.fromkeys(evidence.values())))}",
                f"take it out with 'sudo swarmhook cordon {card.handle}', or let {START_MONITOR} do so and put it back",
            )
        elif reason := verdicts.why_unknown(reading):
            unknown.setdefault(reason, []).append(card)
    for reason, affected in unknown.items():
        yield skip(f"health unknown for {_indices(affected)}: {reason}")


def reported_health(cards: list[Card]) -> Iterator[Finding]:
    yield from withdrawn(cards)
    if unknown := [card for card in _whole_cards_in_use(cards) if not card.health_known]:
        yield skip(f"health unknown for {_indices(unknown)}", "'sudo swarmhook doctor' on that node says why")


def _whole_cards_in_use(cards: list[Card]) -> list[Card]:
    return [card for card in cards if not card.parent and card.state in ("ready", "partitioned")]


def _indices(cards: list[Card]) -> str:
    return f"{'GPU' if len(cards) == 1 else 'GPUs'} {listed([card.handle for card in cards], 16)}"


def withdrawn(cards: list[Card]) -> Iterator[Finding]:
    """A slice that only shares its card's fate is not named again."""
    states = {card.uuid: card.state for card in cards}
    for card in cards:
        if card.parent and states.get(card.parent) == card.state:
            continue
        reason = f": {card.reason}" if card.reason else ""
        if card.state == "failed":
            yield fail(f"{name_of(card)} has failed{reason}", _way_back(card, cards))
        elif card.state == "cordoned":
            fix = f"put it back with 'sudo swarmhook uncordon {card.handle}'"
            yield warn(f"{name_of(card)} is cordoned{reason}", fix)


def _way_back(card: Card, cards: list[Card]) -> str:
    """Never a restart of Docker, which would stop the tasks on the other cards."""
    gpu = card.handle
    family = [other for other in cards if other is card or (card.uuid and other.parent == card.uuid)]
    names = [holder_name(holder) for other in family for holder in other.holders]
    uncordon = f"'sudo swarmhook uncordon {gpu}'"

    if card.index:
        mend = f"reset it with 'sudo nvidia-smi --gpu-reset -i {card.index.partition(':')[0]}', or reboot"
        otherwise = "If it fails again, have it replaced"
    else:
        mend = "look for it in 'sudo dmesg' and 'lspci', and reboot when you can"
        otherwise = f"If it has been taken out for good, {CONFIGURE}"
    if names:
        evict = f"move {listed(names)} off it with 'sudo swarmhook cordon {gpu} --evict'"
        return f"{evict}, then {mend}, and put it back with {uncordon}. {otherwise}"
    if card.since:  # the monitor withdrew it
        return f"{mend}. If the monitor does not then put it back, run {uncordon}. {otherwise}"
    return f"{mend}. It returns by itself once the driver can open it. {otherwise}"


def misuse(cards: list[Card]) -> Iterator[Finding]:
    yield from _intruders(cards)
    for card in cards:
        for holder in card.holders:
            if uses_too_much(holder):
                yield warn(
                    f"{holder_name(holder)} uses {holder.memory_used_mib} MiB of {name_of(card)}, "
                    f"and reserved only {holder.memory_mib} MiB",
                    "reserve more for it, or have it keep to SWARMHOOK_GPU_MEMORY_MIB",
                )


def uses_too_much(holder: Holder) -> bool:
    return 0 < holder.memory_mib < (holder.memory_used_mib or 0)


def _intruders(cards: list[Card]) -> Iterator[Finding]:
    """One finding for each of them, however many cards it is on."""
    places: dict[str | int, list[tuple[Card, User]]] = {}
    for card in cards:
        for user in card.users:
            only_watches = user.route == "monitoring" and not user.pid
            if card.holders and not only_watches:
                places.setdefault(user.container or user.pid, []).append((card, user))
    for found in places.values():
        running = [(card, user) for card, user in found if user.pid]
        affected = [card for card, _ in running or found]
        _, user = (running or found)[0]
        holders = list(dict.fromkeys(holder_name(holder) for card in affected for holder in card.holders))
        verb = "is using" if running else "can use"
        where = name_of(affected[0]) if len(affected) == 1 else _indices(affected)
        holds = "holds" if len(holders) == 1 else "hold"
        yield warn(f"{_describe(user)} {verb} {where}, which {listed(holders)} {holds}", _eviction(user))


def _describe(user: User) -> str:
    if not user.container:
        owner = f" of {user.user}" if user.user else ""
        return f"process {user.pid} ({user.command or 'unknown'}){owner}"
    how = route_of(user)
    return f"the container {user_name(user)}" + (f" ({how})" if how else "")


def _eviction(user: User) -> str:
    if not user.container:
        return f"end it, or run it in a container with -e {ids.ANY_GPU}=1"
    if user.route == "monitoring":
        return f"{routes.OPT_OUT}=allow is for containers that only watch: {_RESERVE}"
    if user.route == "privileged":
        return f"drop --privileged, or set {routes.OPT_OUT}=allow if it is trusted to leave the GPUs alone"
    policy = "deny" if user.route == "image" else "deny-all"
    return f"{_RESERVE}; 'sudo swarmhook configure --unreserved {policy}' prevents this"


def route_of(user: User) -> str:
    """In the words of whoever started it. A later release's route is shown as it comes."""
    return "" if user.route == "process" else _ROUTES.get(user.route, user.route)


def name_of(card: Card) -> str:
    name = f"GPU {card.index}" if card.index else card.uuid
    return f"{name} ({card.model})" if card.model else name


def holder_name(holder: Holder) -> str:
    return occupants.short_name(holder.container, holder.name, holder.task)


def user_name(user: User) -> str:
    return user.name or user.container[:12]
