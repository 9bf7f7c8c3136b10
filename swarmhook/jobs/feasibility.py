"""Why a job could not run even on an empty cluster. Pure."""

from collections import Counter
from dataclasses import replace

from swarmhook.base.errors import Problem
from swarmhook.base.words import counted, listed, quoted
from swarmhook.formats.text import nearest
from swarmhook.swarm.state import MEASURES

from .capacity import NodeCapacity, Option, options, wants_of
from .record import Need

_CONFIGURE = "drain those nodes and run 'sudo swarmhook configure {} --restart' there"


def why_never(need: Need, capacities: list[NodeCapacity]) -> Problem | None:
    """Why no node could ever run the job, or None. A node that does not report is taken to have any card."""
    fitting = {capacity.node.id: fitting_options(need, capacity) for capacity in capacities}
    nodes_by_option = Counter((option.kind, option.units) for found in fitting.values() for option in found)
    most = max(nodes_by_option.values(), default=0)
    if most >= need.nodes:
        return None
    wanted_kinds = [*need.kinds, *(kind for kind, _ in need.others if kind not in MEASURES)]
    if unknown := unknown_kinds(wanted_kinds, capacities):
        return unknown[0]
    if sum(map(bool, fitting.values())) >= need.nodes:
        kinds = listed(sorted({kind for kind, _ in nodes_by_option}))
        message = f"its {need.nodes} ranks need as many cards of one kind, and the nodes have {kinds}"
        return Problem(message, f"to pool them under one kind, {_CONFIGURE.format('--kind NAME')}")
    kinds_here = [(name, kind) for capacity in capacities for name, kind in capacity.kinds.items()]
    allowed = [(name, kind) for name, kind in kinds_here if name in need.kinds or not need.kinds]
    if need.gpus != 1 and need.kinds and (shared := [name for name, kind in allowed if kind.unit == "slot"]):
        message = f"{shared[0]} is shared, so several of its slots could all lie on one card"
        return Problem(message, "ask for a kind of whole cards, or for more of one card with --gpu-memory")
    if mixed := [name for name, kind in allowed if kind.card_mib < need.gpu_mib <= kind.largest_card_mib]:
        message = f"{mixed[0]} pools cards of several sizes, and a task may get the smallest"
        return Problem(message, f"to give each model a kind of its own, {_CONFIGURE.format('--by-model')}")
    if (need.home_node or need.network_mounts) and not why_never(
        replace(need, home_node="", network_mounts=()), capacities
    ):
        message = "the nodes that could run it do not have the folder that it mounts from here"
        fix = "submit it on such a node, keep the folder on a network file system, or give its full path on those nodes"
        return Problem(message, fix)
    can = f"only {counted(most, 'node')} could" if most else "no node could ever"
    return Problem(f"{can} give it {replace(need, nodes=1)}{_limits_of(need)}", _what_there_is(capacities))


def fitting_options(need: Need, capacity: NodeCapacity) -> list[Option]:
    """The options that the node could meet if nothing else ran there."""
    need = replace(need, ports=())
    found = options(need, capacity)
    return [option for option in found if capacity.fit(wants_of(need, option.kind, option.units), capacity.size)]


def unknown_kinds(kinds: list[str], capacities: list[NodeCapacity]) -> list[Problem]:
    offered = sorted({kind for capacity in capacities for kind in capacity.node.resources})
    problems = []
    for kind in (kind for kind in kinds if kind not in offered):
        close = nearest(kind, offered)
        fix = f"did you mean {close}?" if close else _what_there_is(capacities)
        problems.append(Problem(f"no node has the kind {quoted(kind)}", fix))
    return problems


def _limits_of(need: Need) -> str:
    limits = ["its constraints"] if need.constraints else []
    limits += [f"the {MEASURES[key]} that it asks for" for key in MEASURES if key in dict(need.others)]
    if need.architectures:
        limits.append(f"a processor that its image is for ({listed(list(need.architectures))})")
    return f", with {listed(limits)}" if limits else ""


def _what_there_is(capacities: list[NodeCapacity]) -> str:
    most: dict[str, int] = {}
    for capacity in capacities:
        for name in capacity.node.gpu_kinds:
            kind = capacity.kinds[name]
            size = f" ({kind.slot_mib or kind.card_mib:,} MiB)" if kind.slot_mib or kind.card_mib else ""
            what = f"{'slots of ' if kind.unit == 'slot' else ''}{name}{size}"
            most[what] = max(most.get(what, 0), *(capacity.size[name, index] for index in range(kind.bins)))
    if not most:
        return "no node advertises a GPU, so run 'sudo swarmhook configure --restart' on those that have one"
    return f"one task can have at most {listed([f'{number} {what}' for what, number in sorted(most.items())], 12)}"
