"""The plain values that the create path works on. Import this only for type checking: it loads `typing`."""

from typing import Any, TypedDict

Json = dict[str, Any]


class RuntimeSettings(TypedDict):
    listed: list[str]
    unreserved: str
    inject: str
    mode: str
    runtimes: list[str]
    nvidia_hook: str
    annotation_prefixes: list[str]
    accepts_mounts: bool
    disable_require: bool
    # On a hardened node, config.toml with the hardening lifted; otherwise empty.
    trusting_config: str


class GpuFacts(TypedDict):
    brand: str
    arch: str
    partitioned: bool


class CdiDevice(TypedDict):
    file: str
    edits: Json


class CdiIndex(TypedDict):
    devices: dict[str, CdiDevice]  # by UUID
    common: dict[str, Json]  # spec-wide edits, by file
    problems: dict[str, str]  # why a GPU has no usable device, by UUID
    broken: list[str]  # why a file is not used


class Snapshot(TypedDict):
    stamps: Json
    built: float
    complete: bool  # false when NVML did not answer for every GPU
    settings: RuntimeSettings
    settings_error: list[str]  # a problem and its fix, or empty
    gpus: dict[str, GpuFacts]  # by UUID
    driver: str
    cuda: str
    pools: dict[str, list[str]]  # the units behind each GPU variable
    other_resources: list[str]  # variables of advertised resources that are not GPUs
    cdi: CdiIndex


class Lease(TypedDict):
    format: int
    container: str
    bundle: str
    inode: int
    process: list[int]  # pid and start time, or empty
    units: list[str]
    since: int
