import click

from swarmhook.node import cordons
from swarmhook.node.look import look
from swarmhook.swarm import eviction

from . import common_options, output
from .cordon import say, say_reason, who_holds


@click.command(short_help="Put a cordoned or failed GPU back in service.")
@click.argument("gpu")
@common_options.root
def uncordon(gpu: str, root: str) -> None:
    """Lift the cordon on GPU, and clear its failure.

    GPU is an index, a UUID or the start of one, or a device's name. A card brings its MIG slices with it.
    """
    before = cordons.quick_survey(root)
    if absent := cordons.absent_but_withdrawn(before, gpu):
        cordons.uncordon(before, absent)
        say(f"Forgot that {absent} was out of service. It is no longer in this node.")
        return

    uuid = cordons.find(before, gpu).uuid
    done = cordons.uncordon(before, uuid)
    report = look(before.again())
    cards = {each.uuid: each for each in report.cards}
    card = cards[uuid]
    name = card.name

    if done.cordons:
        say(f"Lifted the cordon on {name}.")
    for reason in dict.fromkeys(lifted.reason for lifted in done.cordons):
        say_reason(reason)
    if done.failure:
        say(f"Cleared the failure of {name}.")
        say_reason(done.failure.reason)
    if not (done.cordons or done.failure):
        say(f"{name} had no cordon or failure of its own, so nothing changed.")

    whole = cards.get(card.parent) if card.parent else None
    if card.state in ("ready", "partitioned"):
        say("It is in service.")
    elif whole and whole.state in ("cordoned", "failed"):
        say(f"It stays out, because its card is {whole.state}. Run 'sudo swarmhook uncordon {whole.index}'.")
    else:
        say(f"It stays out, because {card.reason}.")
    say(who_holds(eviction.holders_of(report, card)))
    if done.failure and card.unheeded_fault:
        output.tell(f"the monitor will take it out again, because {card.unheeded_fault}", "warning: ")
