import signal
import sys
from collections import Counter
from contextlib import ExitStack

import click

from swarmhook.base import files, ids, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import counted, quoted
from swarmhook.monitor.loop import Monitor
from swarmhook.monitor.metrics import Address, Publisher
from swarmhook.monitor.threads import Log
from swarmhook.node.reports import STALE_SECONDS, Report
from swarmhook.nvidia import kernel_log

from . import common_options, output

PASS_SECONDS = 15


def _address(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Address | None:
    if text is None:
        return None
    host, colon, digits = text.strip().rpartition(":")
    port = ids.whole_number(digits)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not colon or not port or port > 65535 or is_bare_ipv6:
        fix = "give HOST:PORT, such as 127.0.0.1:9477 or [::1]:9477, or :9477 for every address of this node"
        raise click.BadParameter(f"{quoted(text)} is not an address to listen on; {fix}")
    return host.strip("[]"), port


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
@common_options.root
def monitor(
    once: bool, listen: Address | None, textfile: str | None, log_path: str | None, interval: int, root: str
) -> None:
    """Take failing GPUs out of service and put recovered ones back, and write this node's report.

    On the swarm's leader it also does what 'swarmhook sync' does. No container needs it in order to start.
    'sudo swarmhook configure' turns it on.
    """
    if once and listen:
        raise click.UsageError("--once ends before anything could be scraped: use --textfile, or leave --once out")
    log = Log(root, say=output.tell, warn=lambda problem: output.tell(str(problem), "warning: "))
    with ExitStack() as stack:
        if not once:
            _be_the_only_one(root, stack)
        watcher = Monitor(root, log_path or root + kernel_log.DEVICE, Publisher(root, textfile, listen), log)
        if not once:
            signal.signal(signal.SIGTERM, lambda _number, _frame: sys.exit(0))
            output.tell(f"watching this node's GPUs every {interval} s")
            watcher.run(interval)
        watcher.run_once()
    if watcher.report.latest:
        output.show([_summary(watcher.report.latest)])
    sys.exit(1 if log.failed else 0)


def _be_the_only_one(root: str, stack: ExitStack) -> None:
    """Two would count everything twice."""
    try:
        stack.enter_context(files.Lock(root + paths.MONITOR_LOCK, seconds=2))
    except files.LockBusy:
        fix = "see it with 'systemctl status swarmhook-monitor', or make one pass with 'swarmhook monitor --once'"
        raise SwarmhookError("a monitor is already running on this node", fix) from None


def _summary(report: Report) -> str:
    """As in "3 GPUs: 2 ready, 1 failed; health unknown for 1"."""
    if not report.cards:
        return "no GPUs"
    states = Counter(card.state for card in report.cards)
    nouns = Counter("GPU" if card.is_gpu else "device" for card in report.cards)
    cards = " and ".join(counted(number, noun) for noun, number in nouns.items())
    summary = f"{cards}: {', '.join(f'{n} {state}' for state, n in states.items())}"
    if unknown := sum(not card.health_known for card in report.cards):
        summary += f"; health unknown for {unknown}"
    return summary
