import sys
from contextlib import nullcontext
from typing import Any

import click

from swarmhook.configure.options import Options
from swarmhook.configure.plan import Plan
from swarmhook.configure.procedure import Procedure, lock
from swarmhook.formats import text
from swarmhook.nvidia import nvml, smi
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import ids, limits
from swarmhook.runtime.errors import SwarmhookError, counted, printable, quoted

from . import options, output

_DOCKER_OUTCOMES = {
    "nothing": "Docker already runs these settings.",
    "reload": "Docker took up the change without a restart.",
    "restart": "Docker was restarted, and has taken up the change.",
}


@click.command(short_help="Advertise this node's GPUs and register the runtime.")
@click.option("--restart", is_flag=True, help="Restart Docker if the change needs it. That stops this node's tasks.")
@click.option("--dry-run", is_flag=True, help="Print the diff and write nothing.")
@click.option("--check", is_flag=True, help="Like --dry-run, and exit 1 if something would change.")
@click.option("--undo", is_flag=True, help="Restore the files from before the last change.")
@click.option("--remove", is_flag=True, help="Take out what swarmhook added to this node.")
@click.option("--kind", "kinds", multiple=True, metavar="[GPU=]NAME", help="The kind of all GPUs, or of some.")
@click.option("--by-model/--no-by-model", default=None, help="Give each model its own kind, replacing any others.")
@click.option("--exclude", multiple=True, metavar="GPU", help="Keep a GPU out of swarm.")
@click.option("--include", multiple=True, metavar="GPU", help="Take back an --exclude.")
@click.option("--share", "shares", multiple=True, metavar="[KIND=]N", help="Let N tasks share each GPU.")
@click.option(
    "--unreserved",
    type=click.Choice(["allow", "deny"], case_sensitive=False),
    help="Whether a container that reserved nothing may see GPUs.",
)
@click.option("--hook/--no-hook", default=None, help="Install as a hook of NVIDIA's runtime, not as the runtime.")
@click.option("--gpus-from", metavar="FILE", help="Read GPUs from saved nvidia-smi output (- for stdin).")
@options.root
@options.as_json
def configure(
    restart: bool,
    dry_run: bool,
    check: bool,
    undo: bool,
    remove: bool,
    gpus_from: str | None,
    root: str,
    as_json: bool,
    **choices: Any,
) -> None:
    """Find this node's GPUs, advertise them by type, and register the runtime.

    GPU is an index, a UUID or a kind. Choices are remembered, so a bare run repeats them.
    """
    wanted, writes = _options(**choices), not (dry_run or check)
    if (undo and remove) or ((undo or remove) and wanted != Options()):
        raise click.UsageError("--undo and --remove take no choices, and exclude each other")
    if restart and root:
        raise click.UsageError("--restart would restart this machine's Docker, which does not read --root")
    inventory = None if undo or remove else _inventory(gpus_from)

    with lock(root) if writes else nullcontext():
        procedure = Procedure(root)
        if inventory:
            procedure.plan_install(inventory, wanted)
        elif undo:
            procedure.plan_undo()
        else:
            procedure.plan_removal()
        plan = procedure.plan
        if not as_json:
            _show_diff(plan)
        if writes:
            procedure.write(then_restart=restart)
        for note in plan.notes:
            output.tell(note, "warning: ")
        docker = procedure.bring_docker_into_line() if restart and writes else None

    restart_needed = procedure.restart_needed and not docker
    if as_json:
        output.show_json(_report(plan, writes, restart_needed, docker))
    else:
        _summarize(plan, writes, restart_needed, docker)
    sys.exit(1 if check and plan.changes else 0)


def _options(kinds: tuple[str, ...], shares: tuple[str, ...], **others: Any) -> Options:
    whole_node = [options.checked_kind(kind) for kind in kinds if "=" not in kind]
    if len(whole_node) + bool(others["by_model"]) > 1:
        raise click.UsageError("give one --kind NAME or --by-model, not more")
    pairs = (kind.partition("=") for kind in kinds if "=" in kind)
    renames = tuple((gpu.strip(), name and options.checked_kind(name.strip())) for gpu, _, name in pairs)
    slots = {}
    for share in shares:
        kind, _, number = share.rpartition("=")
        slots[kind.strip()] = ids.whole_number(number.strip()) or 0
        if not 1 <= slots[kind.strip()] <= limits.SLOTS:
            raise click.BadParameter(f"{quoted(number)} is not a number from 1 to {limits.SLOTS}", param_hint="--share")
    share_all = slots.pop("", 0)
    return Options(kind="".join(whole_node), renames=renames, share=share_all, shares=tuple(slots.items()), **others)


def _inventory(path: str | None) -> Inventory:
    if path is not None:
        return smi.parse(text.read_argument(path, limits.INVENTORY), path)
    try:
        return nvml.discover()
    except SwarmhookError as error:
        raise SwarmhookError(error.problem.message, f"{error.problem.fix}, or give the GPUs with --gpus-from") from None


def _show_diff(plan: Plan) -> None:
    for line in "".join(change.diff() for change in plan.changes).split("\n")[:-1]:
        shown = "\t".join(map(printable, line.split("\t")))
        click.echo(output.paint(shown, {"+": "green", "-": "red"}.get(line[0], "")))


def _report(plan: Plan, written: bool, restart_needed: bool, docker: str | None) -> dict[str, object]:
    return {
        "changed": bool(plan.changes),
        "written": written and bool(plan.changes),
        "restart_needed": restart_needed,
        "docker": docker,
        "kinds": {name: kind.units for name, kind in plan.layout.items()},
        "files": [{"path": change.path, "diff": change.diff()} for change in plan.changes],
        "warnings": plan.notes,
    }


def _summarize(plan: Plan, written: bool, restart_needed: bool, docker: str | None) -> None:
    for name, kind in plan.layout.items():
        models = ", ".join(dict.fromkeys(gpu.name for gpu in kind.gpus))
        sharing = f", {kind.slots} slots each" if kind.slots > 1 else ""
        output.tell(f"{name}: {counted(len(kind.gpus), 'GPU')} ({models}){sharing}")
    done = f"{'Changed' if written else 'Would change'} {counted(len(plan.changes), 'file')}."
    output.tell(done if plan.changes else "Nothing to change.")
    if docker:
        output.tell(_DOCKER_OUTCOMES[docker])
    elif restart_needed:
        output.tell("Docker must be restarted to take this up, which stops this node's tasks:")
        output.tell("    sudo swarmhook configure --restart" if plan.layout else "    sudo systemctl restart docker")
    if written and plan.layout:
        output.tell("To try it, on a manager:")
        output.tell(
            f"    docker service create --name gpu-test --generic-resource {next(iter(plan.layout))}=1 "
            "ubuntu sh -c 'nvidia-smi -L; sleep 600'"
        )
