import sys
from concurrent.futures import Future
from threading import Thread
from time import sleep

import click

from swarmhook.base import events, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed
from swarmhook.engine import containers
from swarmhook.node import cordons, withdrawals
from swarmhook.node.cards import Card, Holder
from swarmhook.node.look import look
from swarmhook.node.survey import Survey
from swarmhook.runtime.waiting import NEWS_SECONDS
from swarmhook.swarm import eviction
from swarmhook.swarm.eviction import Terms

from . import common_options, output


@click.command(short_help="Take a GPU out of service, with no restart.")
@click.argument("gpu")
@click.option("--reason", metavar="TEXT", default="", help="Why, for 'swarmhook status' and for refused tasks.")
@click.option("--evict", is_flag=True, help="Also stop the containers that hold it, so that swarm places them again.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(0, 10**6),
    help="With --evict, kill a holder that has not ended by then, though never within a grace period that is known.",
)
@common_options.root
def cordon(gpu: str, reason: str, evict: bool, timeout: int | None, root: str) -> None:
    """Give GPU to no further container, until 'swarmhook uncordon'.

    GPU is an index, a UUID or the start of one, or a device's name. A card takes its slots and MIG slices with it.
    """
    if timeout is not None and not evict:
        raise click.UsageError("--timeout goes with --evict")
    before = cordons.quick_survey(root)
    card = cordons.find(before, gpu)
    done = cordons.cordon(root, card, reason)
    say(_what_was_done(card, done))
    say_reason(done.cordon.reason)

    if withdrawals.CORDONS.is_only_in_memory(root):
        message = f"{root}{paths.STATE} cannot be written, so the cordon holds only until the next reboot"
        output.tell(f"{message}; make room on that disk, and the monitor then saves it", "warning: ")
    node = before.again()
    report = look(node)
    holders = eviction.holders_of(report, card)
    count_follows = eviction.count_follows(root)
    kinds = [node.table.kinds[kind] for each in node.table.with_slices(card.uuid) for kind in each.kinds]
    is_counted = all(kind.count is not None for kind in kinds)
    if kinds:
        say(_about_the_count(is_counted, count_follows))

    if not holders:
        say(who_holds([]))
    elif not evict:
        command = f"sudo swarmhook cordon {card.handle} --evict"
        say(f"{who_holds(holders)} Nothing was stopped. To stop its holders, run '{command}'.")
    else:
        _require_docker(root)
        terms = _agreed_terms(root, holders, timeout)
        wait = eviction.seconds_until_counted(done.cordon.since)
        if is_counted and count_follows and wait and not eviction.replacements_fit(report, holders):
            say(f"Waiting {wait} s for that before stopping anything, so that no replacement is sent here and refused.")
            sleep(wait)
            holders = [each for each in _holders_if_still_cordoned(node, card) if each.container in terms]
        sys.exit(0 if _evict(root, holders, terms) else 1)


def say_reason(reason: str) -> None:
    if reason != cordons.NO_REASON:
        output.show(output.hanging("  Reason: ", reason))


def say(text: str) -> None:
    output.show(output.wrap(text, output.width()))


def who_holds(holders: list[Holder]) -> str:
    if not holders:
        return "Nobody holds it."
    return f"It is still held by {listed([holder.short_name for holder in holders], most=20)}."


def _what_was_done(card: Card, done: cordons.Cordoned) -> str:
    name = card.name
    if done.before is None:
        return f"Cordoned {name}. No further container gets it."
    already = f"{name} has been cordoned since {events.timestamp(done.cordon.since)}."
    return already if done.before == done.cordon else f"{already} Only its reason has changed."


def _about_the_count(is_counted: bool, count_follows: bool) -> str:
    if is_counted and count_follows:
        return f"Swarm stops counting it within {NEWS_SECONDS} s, if the leader runs a monitor too."
    if is_counted:
        way = "run 'sudo swarmhook configure --monitor' here and on the managers"
    else:
        way = "drain this node and run 'sudo swarmhook configure --counts --restart'"
    return f"Swarm still counts it, so a task that finds no other here is refused. To have such tasks wait, {way}."


def _require_docker(root: str) -> None:
    try:
        containers.live(root)
    except SwarmhookError as error:
        raise SwarmhookError(
            f"its holders were not stopped, because {error.problem.message}", error.problem.fix
        ) from None


def _agreed_terms(root: str, holders: list[Holder], timeout: int | None) -> dict[str, Terms]:
    """By container. At a terminal, work that may be lost for good needs a yes."""
    terms = {holder.container: eviction.terms_for(root, holder, timeout) for holder in holders}
    warnings = [each.warning for each in terms.values() if each.warning]
    for warning in warnings:
        say(warning)
    if warnings and sys.stdin.isatty() and not click.confirm("Stop its holders all the same?", err=True):
        raise SwarmhookError("nothing was stopped, and the card stays cordoned")
    return terms


def _holders_if_still_cordoned(node: Survey, card: Card) -> list[Holder]:
    """After an uncordon, the card could have a new holder that nobody meant to stop."""
    if not cordons.is_cordoned(node.root, card.uuid):
        raise SwarmhookError(f"{card.name} was uncordoned meanwhile, so nothing was stopped")
    return eviction.holders_of(look(node), card)


def _evict(root: str, holders: list[Holder], terms: dict[str, Terms]) -> bool:
    """Whether all were stopped. They are stopped side by side, so that a slow one holds up no other."""
    outcomes: list[Future[int | None]] = [Future() for _ in holders]
    for holder, outcome in zip(holders, outcomes, strict=True):
        say(_about_the_wait(holder, terms[holder.container]))
        # Not a pool, whose threads would keep Ctrl-C from ending the command.
        Thread(target=_stop, args=(root, holder, terms[holder.container], outcome), daemon=True).start()
    remaining = []
    for holder, outcome in zip(holders, outcomes, strict=True):
        if error := outcome.exception():
            output.tell(f"{holder.short_name} was not stopped: {error}", "error: ")
            remaining.append(holder)
        elif not holder.task:
            say(f"Stopped {holder.short_name}. Start it again yourself.")
        elif terms[holder.container].is_job:
            say(f"Stopped {holder.short_name}. Its job goes back into the queue, unless it has --no-requeue.")
        elif outcome.result() == 0:
            say(
                f"Stopped {holder.short_name}. It ended with status 0, so swarm replaces it only if its service "
                "restarts on 'any' condition, and a job counts it as done."
            )
        else:
            say(f"Stopped {holder.short_name}. Swarm replaces it as its restart policy says.")
    say(who_holds(remaining))
    return not remaining


def _about_the_wait(holder: Holder, terms: Terms) -> str:
    waiting = f"Signalling {holder.short_name}, and waiting for it to end."
    if terms.waits_for_ever and holder.task:
        return f"{waiting} Only a manager knows its grace period, so it is not killed without --timeout SECONDS."
    if terms.waits_for_ever or terms.kill_after is None:
        return waiting
    return f"{waiting} It is killed after {terms.kill_after} s."


def _stop(root: str, holder: Holder, terms: Terms, outcome: Future[int | None]) -> None:
    try:
        outcome.set_result(eviction.stop(root, holder, terms))
    except Exception as error:
        outcome.set_exception(error)
