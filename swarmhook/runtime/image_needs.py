"""What an image says that it needs from the driver and the GPU. Pure."""

from __future__ import annotations

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.ids import version_of
from swarmhook.base.words import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from swarmhook.base.shapes import Snapshot

    Version = tuple[int, ...]

DISABLE = "NVIDIA_DISABLE_REQUIRE"
CUDA_AT_LEAST_LABEL = "swarmhook.cuda.at-least."

_GO_TRUE = ("1", "t", "T", "true", "True", "TRUE")
# Images use CUDA_VERSION=121 or 92 to pick a wheel. No release of CUDA is near this.
_IMPLAUSIBLE_MAJOR = 50
# Longer spellings come first.
_COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    "!=": tuple.__ne__,
    "<=": tuple.__le__,
    ">=": tuple.__ge__,
    "=": tuple.__eq__,
    "<": tuple.__lt__,
    ">": tuple.__gt__,
}


class _Term:
    """Such as cuda>=12.4. One that has no operator has no name."""

    def __init__(self, text: str) -> None:
        self.name = self.operator = self.value = ""
        for operator in _COMPARISONS:
            name, found, value = text.partition(operator)
            if found:
                self.name, self.operator, self.value = name.lower(), operator, value
                break

    def holds(self, facts: dict[str, str]) -> bool:
        if self.name not in facts:
            return False
        fact = facts[self.name]
        if not fact:
            return True
        if self.name == "brand":
            is_same = fact.lower() == self.value.lower()
            return {"=": is_same, "!=": not is_same}.get(self.operator, False)
        actual, wanted = version_of(fact), version_of(self.value)
        return actual is not None and wanted is not None and _COMPARISONS[self.operator](actual, wanted)


def is_legacy_image(env: dict[str, str]) -> bool:
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def check(env: dict[str, str], gpus: list[str], snapshot: Snapshot) -> list[str]:
    """Refuse an image that cannot work on this driver, and return the misses that it can live with."""
    driver_cuda = version_of(snapshot["cuda"])
    if not driver_cuda or snapshot["settings"]["disable_require"] or env.get(DISABLE) in _GO_TRUE:
        return []
    facts = [
        {"cuda": snapshot["cuda"], "driver": snapshot["driver"], "brand": device["brand"], "arch": device["arch"]}
        for device in map(snapshot["cards"].__getitem__, gpus)
    ]
    driver = f"driver {snapshot['driver']} supports CUDA {snapshot['cuda']}"
    misses = []
    for variable, expression in _expressions(env).items():
        if all(holds(expression, of_one_gpu) for of_one_gpu in facts):
            continue
        needed = _cuda_needed(expression) or version_of(env.get("CUDA_VERSION", ""))
        if needed and driver_cuda[0] < needed[0] < _IMPLAUSIBLE_MAJOR:
            major = needed[0]
            minor = needed[1] if len(needed) > 1 else 0
            raise SwarmhookError(
                f"the image needs CUDA {major}.{minor} but this node's {driver}",
                f"upgrade the driver, add --constraint engine.labels.{CUDA_AT_LEAST_LABEL}{major}==true, "
                f"or set {DISABLE}=1 if the image is wrong about that",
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
    """Whether the node meets the requirement. A space is OR, a comma is AND, and a fact that is unknown passes."""
    alternatives = expression.split()
    if not alternatives:
        return True
    return any(all(_Term(term).holds(facts) for term in ids.split_list(terms)) for terms in alternatives)


def _cuda_needed(expression: str) -> Version | None:
    terms = map(_Term, expression.replace(",", " ").split())
    floors = [version_of(term.value) for term in terms if term.name == "cuda" and term.operator in (">=", ">", "=")]
    return min(filter(None, floors), default=None)


def cuda_selection_mistake(env: dict[str, str], gpus: list[str]) -> str:
    """CUDA numbers a container's GPUs from 0, so the host's numbers in CUDA_VISIBLE_DEVICES hide them."""
    value = env.get("CUDA_VISIBLE_DEVICES", "")
    for item in ids.split_list(value):
        number = ids.whole_number(item)
        is_its_own = ids.matching(item, gpus) if number is None else number < len(gpus)
        if not is_its_own and item != "-1":  # which hides them on purpose
            return (
                f"CUDA_VISIBLE_DEVICES={brief(value)} names a GPU that it does not have: it has "
                f"{counted(len(gpus), 'GPU')}, numbered from 0; remove that variable"
            )
    return ""
