"""The places in a stack file that set CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Iterator

from swarmhook.base.words import quoted
from swarmhook.swarm.cuda_devices import FIX, NAME, mistake, numbering

from . import interpolation
from .model import Finding, Service, texts

_SET_IN_A_SHELL = re.compile(rf"\b{NAME}=[\"']?([^\s\"';&]+)")


def findings(service: Service, cards: int) -> Iterator[Finding]:
    variable = service.variables.get(NAME)
    if variable and variable.value is not None:
        yield from _judge(service, variable.element.line, variable.value, cards)
    for key in ("entrypoint", "command"):
        command = service.definition.get(key)
        values = _SET_IN_A_SHELL.findall(" ".join(texts(command)))
        # Several values deal the GPUs out to processes, and $$ is the container's own variable.
        if len(values) == 1 and "$$" not in values[0]:
            yield from _judge(service, command.line, values[0], cards)


def _judge(service: Service, line: int, written: str, cards: int) -> Iterator[Finding]:
    value = interpolation.with_defaults(written)
    if interpolation.names_in(value):
        message = f"{NAME} is {quoted(written)}, and CUDA sees no GPU if that is empty or too high: {numbering(cards)}"
        yield service.warning(line, message, FIX)
    elif problem := mistake(value, cards, written):
        yield Finding(line, "error" if problem.level == "fail" else "warning", service.name, problem)
