"""`status --idle`: the reservations that have done no work for a while."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from swarmhook.doctor import occupancy
from swarmhook.runtime.errors import Problem, listed
from swarmhook.runtime.shapes import Json
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.reports import Card, Holder

from . import every_node, output, status_json, status_rows, status_text
from .status_views import NodeView

_NEEDS = f"keep the monitor on, with {occupancy.START_MONITOR}. The driver tells nothing of a MIG slice's work"


@dataclass
class _Reservation:
    node: NodeView
    holder: Holder
    cards: list[Card] = field(default_factory=list)

    def is_idle(self, seconds: float) -> bool | None:
        """None where nobody has watched it for long enough to tell."""
        idle = self.holder.idle_seconds
        if idle and idle >= seconds:
            return True
        age = self.node.age(self.holder.since)
        is_too_young = age is not None and age < seconds
        if is_too_young or (idle is not None and not self.holder.idle_at_least):
            return False
        return None


def show(nodes: list[NodeView], seconds: float, as_json: bool, unheard: Sequence[Reading] = ()) -> None:
    reservations = [reservation for node in nodes for reservation in _reservations(node)]
    idle = [each for each in reservations if each.is_idle(seconds)]
    idle.sort(key=lambda each: each.holder.idle_seconds or 0, reverse=True)
    unknown = [each for each in reservations if each.is_idle(seconds) is None]
    if as_json:
        output.show_json(
            {
                "idle": [_json(each) for each in idle],
                "unknown": [_json(each) for each in unknown],
                "unheard": [every_node.json_of(reading) for reading in unheard],
            }
        )
        return

    blind_spots = status_text.once((reading.node.name, reading.problem) for reading in unheard if reading.problem)
    if unknown:
        names = listed([occupancy.holder_name(each.holder) for each in unknown], 12)
        blind_spots.insert(0, Problem(f"it cannot be told how long {names} may have been idle", _NEEDS))
    if idle:
        lines = output.table([("NODE", "GPU", "KIND", "IDLE FOR", "HELD FOR", "HELD BY"), *map(_row, idle)])
    else:
        lines = ["No reservation is known to have been idle for that long."]
    output.show(lines + status_text.section("Unknown", blind_spots))


def _reservations(node: NodeView) -> list[_Reservation]:
    by_container: dict[str, _Reservation] = {}
    for card in node.cards:
        for holder in card.holders:
            by_container.setdefault(holder.container, _Reservation(node, holder)).cards.append(card)
    return list(by_container.values())


def _row(reservation: _Reservation) -> list[str]:
    holder = reservation.holder
    age = reservation.node.age(holder.since)
    return [
        reservation.node.name,
        ",".join(map(status_rows.index, reservation.cards)),
        ",".join(dict.fromkeys(map(status_rows.kind, reservation.cards))),
        status_rows.duration(holder.idle_seconds or 0) + (" or more" if holder.idle_at_least else ""),
        status_rows.UNKNOWN if age is None else status_rows.duration(age),
        occupancy.holder_name(holder) + (f" (stack {holder.stack})" if holder.stack else ""),
    ]


def _json(reservation: _Reservation) -> Json:
    holder = reservation.holder
    return {
        "node": reservation.node.name,
        "gpus": [card.uuid for card in reservation.cards],
        "container": holder.container,
        "name": holder.name,
        "service": holder.service,
        "stack": holder.stack,
        "task": holder.task,
        "since": status_json.timestamp(holder.since),
        "idle_seconds": holder.idle_seconds,
    }
