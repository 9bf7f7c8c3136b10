"""CUDA_VISIBLE_DEVICES, which often still holds the host's numbers. In a task, CUDA counts its own GPUs from 0."""

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.words import counted, quoted

NAME = "CUDA_VISIBLE_DEVICES"
FIX = f"remove {NAME}: a task sees only the GPUs that it reserved"


def numbering(cards: int) -> str:
    return "the task's one GPU is number 0" if cards == 1 else f"the task's GPUs are numbered 0 to {cards - 1}"


def mistake(value: str, cards: int, written: str | None = None) -> Problem | None:
    """What is wrong with the value, if anything.

    CUDA ignores all from the first entry that names no GPU of the task.
    """
    entries = ids.split_list(value)
    numbers = [ids.whole_number(entry) for entry in entries]
    exists = [number is not None and number < cards for number in numbers]
    setting = f"{NAME} is {quoted(value if written is None else written)}"
    if any(map(ids.looks_like_gpu, entries)):
        return Problem(f"{setting}, but a service cannot choose its card, so CUDA may see no GPU", FIX)
    if not exists or not exists[0]:
        return Problem(f"{setting}, so CUDA sees no GPU: {numbering(cards)}", FIX)
    if not all(exists):
        return Problem(f"{setting}, which names more GPUs than it reserves: {numbering(cards)}", FIX, "warn")
    if len(set(numbers)) < cards:
        message = f"{setting}, so CUDA sees {len(set(numbers))} of the {counted(cards, 'GPU')} that it reserves"
        return Problem(message, FIX, "warn")
    return None
