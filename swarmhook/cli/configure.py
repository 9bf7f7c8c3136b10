import sys
from functools import partial
from typing import Any, get_args

import click

from swarmhook.base import ids, limits, paths
from swarmhook.base.shapes import Inject, Unreserved
from swarmhook.base.words import counted, listed, printable, quoted
from swarmhook.configure import install, procedure, removal, undo
from swarmhook.configure.options import Flags
from swarmhook.configure.plan import FRONTS, Change, Plan, is_link
from swarmhook.configure.procedure import Outcome, Planner
from swarmhook.formats import text
from swarmhook.node.choices import KIND_NAME, SHARE_FORMS, Choices, Share, parse_share
from swarmhook.node.offers import WHOLE, Offer
from swarmhook.nvidia import smi
from swarmhook.nvidia.gpus import Inventory

from . import common_options, output

_DOCKER_OUTCOMES = {
    "nothing": "Docker already runs these settings.",
    "reload": "Docker took up the change without a restart.",
    "restart": "Docker was restarted, and has taken up the change.",
}
_DIFF_COLOURS = {"+": "green", "-": "red"}


_UNRESERVED_OUTCOMES = {
    "allow": "A container that reserved nothing can use any GPU, even one that a task holds.",
    "open": "A container that reserved nothing gets the cards that no task is on, and keeps tasks off them.",
    "deny": "A container that reserved nothing gets no GPU, and 'docker run --gpus' gets one that no task is on.",
    "deny-all": "A container that reserved nothing gets no GPU, and 'docker run --gpus' is refused.",
}
_NO_MONITOR = "It runs no monitor, so swarm goes on counting a card that has failed. --monitor turns that on."
_OPTION_GROUPS = {
    "Everyday options": (
        "restart",
        "dry_run",
        "shares",
        "exclude",
        "include",
        "kinds",
        "devices",
        "undoing",
        "removing",
    ),
    "Departures from the defaults": (
        "unreserved",
        "counts",
        "monitor",
        "limit_memory",
        "by_model",
        "inject",
        "hook",
    ),
}


