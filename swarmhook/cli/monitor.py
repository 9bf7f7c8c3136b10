import signal
import sys
from collections import Counter
from contextlib import ExitStack, closing

import click

from swarmhook.monitor.listener import Address, parse_address
from swarmhook.nvidia import kernel_log
from swarmhook.runtime.errors import SwarmhookError, counted
from swarmhook.swarm.relay import STALE_SECONDS
from swarmhook.swarm.reports import Report

from . import options, output

PASS_SECONDS = 15


def _address(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Address | None:
    try:
        return None if text is None else parse_address(text)
    except SwarmhookError as error:
        raise click.BadParameter(str(error)) from None


@click.command(short_help="Watch this node's GPUs, and report them to the managers.")
@click.option("--once", is_flag=True, help="Make one pass and end. This is safe beside a running monitor.")
@click.option("--listen", metavar="ADDRESS", callback=_address, help="Serve /metrics there, as in 127.0.0.1:9477.")
@click.option("--textfile", metavar="PATH", help="Write the metrics there, for node_exporter.")
@click.option("--kernel-log", "log_path", metavar="PATH", help="Read kernel messages there, not from /dev/kmsg.")
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.IntRange(1, STALE_SECONDS // 2),
    default=PASS_SECONDS,
    show_default=True,
    help="The time from one pass to the next.",
)
@options.root
def monitor(
    once: bool, listen: Address | None, textfile: str | None, log_path: str | None, interval: int, root: str
) -> None:
    """Take failing GPUs out of service and put recovered ones back, and write this node's report.

    On the swarm's leader it also does what 'swarmhook sync' does. It never stops a task, and no container waits for it.
    Turn it on with 'sudo systemctl enable --now swarmhook-monitor'.
    """
    # prometheus_client would slow every other command's start.
    from swarmhook.monitor import loop
    from swarmhook.monitor.publisher import Publisher

    if once and listen:
        raise click.UsageError("--once ends before anything could be scraped: use --textfile, or leave --once out")
    voice = loop.Voice(say=output.tell, warn=lambda problem: output.tell(str(problem), "warning: "))
    with ExitStack() as stack:
        if not once:
            stack.enter_context(loop.alone(root))
        publisher = stack.enter_context(closing(Publisher(root, textfile, listen)))
        watcher = loop.Monitor(root, log_path or root + kernel_log.DEVICE, publisher, voice)
        stack.callback(watcher.close)
        if once:
            watcher.run_once()
            if watcher.report:
                output.show([_summary(watcher.report)])
            sys.exit(1 if watcher.steps.any_failed else 0)
        signal.signal(signal.SIGTERM, lambda _number, _frame: sys.exit(0))
        output.tell(f"watching this node's GPUs every {interval} s")
        watcher.run(interval)


def _summary(report: Report) -> str:
    """As in "3 GPUs: 2 ready, 1 failed; health unknown for 1"."""
    if not report.cards:
        return "no GPUs"
    states = Counter(card.state for card in report.cards)
    summary = f"{counted(len(report.cards), 'GPU')}: {', '.join(f'{n} {state}' for state, n in states.items())}"
    if unknown := sum(not card.health_known for card in report.cards):
        summary += f"; health unknown for {unknown}"
    return summary
