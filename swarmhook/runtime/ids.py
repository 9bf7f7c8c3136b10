"""GPU ids. A unit is what one container can hold: a GPU's UUID, or a slot of it, `UUID::n`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

VARIABLE_PREFIX = "DOCKER_RESOURCE_"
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


def split_list(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item]


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def looks_like_gpu(value: str) -> bool:
    is_amd = len(value) == 20 and value[4:].isalnum()  # ROCm writes GPU- and 16 hex digits
    return value[:4].upper() in ("GPU-", "MIG-") and not is_amd


def is_full_uuid(value: str) -> bool:
    groups = value.split("-")
    return groups[0] in ("GPU", "MIG") and [len(group) for group in groups[1:] if group.isalnum()] == [8, 4, 4, 4, 12]


def matching(value: str, uuids: Iterable[str]) -> list[str]:
    """The UUIDs that `value` spells out or abbreviates, in any letter case."""
    wanted = value.lower()
    candidates = [uuid for uuid in uuids if uuid.lower().startswith(wanted)]
    exact = [uuid for uuid in candidates if len(uuid) == len(wanted)]
    return exact or (candidates if looks_like_gpu(value) and len(value) > 4 else [])
