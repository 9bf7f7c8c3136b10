"""The flags of `docker run` that a job has no use for. Each is accepted if it changes nothing, or else refused."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from swarmhook.base import ids, limits
from swarmhook.base.words import quoted
from swarmhook.jobs.record import ALL_GPUS

F = TypeVar("F", bound=Callable[..., Any])

_SERVICE = "for a program that is to run for ever, write 'docker service create --generic-resource KIND=1'"
# With these values a flag asks for nothing that a job lacks. With any other, the job is refused for this reason.
_ACCEPTED: dict[str, tuple[tuple[str, ...], str]] = {
    "--ipc": (("host", "private", "shareable"), "a job shares memory with no other container"),
    "--runtime": (("nvidia", "runc", "swarmhook"), "a job runs under its node's default runtime"),
    "--restart": (("no",), f"a job runs to its end once; {_SERVICE}"),
    "--pull": (("always", "missing"), "each node pulls a job's image if it can"),
}
_REFUSED = {
    "--privileged": "it would open every card to the job; add what it needs with --cap-add and --device",
    "--pid": "swarm cannot share a node's processes; leave it out",
    "--platform": "a job goes to a node that its image is for; leave it out",
    "--add-host": "a job has no host names of its own; use the address, or --network host",
    "--tmpfs": "write --mount type=tmpfs,target=PATH",
    "--publish-all": "write -p for each port",
    "-P": "write -p for each port",
    "--expose": "write -p for each port",
    "--volumes-from": "mount the same volumes with -v",
    "--cpuset-cpus": "swarm cannot pin processors; write --cpus N",
}


class Command(click.Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        try:
            return super().parse_args(context, arguments)
        except click.NoSuchOption as error:
            close = f", or did you mean {error.possibilities[0]}?" if error.possibilities else ""
            why = _REFUSED.get(error.option_name, f"leave it out{close or ', since a job cannot honour it'}")
            raise click.UsageError(f"a job cannot have {quoted(error.option_name)}: {why}") from None


def accepted(command: F) -> F:
    def check(_context: click.Context, parameter: click.Parameter, value: str | None) -> None:
        values, why = _ACCEPTED[parameter.opts[0]]
        if value is not None and value not in values:
            raise click.UsageError(f"a job cannot have {parameter.opts[0]} {quoted(value)}: {why}")

    for flag in _ACCEPTED:
        command = click.option(flag, hidden=True, expose_value=False, callback=check)(command)
    return click.option("--rm", is_flag=True, hidden=True, expose_value=False)(command)


def parse_gpus(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    """Docker's users often leave quotes around the value, which its own parser takes off."""
    if text is None:
        return None
    value = text.strip().strip("'\"").lower().removeprefix("count=")
    if value in ("all", "device=all", "-1"):
        return ALL_GPUS
    if value.startswith("device="):
        number = len(ids.split_list(value))
        raise click.BadParameter(f"the queue chooses a job's cards; write --gpus {number}, with --kind for a model")
    if "capabilities" in value:
        raise click.BadParameter("write --gpus N, and give the capabilities with -e NVIDIA_DRIVER_CAPABILITIES=LIST")
    if not 0 < (ids.whole_number(value) or 0) <= limits.SLOTS:
        raise click.BadParameter(f"write a number from 1 to {limits.SLOTS}, or all, and not {quoted(text)}")
    return int(value)
