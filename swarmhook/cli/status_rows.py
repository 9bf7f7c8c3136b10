"""One card as a row of the `status` table, with a line for everyone on it."""

from collections import Counter

from swarmhook.doctor import occupancy
from swarmhook.swarm.reports import Card, Holder, User

from .status_views import NodeView

TITLES = ["STATE", "UTIL", "MEMORY", "HELD"]
UNKNOWN = "?"
# A shorter pause is part of ordinary work.
_NOTABLY_IDLE_SECONDS = 600
_COLOURS = {"failed": "red", "cordoned": "yellow"}


def duration(seconds: int) -> str:
    if seconds < 60:
        return f"{seconds}s"
    if seconds < 2 * 3600:
        return f"{seconds // 60}m"
    if seconds < 2 * 86400:
        return f"{seconds // 3600}h"
    return f"{seconds // 86400}d"


def index(card: Card) -> str:
    return card.index or card.uuid[:12]


def kind(card: Card) -> str:
    return ",".join(card.kinds) or "-"


def model(card: Card) -> str:
    if card.parent and " MIG " in card.model:
        return card.model[card.model.index("MIG ") :]
    return card.model.removeprefix("NVIDIA ").removeprefix("GeForce ") or UNKNOWN


def colour(card: Card) -> str:
    return _COLOURS.get(card.state, "")


def figures(card: Card) -> list[str]:
    """Under UTIL, MEMORY and HELD."""
    utilisation = UNKNOWN if card.utilisation is None else f"{card.utilisation}%"
    used = UNKNOWN if card.memory_used_mib is None else f"{card.memory_used_mib / 1024:.1f}"
    total = f"{card.memory_mib / 1024:.0f}" if card.memory_mib else UNKNOWN
    return [utilisation, f"{used}/{total} GiB", _held(card)]


def _held(card: Card) -> str:
    taken = sum(holder.slots for holder in card.holders)
    if card.slot_mib:
        return f"{_gigabytes(taken * card.slot_mib)}/{_gigabytes(card.slots * card.slot_mib)} GB"
    return f"{taken}/{card.slots}" if taken or card.slots else "-"


def _gigabytes(mib: int) -> str:
    return f"{round(mib / 1024, 1):g}"


def _memory(mib: int) -> str:
    return f"{mib} MiB" if mib < 1024 else f"{mib / 1024:.1f} GiB"


def notes(card: Card, node: NodeView) -> list[str]:
    lines = []
    if card.state not in ("ready", "excluded", "partitioned") and not card.parent:
        age = node.age(card.since)
        when = "" if age is None else f" {duration(age)} ago"
        reason = f": {card.reason}" if card.reason else ""
        lines.append(f"{card.state}{when}{reason}")
    lines += [_holder(holder, node) for holder in card.holders]
    everywhere = _on_every_card(node)
    return lines + [_user(user) for user in card.users if user.pid or user.container not in everywhere]


def notes_for_every_card(node: NodeView) -> list[str]:
    """Those who could use any card are named once. Each is named again on a card where it runs something."""
    return [_user(User(user.route, user.container, user.name)) for user in _on_every_card(node).values()]


def _on_every_card(node: NodeView) -> dict[str, User]:
    cards = [card for card in node.cards if not card.parent]
    if len(cards) < 2:
        return {}
    counts = Counter(user.container for card in cards for user in card.users if user.container)
    return {user.container: user for user in cards[0].users if counts[user.container] == len(cards)}


def _holder(holder: Holder, node: NodeView) -> str:
    name = occupancy.holder_name(holder)
    facts = []
    if holder.service and holder.service not in name:
        facts.append(f"service {holder.service}")
    if holder.stack:
        facts.append(f"stack {holder.stack}")
    if (age := node.age(holder.since)) is not None:
        facts.append(duration(age))
    if holder.memory_mib:
        used = UNKNOWN if holder.memory_used_mib is None else f"{holder.memory_used_mib / 1024:.1f}"
        facts.append(f"{used} of {_gigabytes(holder.memory_mib)} GB")
    elif holder.memory_used_mib:
        facts.append(_memory(holder.memory_used_mib))
    if occupancy.uses_too_much(holder):
        facts.append("over its share")
    if holder.idle_seconds and holder.idle_seconds >= _NOTABLY_IDLE_SECONDS:
        facts.append(f"idle {duration(holder.idle_seconds)}")
    return _with_facts(name, facts)


def _user(user: User) -> str:
    if not user.container:
        name = user.command or "process"
        facts = [user.user, f"pid {user.pid}"]
    elif user.route == "monitoring":
        name = occupancy.user_name(user)
        facts = ["monitoring", user.command]
    else:
        name = occupancy.user_name(user)
        how = occupancy.route_of(user)
        facts = [f"unreserved: {how}" if how else "unreserved", user.command]
    if user.pid:
        facts.append(f"{UNKNOWN} MiB" if user.memory_used_mib is None else _memory(user.memory_used_mib))
    return _with_facts(name, [fact for fact in facts if fact])


def _with_facts(name: str, facts: list[str]) -> str:
    return f"{name} ({', '.join(facts)})" if facts else name
