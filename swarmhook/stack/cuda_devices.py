"""CUDA_VISIBLE_DEVICES, which often still holds the host's numbers. In a task, CUDA counts its own GPUs from 0."""

import re
from collections.abc import Iterator

from swarmhook.runtime import ids
from swarmhook.runtime.errors import counted, quoted

from . import interpolation
from .model import Finding, Service, texts

_NAME = "CUDA_VISIBLE_DEVICES"
_SET_IN_A_SHELL = re.compile(rf"\b{_NAME}=[\"']?([^\s\"';&]+)")
_FIX = f"remove {_NAME}: a task sees only the GPUs that it reserved"


def findings(service: Service, cards: int) -> Iterator[Finding]:
    variable = service.variables.get(_NAME)
    if variable and variable.value is not None:
        yield from _judge(service, variable.element.line, variable.value, cards)
    for key in ("entrypoint", "command"):
        command = service.definition.get(key)
        values = _SET_IN_A_SHELL.findall(" ".join(texts(command)))
        # Several values deal the GPUs out to processes, and $$ is the container's own variable.
        if len(values) == 1 and "$$" not in values[0]:
            yield from _judge(service, command.line, values[0], cards)


def _judge(service: Service, line: int, written: str, cards: int) -> Iterator[Finding]:
    """CUDA reads the list up to the first entry that names none of the task's GPUs."""
    value = interpolation.with_defaults(written)
    entries = ids.split_list(value)
    numbers = [ids.whole_number(entry) for entry in entries]
    exists = [number is not None and number < cards for number in numbers]

    setting = f"{_NAME} is {quoted(written)}"
    numbering = "the task's one GPU is number 0" if cards == 1 else f"the task's GPUs are numbered 0 to {cards - 1}"
    if interpolation.names_in(value):
        yield service.warning(line, f"{setting}, and CUDA sees no GPU if that is empty or too high: {numbering}", _FIX)
    elif any(map(ids.looks_like_gpu, entries)):
        yield service.error(line, f"{setting}, but a stack cannot choose its card, so CUDA may see no GPU", _FIX)
    elif not exists or not exists[0]:
        yield service.error(line, f"{setting}, so CUDA sees no GPU: {numbering}", _FIX)
    elif not all(exists):
        yield service.warning(line, f"{setting}, which names more GPUs than it reserves: {numbering}", _FIX)
    elif len(set(numbers)) < cards:
        message = f"{setting}, so CUDA sees {len(set(numbers))} of the {counted(cards, 'GPU')} that it reserves"
        yield service.warning(line, message, _FIX)
