"""`status --idle`: the reservations that have done no work for a while."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from swarmhook.base.errors import Problem
from swarmhook.base.shapes import Json
from swarmhook.base.words import duration, listed
from swarmhook.doctor import occupancy
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Report
from swarmhook.swarm.relay import Reading

from . import every_node, output, status_json, status_table

_NEEDS = f"keep the monitor on, with {occupancy.START_MONITOR}. The driver tells nothing of a MIG slice's work"


@dataclass
class _Reservation:
    report: Report
    holder: Holder
    cards: list[Card] = field(default_factory=list)

    def is_idle(self, seconds: float) -> bool | None:
        """None where nobody has watched it for long enough to tell."""
        idle = self.holder.idle_seconds
        if idle and idle >= seconds:
            return True
        age = self.report.seconds_since(self.holder.since)
        is_too_young = age is not None and age < seconds
        if is_too_young or (idle is not None and not self.holder.idle_at_least):
            return False
        return None


def show(reports: list[Report], seconds: float, as_json: bool, unheard: Sequence[Reading], *, is_watched: bool) -> None:
    reservations = [reservation for report in reports for reservation in _reservations(report)]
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

    blind_spots = status_table.once((reading.node.name, reading.problem) for reading in unheard if reading.problem)
    if unknown:
        names = listed([each.holder.short_name for each in unknown], 12)
        blind_spots.insert(0, Problem(f"it cannot be told how long {names} may have been idle", _NEEDS))
    if idle:
        lines = output.table([("NODE", "GPU", "KIND", "IDLE FOR", "HELD FOR", "HELD BY"), *map(_row, idle)])
    elif reservations and not is_watched:
        lines = output.hanging(
            "", f"No monitor runs on this node, so idle times are unknown: {occupancy.START_MONITOR}"
        )
    else:
        lines = ["No reservation is known to have been idle for that long."]
    output.show(lines + status_table.section("Unknown", blind_spots))


def _reservations(report: Report) -> list[_Reservation]:
    by_container: dict[str, _Reservation] = {}
    for card in report.cards:
        for holder in (each for each in card.holders if not each.is_open and card.is_gpu):
            by_container.setdefault(holder.container, _Reservation(report, holder)).cards.append(card)
    return list(by_container.values())


def _row(reservation: _Reservation) -> list[str]:
    holder = reservation.holder
    age = reservation.report.seconds_since(holder.since)
    return [
        reservation.report.node,
        ",".join(map(status_table.index, reservation.cards)),
        ",".join(dict.fromkeys(map(status_table.kind, reservation.cards))),
        duration(holder.idle_seconds or 0) + (" or more" if holder.idle_at_least else ""),
        status_table.UNKNOWN if age is None else duration(age),
        holder.short_name + (f" (stack {holder.stack})" if holder.stack else ""),
    ]


def _json(reservation: _Reservation) -> Json:
    holder = reservation.holder
    return {
        "node": reservation.report.node,
        "gpus": [card.uuid for card in reservation.cards],
        "container": holder.container,
        "name": holder.name,
        "service": holder.service,
        "stack": holder.stack,
        "task": holder.task,
        "since": status_json.timestamp(holder.since),
        "idle_seconds": holder.idle_seconds,
    }
