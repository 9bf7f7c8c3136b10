import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import click

from swarmhook.engine import client
from swarmhook.node import holders
from swarmhook.runtime.errors import SwarmhookError, counted, printable
from swarmhook.swarm import capacity, state

from . import options, output


@click.command(short_help="Show each GPU and who holds it.")
@options.root
@options.as_json
def status(root: str, as_json: bool) -> None:
    """Show this node's GPUs and their holders, and on a manager the whole cluster's."""
    containers: list[dict[str, Any]] = []
    cluster, failure = None, None
    try:
        with client.connect(root) as api:
            info = api.info()
            if client.is_this_machine(info):
                containers = api.containers(all=True)
            if state.is_manager(info):
                cluster = capacity.summarize(state.fetch(api))
    except SwarmhookError as error:
        failure = str(error)
    node = holders.node_status(root, containers)

    if as_json:
        output.show_json({"node": node, "cluster": cluster, "error": failure})
    else:
        output.show([*_node_lines(node), *(_cluster_lines(cluster) if cluster else ())])
    if failure:
        output.tell(failure, "error: ")
        sys.exit(1)


def _node_lines(node: holders.NodeStatus) -> Iterator[str]:
    yield from output.hanging("Node ", os.uname().nodename)
    for problem in node.problems:
        yield from output.hanging("  ", problem)
    if node.gpus:
        yield from output.table([("GPU", "KIND", "MODEL", "MEMORY", "SLOTS", "HELD BY"), *map(_gpu_row, node.gpus)])
    if node.events:
        yield from ("", "Recent events")
    # Swarm retries a refused task every few seconds.
    for message, group in groupby(node.events, key=lambda event: event["message"]):
        *earlier, event = group
        repeats = f"  (and {len(earlier)} before it)" if earlier else ""
        yield printable(f"{event['time']}  {event['event']}  {event['container'][:12]}{repeats}")
        yield from output.hanging("    ", message)


def _gpu_row(gpu: holders.GpuStatus) -> tuple[str, ...]:
    kind = ",".join(gpu.kinds) or ("(excluded)" if gpu.excluded else "(none)")
    memory = f"{gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else "?"
    names = (h.name.removesuffix(f".{h.task}") or h.container[:12] for h in gpu.holders)
    model = gpu.model.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return gpu.index, kind, model, memory, f"{len(gpu.holders)}/{gpu.slots}", ", ".join(names) or "-"


def _cluster_lines(cluster: capacity.ClusterStatus) -> Iterator[str]:
    yield from ("", "Cluster")
    if not cluster.kinds:
        yield "  no node advertises a GPU"
    else:
        yield from output.table([("KIND", "TOTAL", "USED", "FREE"), *(list(vars(k).values()) for k in cluster.kinds)])
        yield ""
        titles = ("NODE", "STATE", "KIND", "TOTAL", "USED", "FREE")
        yield from output.table([titles, *(list(vars(row).values()) for row in cluster.nodes)])
    if cluster.waiting:
        yield from ("", "Waiting ('swarmhook explain SERVICE' says why)")
        groups = Counter(
            (task.service, ", ".join(f"{k}={n}" for k, n in task.wants.items())) for task in cluster.waiting
        )
        yield from output.table(
            (service, counted(number, "task"), wants) for (service, wants), number in groups.items()
        )
    if cluster.double_booked:
        yield from ("", "Booked twice by swarm (a node with swarmhook moves or refuses the later task)")
        yield from output.table((b.node, b.gpu, ", ".join(b.tasks)) for b in cluster.double_booked)
