"""What `status` knows of a node, whether it looks for itself or reads that node's report."""

import os
import time
from dataclasses import dataclass

from swarmhook.doctor import occupancy
from swarmhook.doctor.findings import Finding
from swarmhook.monitor.usage import idle
from swarmhook.node import access, occupants, presence
from swarmhook.node.occupants import Occupants
from swarmhook.node.survey import survey
from swarmhook.runtime import events
from swarmhook.runtime.errors import Problem
from swarmhook.runtime.shapes import Json
from swarmhook.swarm import cards
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.reports import Card

RECENT_EVENTS = 20


@dataclass
class NodeView:
    name: str
    cards: list[Card]
    now: int  # by that node's clock

    def age(self, since: int) -> int | None:
        return max(self.now - since, 0) if since else None


@dataclass
class ThisNode:
    view: NodeView
    occupants: list[Occupants]  # one for each card
    events: list[dict[str, str]]
    problems: list[Problem]
    blind_spots: list[Problem]  # what cannot be told, though nothing is known to be wrong


def of_reading(reading: Reading) -> NodeView:
    if not reading.report:
        return NodeView(reading.node.name, [], 0)
    return NodeView(reading.node.name, reading.report.cards, reading.report.written + (reading.age or 0))


def of_this_node(root: str, containers: list[Json]) -> ThisNode:
    node = survey(root)
    readings = presence.readings_of(node)
    leases = node.leases()
    found = occupants.find(node, leases, containers, readings)
    view = NodeView(os.uname().nodename, cards.of_node(node.table, found, readings), int(time.time()))
    idle.fill_in(root, leases, view.cards)

    has_gpus = presence.has_gpus(node)
    unread = [node.driver_problem if has_gpus else None, node.settings_problem, node.docker_files_problem]
    health: list[Finding] = list(occupancy.local_health(node.table, view.cards, readings)) if view.cards else []
    problems = [*filter(None, unread), *(finding.problem for finding in health if finding.status == "fail")]
    blind_spots = [finding.problem for finding in health if finding.status == "skip"]
    if view.cards and not access.may_look(root):
        blind_spots.append(access.NEEDS_ROOT)
    return ThisNode(view, list(found.values()), events.recent(root, RECENT_EVENTS), problems, blind_spots)
