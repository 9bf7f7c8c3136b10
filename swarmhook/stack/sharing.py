"""Compose keeps no books, so its services share cards without saying so. In a stack each takes its own."""

from collections import Counter
from collections.abc import Iterator

from swarmhook.base.errors import Problem
from swarmhook.base.words import brief, listed

from .demands import ALL
from .model import Finding, texts
from .service_plan import Plan

_MOST_CARDS_COMPARED = 64


def notes(plans: list[Plan], kind: str) -> Iterator[Finding]:
    """One note, about the card that had the most users."""
    plans = [plan for plan in plans if plan.gpus]
    users_by_card: dict[str, list[Plan]] = {}
    for plan in plans:
        for card in _cards_under_compose(plan):
            users_by_card.setdefault(card, []).append(plan)
    with_every_card = [plan for plan in plans if _asks_for_all(plan)]
    if with_every_card:
        users_by_card.setdefault("0", [])
    groups = {card: _running_together(users + with_every_card) for card, users in users_by_card.items()}
    if not groups:
        return

    card = max(groups, key=lambda card: _tasks(groups[card]))
    tasks = _tasks(groups[card])
    if tasks < 2:
        return
    users = sorted(groups[card], key=lambda plan: plan.service.definition.line)
    names = listed([_with_replicas(plan) for plan in users], most=8)
    yield Finding(
        users[0].counted_demands[0].line,
        "warning",
        "",
        Problem(
            f"under Compose, {names} shared GPU {brief(card)}, but in a stack each takes a card of its own",
            f"to go on sharing, run 'sudo swarmhook configure --share {kind}={tasks} --restart' on drained nodes",
        ),
    )


def _asks_for_all(plan: Plan) -> bool:
    return any(demand.amount == ALL for demand in plan.counted_demands)


def _cards_under_compose(plan: Plan) -> list[str]:
    """Docker gives `count: 2` the first two cards, whoever else has them."""
    if _asks_for_all(plan):
        return []
    cards: list[str] = []
    for demand in plan.counted_demands:
        cards += demand.device_ids or map(str, range(min(demand.count or 0, _MOST_CARDS_COMPARED)))
    return list(dict.fromkeys(cards))


def _running_together(users: list[Plan]) -> list[Plan]:
    """Services in different profiles are usually alternatives, so only the fullest profile counts."""
    profiles = [texts(plan.service.definition.get("profiles")) for plan in users]
    members = Counter(name for names in profiles for name in names)
    fullest = max(members, key=lambda name: members[name], default="")
    return [plan for plan, names in zip(users, profiles, strict=True) if not names or fullest in names]


def _tasks(users: list[Plan]) -> int:
    return sum(_replicas(plan) for plan in users)


def _replicas(plan: Plan) -> int:
    replicas = plan.service.replicas
    return 1 if replicas is None else replicas


def _with_replicas(plan: Plan) -> str:
    name = brief(plan.service.name)
    return name if _replicas(plan) == 1 else f"{_replicas(plan)} replicas of {name}"
