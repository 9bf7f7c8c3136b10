"""NVIDIA_REQUIRE_*: what an image says it needs from the driver and the GPU. Pure."""

from __future__ import annotations

from . import ids
from .errors import SwarmhookError, brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Snapshot

DISABLE = "NVIDIA_DISABLE_REQUIRE"
CUDA_AT_LEAST_LABEL = "swarmhook.cuda.at-least."

_GO_TRUE = ("1", "t", "T", "true", "True", "TRUE")
# Each operator with the signs of (actual - wanted) that satisfy it; longer spellings first.
_OPERATORS = {"!=": (-1, 1), "<=": (-1, 0), ">=": (0, 1), "=": (0,), "<": (-1,), ">": (1,)}


def version_of(text: str) -> tuple[int, ...] | None:
    """Dotted numbers, without the trailing zeros that make no difference."""
    parts = text.split(".")
    numbers = [number for number in map(ids.whole_number, parts) if number is not None]
    if len(numbers) < len(parts):
        return None
    while len(numbers) > 1 and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def is_legacy_image(env: dict[str, str]) -> bool:
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def check(env: dict[str, str], gpus: list[str], snapshot: Snapshot) -> list[str]:
    """Refuse an image that cannot work on this driver, and return the misses that it can live with."""
    driver_cuda = version_of(snapshot["cuda"])
    if not driver_cuda or snapshot["settings"]["disable_require"] or env.get(DISABLE) in _GO_TRUE:
        return []
    known = [snapshot["gpus"][gpu] for gpu in gpus if gpu in snapshot["gpus"]]
    facts = [
        {"cuda": snapshot["cuda"], "driver": snapshot["driver"], "brand": brand, "arch": arch}
        for brand, arch in {(gpu["brand"], gpu["arch"]) for gpu in known} or {("", "")}
    ]
    driver = f"driver {snapshot['driver']} supports CUDA {snapshot['cuda']}"
    misses = []
    for variable, expression in _expressions(env).items():
        if all(holds(expression, one_gpu) for one_gpu in facts):
            continue
        needed = _cuda_needed(expression) or version_of(env.get("CUDA_VERSION", ""))
        if needed and needed[0] > driver_cuda[0]:
            raise SwarmhookError(
                f"the image needs CUDA {needed[0]}.{(*needed, 0)[1]} but this node's {driver}",
                f"upgrade the driver, or add --constraint engine.labels.{CUDA_AT_LEAST_LABEL}{needed[0]}==true",
            )
        misses.append(f"{brief(variable)}={brief(expression)} is not met ({driver}); starting anyway")
    return misses


def _expressions(env: dict[str, str]) -> dict[str, str]:
    found = {
        name: value
        for name, value in env.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }
    if is_legacy_image(env):
        found["NVIDIA_REQUIRE_CUDA"] = "cuda>=" + ".".join(env["CUDA_VERSION"].split(".")[:2])
    return found


def holds(expression: str, facts: dict[str, str]) -> bool:
    """Space is OR, and comma is AND. A fact that the node does not know passes."""
    alternatives = expression.split()
    return not alternatives or any(
        all(_term_holds(term, facts) for term in ids.split_list(alternative)) for alternative in alternatives
    )


def _term_holds(term: str, facts: dict[str, str]) -> bool:
    name, operator, wanted = _split_term(term)
    if name not in facts:
        return False
    if not facts[name]:
        return True
    if name == "brand":
        return operator in ("=", "!=") and (facts[name].lower() == wanted.lower()) == (operator == "=")
    actual, limit = version_of(facts[name]), version_of(wanted)
    return actual is not None and limit is not None and (actual > limit) - (actual < limit) in _OPERATORS[operator]


def _split_term(term: str) -> tuple[str, str, str]:
    for operator in _OPERATORS:
        name, found, value = term.partition(operator)
        if found:
            return name.lower(), operator, value
    return "", "", ""


def _cuda_needed(expression: str) -> tuple[int, ...] | None:
    terms = map(_split_term, expression.replace(",", " ").split())
    floors = (version_of(value) for name, operator, value in terms if name == "cuda" and operator in (">=", ">", "="))
    return min(filter(None, floors), default=None)
