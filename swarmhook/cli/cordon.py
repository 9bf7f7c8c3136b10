import sys
from time import sleep

import click

from swarmhook.monitor import cordons, eviction, tenants
from swarmhook.monitor.eviction import Holder
from swarmhook.monitor.watch import name_of
from swarmhook.node.survey import Survey
from swarmhook.runtime import events
from swarmhook.runtime.errors import SwarmhookError, listed
from swarmhook.runtime.shapes import Device

from . import options, output


@click.command(short_help="Take a GPU out of service, with no restart.")
@click.argument("gpu")
@click.option("--reason", metavar="TEXT", default="", help="Why, for 'swarmhook status' and for refused tasks.")
@click.option("--evict", is_flag=True, help="Also stop the containers that hold it, so that swarm places them again.")
@options.root
def cordon(gpu: str, reason: str, evict: bool, root: str) -> None:
    """Give GPU to no further container, until 'swarmhook uncordon'.

    GPU is an index or a UUID, or the start of one. A card takes its slots and MIG slices with it.
    """
    before = cordons.look(root)
    device = cordons.find(before, gpu)
    done = cordons.cordon(root, device, reason)
    say(_what_was_done(device, done))
    say_reason(done.cordon.reason)

    node = cordons.look_again(before)
    present = tenants.find(node)
    holders = eviction.holders_of(node, present, device["uuid"])
    count_follows = eviction.count_follows(node, present)
    if any(each["kinds"] for each in node.table.with_slices(device["uuid"])):
        say(_about_the_count(count_follows))

    if not holders:
        say(who_holds([]))
    elif not evict:
        command = f"sudo swarmhook cordon {device['index'] or device['uuid']} --evict"
        say(f"{who_holds(holders)} Nothing was stopped. To stop its holders, run '{command}'.")
    elif present.problem:
        raise SwarmhookError(f"its holders were not stopped, because {present.problem.message}", present.problem.fix)
    else:
        wait = eviction.seconds_until_counted(done.cordon.since)
        if count_follows and wait and not eviction.replacements_fit(node, present, holders):
            say(f"Waiting {wait} s for that before stopping anything, so that no replacement is sent here and refused.")
            sleep(wait)
            holders = _holders_if_still_cordoned(node, device)
        sys.exit(0 if _evict(root, holders) else 1)


def say_reason(reason: str) -> None:
    if reason != cordons.NO_REASON:
        output.show(output.hanging("  Reason: ", reason))


def say(text: str) -> None:
    output.show(output.wrap(text, output.width()))


def who_holds(holders: list[Holder]) -> str:
    if not holders:
        return "Nobody holds it."
    return f"It is still held by {listed([holder.name for holder in holders], most=20)}."


def _what_was_done(device: Device, done: cordons.Cordoned) -> str:
    name = name_of(device)
    if done.before is None:
        return f"Cordoned {name}. No further container gets it."
    already = f"{name} has been cordoned since {events.timestamp(done.cordon.since)}."
    return already if done.before == done.cordon else f"{already} Only its reason has changed."


def _about_the_count(count_follows: bool) -> str:
    if count_follows:
        return f"Swarm stops counting it within {eviction.COUNT_FOLLOWS_SECONDS} s, if the leader runs a monitor too."
    return (
        "Swarm still counts it, so a task that finds no other GPU here is refused. To have such tasks wait, run "
        "'sudo systemctl enable --now swarmhook-monitor' here and on the managers."
    )


def _holders_if_still_cordoned(node: Survey, device: Device) -> list[Holder]:
    """After an uncordon, the card could have a new holder that nobody meant to stop."""
    if not cordons.is_cordoned(node.root, device["uuid"]):
        raise SwarmhookError(f"{name_of(device)} was uncordoned meanwhile, so nothing was stopped")
    return eviction.holders_of(node, tenants.find(node), device["uuid"])


def _evict(root: str, holders: list[Holder]) -> bool:
    """Whether all were stopped. One that cannot be does not save the others."""
    remaining = []
    for holder in holders:
        try:
            stopped = eviction.stop(root, holder)
        except SwarmhookError as error:
            output.tell(f"{holder.name} was not stopped: {error}", "error: ")
            remaining.append(holder)
            continue
        if not holder.is_task:
            say(f"Stopped {holder.name}. Swarm did not start it, so start it again yourself.")
        elif stopped.exit_status == 0:
            say(
                f"Stopped {holder.name}. It ended with status 0, so swarm replaces it only if its service restarts on "
                "'any' condition, and a job counts it as done."
            )
        else:
            say(f"Stopped {holder.name}. Swarm replaces it as its restart policy says.")
    say(who_holds(remaining))
    return not remaining
