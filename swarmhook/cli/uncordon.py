import click

from swarmhook.monitor import cordons, eviction, tenants
from swarmhook.monitor.watch import name_of

from . import options, output
from .cordon import say, say_reason, who_holds


@click.command(short_help="Put a cordoned or failed GPU back in service.")
@click.argument("gpu")
@options.root
def uncordon(gpu: str, root: str) -> None:
    """Lift the cordon on GPU, and clear its failure.

    GPU is an index or a UUID, or the start of one. A card brings its MIG slices with it.
    """
    before = cordons.look(root)
    if absent := cordons.absent_but_withdrawn(before, gpu):
        cordons.uncordon(before, absent)
        say(f"Forgot that {absent} was out of service. It is no longer in this node.")
        return

    uuid = cordons.find(before, gpu)["uuid"]
    done = cordons.uncordon(before, uuid)
    node = cordons.look_again(before)
    device = node.table.devices[uuid]
    name = name_of(device)

    if done.cordons:
        say(f"Lifted the cordon on {name}.")
    for reason in dict.fromkeys(lifted.reason for lifted in done.cordons):
        say_reason(reason)
    if done.failure:
        say(f"Cleared the failure of {name}.")
        say_reason(done.failure.reason)
    if not (done.cordons or done.failure):
        say(f"{name} had no cordon or failure of its own, so nothing changed.")

    card = node.table.devices.get(device["parent"])
    if device["state"] in ("ready", "partitioned"):
        say("It is in service.")
    elif card and card["state"] in ("cordoned", "failed"):
        say(f"It stays out, because its card is {card['state']}. Run 'sudo swarmhook uncordon {card['index']}'.")
    else:
        say(f"It stays out, because {device['reason']}.")
    say(who_holds(eviction.holders_of(node, tenants.find(node), uuid)))

    if done.failure and (evidence := cordons.standing_evidence(node, device)):
        output.tell(f"the monitor will take it out again, because {evidence}", "warning: ")
