"""GPU ids. A unit is what one container can hold: a GPU's UUID or a device's name, or a slot, `UUID::n`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

    from .shapes import Delivery

VARIABLE_PREFIX = "DOCKER_RESOURCE_"
ANY_GPU = VARIABLE_PREFIX + "GPU"
# No node has this many GPUs or slots, so a larger count is an amount, such as MiB of memory.
_AMOUNT = 4000
_SLOT_MARK = "::"
_GENERIC_KINDS = ("GPU", "GPUS", "NVIDIAGPU", "NVIDIAGPUS", "GPUNVIDIA", "NVIDIACOMGPU")


def variable_of(kind: str) -> str:
    return VARIABLE_PREFIX + kind.upper()


def is_generic_kind(kind: str) -> bool:
    """Whether the name means "any NVIDIA GPU", as `gpu` and `NVIDIA-GPU` do."""
    return "".join(filter(str.isalnum, kind)).upper() in _GENERIC_KINDS


def is_model_kind(kind: str) -> bool:
    return kind.lower().startswith("gpu_") and not is_generic_kind(kind)


def parse_unit(unit: str) -> tuple[str, int | None]:
    """A unit's GPU, and its slot if it has one. Text that is no slot number stays part of the GPU's name."""
    gpu, _, slot_text = unit.partition(_SLOT_MARK)
    slot = whole_number(slot_text)
    return (unit, None) if slot is None else (gpu, slot)


def unit_of(gpu: str, slot: int | None) -> str:
    return gpu if slot is None else f"{gpu}{_SLOT_MARK}{slot}"


def gpu_of(unit: str) -> str:
    return parse_unit(unit)[0]


def is_slot(unit: str) -> bool:
    return parse_unit(unit)[1] is not None


def gpus_of(units: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(gpu_of, units)))


def delivery_of(unit: str) -> Delivery:
    """A device is named by its paths, with spaces between them, or by a CDI name such as amd.com/gpu=0."""
    if unit.startswith("/"):
        return "paths"
    return "cdi" if "=" in unit else "nvidia"


def is_gpu(unit: str) -> bool:
    """Whether it is an NVIDIA GPU, or a slice or a slot of one."""
    return delivery_of(unit) == "nvidia"


def split_list(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item]


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def version_of(text: str) -> tuple[int, ...] | None:
    """Dotted numbers, without the trailing zeros that make no difference."""
    numbers = []
    for part in text.split("."):
        number = whole_number(part)
        if number is None:
            return None
        numbers.append(number)
    while len(numbers) > 1 and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def is_amd(value: str) -> bool:
    """ROCm writes GPU- and 16 hex digits."""
    return len(value) == 20 and value[:4].upper() == "GPU-" and value[4:].isalnum()


def looks_like_gpu(value: str) -> bool:
    return value[:4].upper() in ("GPU-", "MIG-") and not is_amd(value)


def names_gpus(kind: str, values: list[str], uuids: Container[str] = (), *, is_ours: bool | None = None) -> bool:
    """Whether a swarm resource stands for NVIDIA GPUs.

    A node passes its `uuids`, and whether it knows the kind for one of its own. Anyone else goes by the name.
    """
    if any(looks_like_gpu(value) or gpu_of(value) in uuids for value in values):
        return True
    if values and all(map(is_amd, values)):
        return False
    if is_generic_kind(kind):
        return True
    if len(values) == 1 and (whole_number(values[0]) or 0) >= _AMOUNT:
        return False
    return is_model_kind(kind) if is_ours is None else is_ours


def is_full_uuid(value: str) -> bool:
    groups = value.split("-")
    return groups[0] in ("GPU", "MIG") and [len(group) for group in groups[1:] if group.isalnum()] == [8, 4, 4, 4, 12]


def matching(value: str, uuids: Iterable[str]) -> list[str]:
    """The UUIDs that `value` spells out or abbreviates, in any letter case."""
    wanted = value.lower()
    candidates = [uuid for uuid in uuids if uuid.lower().startswith(wanted)]
    exact = [uuid for uuid in candidates if len(uuid) == len(wanted)]
    return exact or (candidates if looks_like_gpu(value) and len(value) > 4 else [])
