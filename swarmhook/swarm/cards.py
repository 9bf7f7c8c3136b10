"""This node's cards as a report has them, so that one table shows a card near or far."""

from swarmhook.node import occupants
from swarmhook.node.occupants import Occupants
from swarmhook.node.table import Table
from swarmhook.nvidia import verdicts
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime.shapes import Device

from .reports import Card, Holder, User


def of_node(table: Table, found: dict[str, Occupants], readings: Readings) -> list[Card]:
    """One for each row of the table, and one for each GPU that only a lease still names."""
    cards = []
    for gpu, present in found.items():
        if device := table.devices.get(gpu):
            card = _card(device, readings)
        else:
            card = Card(gpu, "failed", reason="the driver no longer lists it")
        card.holders = [_holder(holder) for holder in present.holders]
        card.users = [_user(user) for user in present.users]
        cards.append(card)
    return cards


def _card(device: Device, readings: Readings) -> Card:
    by_uuid = readings.by_uuid
    reading = by_uuid.get(device["uuid"])
    return Card(
        uuid=device["uuid"],
        state=device["state"],
        index=device["index"],
        model=device["model"],
        parent=device["parent"],
        memory_mib=device["memory_mib"],
        kinds=device["kinds"],
        slots=device["slots"],
        slot_mib=device["slot_mib"],
        reason=device["reason"],
        since=device["since"],
        health_known=not verdicts.why_unknown(verdicts.reading_of_card(device, readings)),
        utilisation=reading.utilisation if reading else None,
        memory_used_mib=reading.memory_used_mib if reading else None,
    )


def _holder(holder: occupants.Holder) -> Holder:
    return Holder(
        container=holder.container.id,
        name=holder.container.name,
        service=holder.container.service,
        stack=holder.container.stack,
        task=holder.container.task,
        slots=len(holder.units),
        since=holder.since,
        memory_mib=holder.memory_mib,
        memory_used_mib=holder.memory_used_mib,
    )


def _user(user: occupants.User) -> User:
    row = User(user.way or "process", memory_used_mib=user.memory_used_mib)
    if user.container:
        row.container = user.container.id
        row.name = user.container.short_name
        row.service = user.container.service
    if user.processes:
        largest = max(user.processes, key=lambda process: process.memory_mib or 0)
        row.pid = largest.pid
        row.user = largest.user
        row.command = largest.command
    return row
