import sys
from functools import partial
from typing import Any, get_args

import click

from swarmhook.configure import install, procedure, removal, undo
from swarmhook.configure.layout import WHOLE, Kind
from swarmhook.configure.notes import name_of
from swarmhook.configure.options import Flags
from swarmhook.configure.plan import FRONTS, Change, Plan
from swarmhook.configure.procedure import Outcome, Planner
from swarmhook.formats import text
from swarmhook.node.choices import SHARE_FORMS, Share, parse_share
from swarmhook.nvidia import smi
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import limits
from swarmhook.runtime.errors import counted, listed, printable, quoted
from swarmhook.runtime.shapes import Inject, Unreserved

from . import options, output

_DOCKER_OUTCOMES = {
    "nothing": "Docker already runs these settings.",
    "reload": "Docker took up the change without a restart.",
    "restart": "Docker was restarted, and has taken up the change.",
}
_DIFF_COLOURS = {"+": "green", "-": "red"}


@click.command(short_help="Advertise this node's GPUs and register the runtime.")
@click.option("--restart", is_flag=True, help="Reload or restart Docker as needed. A restart stops this node's tasks.")
@click.option("--dry-run", is_flag=True, help="Print the diff and write nothing.")
@click.option("--check", is_flag=True, help="Like --dry-run, and exit 1 if a file would change.")
@click.option("--fail-if-pending", is_flag=True, help="Exit 1 unless Docker has taken up daemon.json.")
@click.option("--undo", "undoing", is_flag=True, help="Restore the files from before the last change.")
@click.option("--remove", "removing", is_flag=True, help="Take out what swarmhook added to this node.")
@click.option("--exact", is_flag=True, help="Return every choice that is not given here to its default.")
@click.option("--counts/--no-counts", default=None, help="Advertise how many GPUs there are, and not their UUIDs.")
@click.option("--kind", "kinds", multiple=True, metavar="[GPU=]NAME", help="The kind of all GPUs, or of some.")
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
@click.option("--limit-memory/--no-limit-memory", default=None, help="Have the driver hold tasks to their slots' size.")
@click.option(
    "--unreserved",
    type=click.Choice(get_args(Unreserved), case_sensitive=False),
    help="Whether a container that reserved nothing may see GPUs. deny-all also refuses 'docker run --gpus'.",
)
@click.option(
    "--inject",
    type=click.Choice(get_args(Inject), case_sensitive=False),
    help="Whether GPUs reach a container by a CDI spec or through NVIDIA's runtime.",
)
@click.option("--hook/--no-hook", default=None, help="Install as a hook of NVIDIA's runtime, not as the runtime.")
@click.option("--gpus-from", metavar="FILE", help="Read GPUs from saved nvidia-smi output (- for stdin).")
@options.root
@options.as_json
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
    """Find this node's GPUs, advertise them by type, and register the runtime.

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
        planner = partial(install.plan, inventory=inventory, flags=flags, is_from_driver=gpus_from is None)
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


def _flags(kinds: tuple[str, ...], shares: tuple[str, ...], **others: Any) -> Flags:
    whole_node = [options.checked_kind(kind) for kind in kinds if "=" not in kind]
    if len(whole_node) > 1 or (whole_node and others["by_model"]):
        raise click.UsageError("give one --kind NAME or --by-model, not more")
    renames = []
    for kind in kinds:
        gpu, equals, name = kind.partition("=")
        if equals:
            renames.append((gpu.strip(), options.checked_kind(name.strip()) if name else ""))

    by_kind: dict[str, Share] = {}
    for given in shares:
        kind, _, amount = given.rpartition("=")
        share = parse_share(amount)
        if not share:
            raise click.BadParameter(f"{quoted(amount)} is not {SHARE_FORMS}", param_hint="--share")
        by_kind[kind.strip()] = share
    for_all = by_kind.pop("", None)
    kind = whole_node[0] if whole_node else ""
    return Flags(kind=kind, renames=tuple(renames), share=for_all, shares=by_kind, **others)


def _read_inventory(path: str | None) -> Inventory | None:
    return None if path is None else smi.parse(text.read_argument(path, limits.INVENTORY), path)


class _Progress:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def planned(self, plan: Plan) -> None:
        if self._as_json:
            return
        for change in plan.changes:
            if change.path not in FRONTS:
                _show_diff(change)
        for change in plan.changes:
            if change.path in FRONTS:
                click.echo(f"{change.path}: {_what_happens_to_script(change)}")

    def warn(self, note: str) -> None:
        output.tell(note, "warning: ")


def _show_diff(change: Change) -> None:
    for line in change.diff().split("\n")[:-1]:
        shown = "\t".join(map(printable, line.split("\t")))
        click.echo(output.paint(shown, _DIFF_COLOURS.get(line[0], "")))


def _what_happens_to_script(change: Change) -> str:
    if change.after is None:
        return "the script is removed"
    if change.before is None:
        return "a new script, through which containers start"
    return "the script is updated"


def _report(outcome: Outcome) -> dict[str, object]:
    plan = outcome.plan
    return {
        "changed": bool(plan.changes),
        "written": outcome.written and bool(plan.changes),
        "restart_needed": outcome.is_pending,
        "docker": outcome.docker_did,
        "docker_needs": outcome.docker_needs,
        "node_update": outcome.updates_node,
        "kinds": {name: kind.units for name, kind in plan.layout.items()},
        "files": [{"path": change.path, "diff": change.diff()} for change in plan.changes],
        "warnings": plan.notes,
    }


def _summarize(outcome: Outcome) -> None:
    plan = outcome.plan
    for name, kind in plan.layout.items():
        output.tell(f"{name}: {_describe(kind)}")
    if not plan.changes:
        output.tell("Nothing to change.")
    else:
        output.tell(f"{'Changed' if outcome.written else 'Would change'} {counted(len(plan.changes), 'file')}.")
    if plan.newly_excluded:
        gpus = listed([name_of(gpu) for gpu in plan.newly_excluded])
        verb = "holds" if outcome.written else "would hold"
        output.tell(f"Excluding {gpus} {verb} from the next container on, with no restart.")
    for line in _about_docker(outcome):
        output.tell(line)
    if outcome.written and plan.layout and not plan.only_withdraws:
        output.tell("To try it, on a manager:")
        output.tell(
            f"    docker service create --name gpu-test --generic-resource {next(iter(plan.layout))}=1 "
            "ubuntu sh -c 'nvidia-smi -L; sleep 600'"
        )


def _describe(kind: Kind) -> str:
    models = ", ".join(dict.fromkeys(gpu.name for gpu in kind.gpus)) or "cannot be read"
    gpus = f"{counted(kind.number_of_gpus, 'GPU')} ({models})"
    if kind.share.mib:
        return f"{gpus}, {counted(len(kind.units), 'slot')} of {kind.share} in all"
    return gpus if kind.share == WHOLE else f"{gpus}, {kind.share.slots} slots each"


def _about_docker(outcome: Outcome) -> list[str]:
    if outcome.docker_did:
        return [_DOCKER_OUTCOMES[outcome.docker_did]]
    if not outcome.is_pending:
        return []
    if outcome.plan.only_withdraws:
        return [
            "Docker can keep running. Until it next starts, swarm still counts the GPUs that were taken out,",
            "and a task that it places on one gets a free GPU of the same kind, or is refused if there is none.",
        ]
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
