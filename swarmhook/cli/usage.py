import csv
import io
import os
import sys
import time
from collections.abc import Iterator

import click

from swarmhook.base import events
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed, nodes_by_message, printable
from swarmhook.engine import client
from swarmhook.formats import times
from swarmhook.usage import exchange, totals
from swarmhook.usage.exchange import Answers
from swarmhook.usage.totals import BY_OWNER, LABEL_PREFIX, Name, Query, Sum, Totals, parse_grouping

from . import common_options, output

_NO_NAME = "(none)"
_FORMULA_MARKS = ("=", "+", "-", "@")

Rows = list[tuple[Name, Sum]]


@click.command(short_help="Show who reserved how many GPU hours.")
@click.option(
    "--since",
    metavar="WHEN",
    default="30d",
    show_default=True,
    help="How long ago, as in 12h, or a local date, as in 2026-03 or '2026-03-15 08:00'.",
)
@click.option("--until", metavar="WHEN", help="Where the period ends. A date means its first moment.")
@click.option(
    "--by",
    metavar="WHAT",
    multiple=True,
    default=["service"],
    show_default=True,
    help="service, stack, kind, node, owner or label:KEY. Repeat it for a table by several.",
)
@click.option("--all", "every_node", is_flag=True, help="Add up every node of the swarm. Needs a manager.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
@common_options.as_json
@common_options.root
def usage(
    since: str, until: str | None, by: tuple[str, ...], every_node: bool, as_csv: bool, as_json: bool, root: str
) -> None:
    """Show the GPU hours that were reserved, and the cards' mean utilisation meanwhile.

    One GPU hour is one whole card for an hour. A slot or a MIG slice counts as its fraction of the card. The hours are
    recorded by swarmhook-monitor. With --all, the exit status is 1 if a node with GPUs fails to answer.
    """
    if as_csv and as_json:
        raise click.UsageError("--csv and --json cannot be used together")
    now = time.time()
    query = _query(since, until, by, now)
    gathered = _gather(query, every_node, root)
    rows = _rows(query, gathered)
    end = now if until is None else query.until
    if as_json:
        output.show_json(_json(query, end, rows, gathered))
    elif as_csv:
        click.echo(_csv(query, rows), nl=False)
        for note in _notes(query, rows, gathered):
            output.tell(note, "note: ")
    else:
        output.show(_lines(query, end, rows, gathered))
    unheard = [node for node in gathered.missing if node not in gathered.closed]
    for node in unheard:
        output.tell(f"{node} is missing from the totals: {gathered.missing[node]}", "error: ")
    sys.exit(1 if unheard else 0)


def _query(since: str, until: str | None, by: tuple[str, ...], now: float) -> Query:

    try:
        start = times.parse_moment(since, now)
        # With no end, hours that were recorded while the clock was ahead count too.
        end = times.END_OF_TIME if until is None else times.parse_moment(until, now)
        query = Query(start, end, tuple(dict.fromkeys(map(parse_grouping, by))))
    except SwarmhookError as error:
        raise click.UsageError(str(error)) from None
    if len(query.by) > totals.MOST_GROUPINGS:
        raise click.UsageError(f"give --by at most {totals.MOST_GROUPINGS} times")
    if start >= (now if until is None else end):
        later = "the present" if until is None else f"--until ({times.local_time(end)})"
        raise click.UsageError(f"--since ({times.local_time(start)}) must be earlier than {later}")
    return query


def _gather(query: Query, every_node: bool, root: str) -> Answers:

    if not every_node:
        return exchange.Answers({os.uname().nodename: totals.add_up(root, query)})
    with client.connect_to_manager() as api:
        if sys.stderr.isatty():
            output.tell("Waiting for each node's monitor to answer.")
        return exchange.gather(api, query)


def _rows(query: Query, gathered: Answers) -> Rows:
    """The largest first."""

    together = Totals()
    for node, found in gathered.totals.items():
        for name, amount in found.sums.items():
            together.add(
                tuple(node if by == "node" else text for by, text in zip(query.by, name, strict=False)), amount
            )
    return sorted(together.sums.items(), key=lambda row: (-row[1].reserved, row[0]))


def _total(rows: Rows) -> Sum:

    total = Sum()
    for _, amount in rows:
        total.add(amount)
    return total


def _notes(query: Query, rows: Rows, gathered: Answers) -> Iterator[str]:
    """What several nodes say alike is said once."""
    said = [(node, caveat.message) for node, found in gathered.totals.items() for caveat in found.caveats]
    is_one_node = len(gathered.totals) + len(gathered.missing) == 1
    for message, nodes in nodes_by_message(said).items():
        yield message if is_one_node else f"{listed(nodes)}: {message}"
    for node in sorted(gathered.closed):
        yield f"The hours of {node} are not in these totals: {gathered.missing[node]}."
    for place, by in enumerate(query.by):
        if by.startswith(LABEL_PREFIX) and by != BY_OWNER and {name[place] for name, _ in rows} == {""}:
            yield (
                f"No container had the label {_title(by)}. A service's own labels do not reach its containers: use"
                " --container-label, or in a stack file 'labels' outside 'deploy'."
            )


def _as_asked(grouping: str) -> str:
    return "owner" if grouping == BY_OWNER else grouping


def _title(grouping: str) -> str:
    return _as_asked(grouping).removeprefix(LABEL_PREFIX)


def _lines(query: Query, end: float, rows: Rows, gathered: Answers) -> Iterator[str]:
    period = f"from {times.local_time(query.since)} to {times.local_time(end)}"
    where = listed(list(gathered.totals)) or "any node that answered"
    if rows:
        yield from output.hanging("", f"GPU hours on {where}, {period}")
        yield ""
        named = [([text or _NO_NAME for text in name], amount) for name, amount in rows]
        named.append((["TOTAL", *[""] * (len(query.by) - 1)], _total(rows)))
        cells = [(*name, _hours_cell(amount), _utilisation_cell(amount)) for name, amount in named]
        yield from output.table([(*(_title(by).upper() for by in query.by), "GPU HOURS", "MEAN UTILISATION"), *cells])
    else:
        yield from output.hanging("", f"No GPU hours were recorded on {where} {period}.")
    notes = list(_notes(query, rows, gathered))
    if notes:
        yield ""
    for note in notes:
        yield from output.hanging("Note: ", note)


def _hours_cell(amount: Sum) -> str:
    """A job of a few seconds does not show as zero."""
    hours = amount.reserved / times.HOUR
    return f"{hours:9.4f}" if hours < 0.1 else f"{hours:7.2f}"


def _utilisation_cell(amount: Sum) -> str:
    if amount.utilisation is None:
        return "unknown"
    known = amount.measured / amount.reserved
    if known >= 0.9:
        return f"{amount.utilisation:3.0f}%"
    return f"{amount.utilisation:3.0f}% (known for {max(known, 0.01):.0%} of the time)"


def _figures(amount: Sum) -> dict[str, float | None]:
    return {
        "gpu_hours": round(amount.reserved / times.HOUR, 6),
        "mean_utilisation": None if amount.utilisation is None else round(amount.utilisation, 1),
        "measured_gpu_hours": round(amount.measured / times.HOUR, 6),
    }


def _json(query: Query, end: float, rows: Rows, gathered: Answers) -> dict[str, object]:
    return {
        "since": events.timestamp(query.since),
        "until": events.timestamp(end),
        "by": _as_asked(query.by[0]),
        "groupings": [_as_asked(by) for by in query.by],
        "rows": [
            {"name": name[0] or None, "names": [text or None for text in name], **_figures(amount)}
            for name, amount in rows
        ],
        "total": _figures(_total(rows)),
        "nodes": list(gathered.totals),
        "missing": [
            {"node": node, "message": problem.message, "fix": problem.fix} for node, problem in gathered.missing.items()
        ],
        "gaps": [
            {
                "node": node,
                "cause": caveat.cause,
                "times": caveat.times,
                "seconds": round(caveat.seconds),
                "message": caveat.message,
            }
            for node, found in gathered.totals.items()
            for caveat in found.caveats
        ],
    }


def _csv(query: Query, rows: Rows) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        [*(_csv_text(_as_asked(by)) for by in query.by), "gpu_hours", "mean_utilisation", "measured_gpu_hours"]
    )
    for name, amount in rows:
        figures = [
            "" if figure is None else f"{figure:f}".rstrip("0").rstrip(".") for figure in _figures(amount).values()
        ]
        writer.writerow([*map(_csv_text, name), *figures])
    return text.getvalue()


def _csv_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula. Some also begin a new cell at a semicolon."""
    parts = printable(text).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_MARKS) else part for part in parts)