class _GroupedHelp(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        records = {option.name: option.get_help_record(context) for option in self.get_params(context)}
        grouped = [name for names in _OPTION_GROUPS.values() for name in names]
        others = [name for name in records if name not in grouped]
        for title, names in (*_OPTION_GROUPS.items(), ("For scripts and machine images", others)):
            with formatter.section(title):
                formatter.write_dl([record for name in names if (record := records[name])])


@click.command(cls=_GroupedHelp, short_help="Set this machine up: its GPUs, the runtime and the monitor.")
@click.option("--restart", is_flag=True, help="Reload or restart Docker as needed. A restart stops this node's tasks.")
@click.option("--dry-run", is_flag=True, help="Print the diff and write nothing.")
@click.option("--check", is_flag=True, help="Like --dry-run, and exit 1 if a file would change.")
@click.option("--fail-if-pending", is_flag=True, help="Exit 1 unless Docker has taken up daemon.json.")
@click.option("--undo", "undoing", is_flag=True, help="Restore the files from before the last change.")
@click.option("--remove", "removing", is_flag=True, help="Take out what swarmhook added to this node.")
@click.option("--exact", is_flag=True, help="Return every choice that is not given here to its default.")
@click.option(
    "--counts/--no-counts",
    default=None,
    help="Tell swarm how many GPUs there are, which is the default, or their UUIDs.",
)
@click.option("--monitor/--no-monitor", default=None, help="Run the monitor and the boot unit, which is the default.")
@click.option("--kind", "kinds", multiple=True, metavar="[GPU=]NAME", help="The kind of all GPUs, or of some.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="KIND=DEVICE",
    help="Offer any other device, by its path or CDI name. KIND= takes the kind back.",
)
@click.option("--by-model/--no-by-model", default=None, help="Give each model its own kind, replacing any others.")
@click.option("--exclude", multiple=True, metavar="GPU", help="Keep a GPU out of swarm, from the next container on.")
@click.option("--include", multiple=True, metavar="GPU", help="Take back an --exclude.")
@click.option(
    "--share",
    "shares",
    multiple=True,
    metavar="[KIND=]N|SIZE",
    help="Divide each GPU into N slots, or into slots of a size such as 6GB.",
)
@click.option(
    "--limit-memory/--no-limit-memory",
    default=None,
    help="Always or never hold tasks to their slots' size. By default that is done where the node can.",
)
@click.option(
    "--unreserved",
    type=click.Choice(get_args(Unreserved), case_sensitive=False),
    help="With deny, the default, a container that reserved nothing gets no GPU, "
    "and --gpus gets one that no task is on. With open, a CUDA image gets those too. deny-all refuses --gpus.",
)
@click.option(
    "--inject",
    type=click.Choice(get_args(Inject), case_sensitive=False),
    help="Whether GPUs reach a container by a CDI spec or through NVIDIA's runtime.",
)
@click.option("--hook/--no-hook", default=None, help="Install as a hook of NVIDIA's runtime, not as the runtime.")
@click.option("--gpus-from", metavar="FILE", help="Read GPUs from saved nvidia-smi output (- for stdin).")
@common_options.root
@common_options.as_json
def configure(
    restart: bool,
    dry_run: bool,
    check: bool,
    fail_if_pending: bool,
    undoing: bool,
    removing: bool,
    gpus_from: str | None,
    root: str,
    as_json: bool,
    **choices: Any,
) -> None:
    """Find this machine's GPUs, advertise them by type, register the runtime and start the monitor.

    Run 'sudo swarmhook configure --restart' on every machine of the swarm, with or without GPUs.

    GPU is an index, a UUID or a kind. Choices are remembered, so a bare run repeats them.
    """
    flags = _flags(**choices)
    if (undoing and removing) or ((undoing or removing) and flags != Flags()):
        raise click.UsageError("--undo and --remove take no choices, and exclude each other")
    if restart and root:
        raise click.UsageError("--restart would restart this machine's Docker, which does not read --root")

    planner: Planner
    if undoing:
        planner = undo.plan
    elif removing:
        planner = partial(removal.plan, inventory=_read_inventory(gpus_from))
    else:
        # The driver is asked before the lock is taken, since it can be slow.
        inventory = _read_inventory(gpus_from) or install.ask_driver(root)
        if inventory:
            planner = partial(
                install.plan, inventory=inventory, flags=flags, restart=restart, is_from_driver=not gpus_from
            )
        else:
            planner = partial(install.plan_without_gpus, flags=flags, restart=restart)
    outcome = procedure.run(root, planner, _Progress(as_json), write=not (dry_run or check), may_restart=restart)

    if as_json:
        output.show_json(_report(outcome))
    else:
        _summarize(outcome)
    if fail_if_pending and outcome.docker_needs is None:
        output.tell("Docker is running but does not answer, so it may not have taken up daemon.json", "error: ")
        sys.exit(1)
    if (check and outcome.plan.changes) or (fail_if_pending and outcome.is_pending):
        sys.exit(1)


def _flags(kinds: tuple[str, ...], shares: tuple[str, ...], devices: tuple[str, ...], **others: Any) -> Flags:
    whole_node = [common_options.checked_kind(kind) for kind in kinds if "=" not in kind]
    if len(whole_node) > 1 or (whole_node and others["by_model"]):
        raise click.UsageError("give one --kind NAME or --by-model, not more")
    if both := set(others["exclude"]) & set(others["include"]):
        raise click.UsageError(f"{quoted(min(both))} is given to both --exclude and --include")
    renames = []
    for kind in kinds:
        gpu, equals, name = kind.partition("=")
        if equals:
            renames.append((gpu.strip(), common_options.checked_kind(name.strip()) if name else ""))

    by_kind: dict[str, Share] = {}
    for given in shares:
        kind, _, amount = given.rpartition("=")
        share = parse_share(amount)
        if not share:
            raise click.BadParameter(f"{quoted(amount)} is not {SHARE_FORMS}", param_hint="--share")
        if by_kind.setdefault(kind.strip(), share) != share:
            raise click.UsageError(f"--share is given twice for {quoted(kind) if kind else 'the whole node'}")
    for_all = by_kind.pop("", None)
    kind = whole_node[0] if whole_node else ""
    return Flags(
        kind=kind, renames=tuple(renames), share=for_all, shares=by_kind, devices=tuple(map(_device, devices)), **others
    )


def _device(given: str) -> tuple[str, str]:
    kind, equals, device = (part.strip() for part in given.partition("="))
    if not equals or not KIND_NAME.fullmatch(kind):
        raise click.BadParameter(f"write KIND=DEVICE, as in fuse=/dev/fuse, not {quoted(given)}", param_hint="--device")
    return kind, device


def _read_inventory(path: str | None) -> Inventory | None:
    return None if path is None else smi.parse(text.read_argument(path, limits.INVENTORY), path)


class _Progress:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def planned(self, plan: Plan) -> None:
        if self._as_json:
            return
        summaries = {change: _in_a_line(change) for change in plan.changes}
        for change, summary in summaries.items():
            if not summary:
                _show_diff(change)
        for change, summary in summaries.items():
            if summary:
                click.echo(f"{change.path}: {summary}")

    def warn(self, note: str) -> None:
        output.tell(note, "warning: ")

    def wait(self, for_what: str) -> None:
        output.tell(f"Waiting for {for_what}.")


def _show_diff(change: Change) -> None:
    for line in change.diff().split("\n")[:-1]:
        shown = "\t".join(map(printable, line.split("\t")))
        click.echo(output.paint(shown, _DIFF_COLOURS.get(line[0], "")))


def _in_a_line(change: Change) -> str:
    """For the files that nobody edits by hand. The others are shown as a diff."""
    if is_link(change.path):
        return "the unit is disabled" if change.after is None else "the unit is enabled"
    if change.path in FRONTS:
        noun, purpose = "script", ", through which containers start"
    elif change.path == paths.OFFER:
        noun, purpose = "record", " of which cards each kind means"
    elif change.path.endswith(".service"):
        noun, purpose = "unit", ""
    else:
        return ""
    if change.before is None:
        return f"a new {noun}{purpose}"
    return f"the {noun} is {'removed' if change.after is None else 'updated'}"


def _report(outcome: Outcome) -> dict[str, object]:
    plan = outcome.plan
    return {
        "changed": bool(plan.changes),
        "written": outcome.written and bool(plan.changes),
        "restart_needed": outcome.is_pending,
        "docker": outcome.docker_did,
        "docker_needs": outcome.docker_needs,
        "node_update": outcome.updates_node,
        "kinds": {name: offer.units for name, offer in plan.offers.items()},
        "files": [{"path": change.path, "diff": change.diff()} for change in plan.changes],
        "warnings": plan.notes,
    }


def _summarize(outcome: Outcome) -> None:
    plan = outcome.plan
    if not plan.changes:
        output.tell("Nothing to change.")
    else:
        output.tell(f"{'Changed' if outcome.written else 'Would change'} {counted(len(plan.changes), 'file')}.")
    if plan.newly_excluded:
        gpus = listed([card.name for card in plan.newly_excluded])
        verb = "holds" if outcome.written else "would hold"
        output.tell(f"Excluding {gpus} {verb} from the next container on, with no restart.")
    for line in _about_docker(outcome):
        output.tell(line)
    if not plan.choices:
        return
    is_in_force = (outcome.written or not plan.changes) and not outcome.is_pending
    output.tell("How this node works now:" if is_in_force else "How this node will then work:")
    for line in _what_the_node_does(outcome, plan.choices):
        output.tell(f"  {line}")
    if outcome.written and plan.changes and plan.offers and not plan.newly_excluded:
        output.tell("To try it, on a manager:")
        kind, offer = next(iter(plan.offers.items()))
        look = "ls /dev" if offer.is_of_devices else "nvidia-smi -L"
        output.tell(
            f"    docker service create --name gpu-test --generic-resource {kind}=1 ubuntu sh -c '{look}; sleep 600'"
        )


def _what_the_node_does(outcome: Outcome, choices: Choices) -> list[str]:
    plan = outcome.plan
    if not plan.inventory:
        monitor = "Its monitor keeps swarm's count of GPUs true whenever it leads the swarm."
        return ["It has no NVIDIA GPU, so Docker is left alone.", monitor if outcome.runs_monitor else _NO_MONITOR]
    lines = [f"{kind}: {_describe(offer)}" for kind, offer in plan.offers.items()]
    if not plan.inventory.gpus:
        return [
            *lines,
            "The monitor takes an unplugged device out of service." if outcome.runs_monitor else _NO_MONITOR,
        ]
    if choices.counts:
        lines.append("Swarm is told how many there are of each kind, and the node picks each task's cards.")
    else:
        lines.append("Swarm is told each GPU's UUID.")
    if choices.hook and choices.unreserved_policy != "allow":
        lines.append("A container that reserved nothing gets no GPU, but 'docker run --gpus' bypasses a hook.")
    else:
        lines.append(_UNRESERVED_OUTCOMES[choices.unreserved_policy])
    shares = [offer.share for offer in plan.offers.values() if offer.share != WHOLE and not offer.is_of_devices]
    if plan.limits_memory:
        condition = "" if plan.is_from_driver else " if it can, which 'swarmhook doctor' tells"
        lines.append(f"The driver holds each task to the size of its slots{condition}.")
    if any(not (share.mib and plan.limits_memory) for share in shares):
        lines.append("Its slots do not limit memory, so tasks that share a GPU can exhaust it for each other.")
    monitor = "The monitor takes a failing card out of service, and each boot takes up new and swapped cards."
    return [*lines, monitor if outcome.runs_monitor else _NO_MONITOR]


def _describe(offer: Offer) -> str:
    models = ", ".join(dict.fromkeys(gpu.name for gpu in offer.gpus)) or "cannot be read"
    gpus = f"{counted(len(ids.gpus_of(offer.units)), 'GPU')} ({models})"
    if offer.is_of_devices:
        gpus = listed([gpu.uuid.replace(" ", ",") for gpu in offer.gpus], 8)
    if offer.share.mib:
        return f"{gpus}, {counted(len(offer.units), 'slot')} of {offer.share} in all"
    return gpus if offer.share == WHOLE else f"{gpus}, {offer.share.slots} slots each"


def _about_docker(outcome: Outcome) -> list[str]:
    if outcome.docker_did:
        return [_DOCKER_OUTCOMES[outcome.docker_did]]
    if not outcome.is_pending:
        return []
    if outcome.plan.changes and not outcome.written:
        if outcome.docker_needs == "reload":
            return ["Docker would take this up by a reload, with no restart."]
        return ["Docker would have to be restarted to take this up, which stops this node's tasks."]
    is_install = outcome.plan.inventory is not None
    if outcome.docker_needs == "reload":
        command = "swarmhook configure --restart" if is_install else "systemctl reload docker"
        return ["Docker can take this up by a reload, with no restart:", f"    sudo {command}"]
    command = "swarmhook configure --restart" if is_install else "systemctl restart docker"
    return ["Docker must be restarted to take this up, which stops this node's tasks:", f"    sudo {command}"]
