"""The plain values that the create path works on. Import this only for type checking: it loads `typing`."""

from typing import Any, Literal, TypedDict

Json = dict[str, Any]
Unreserved = Literal["allow", "deny", "deny-all"]
Inject = Literal["auto", "cdi", "nvidia"]
State = Literal["ready", "excluded", "cordoned", "failed", "partitioned"]
Event = Literal["reassigned", "refused", "warning", "denied", "cordoned", "uncordoned", "failed", "recovered", "xid"]


class RuntimeSettings(TypedDict):
    gpu_variables: list[str]  # under either swarm key
    nvidia_variables: list[str]  # those of them that NVIDIA's runtime reads too
    unreserved: Unreserved
    inject: Inject
    mode: str  # the toolkit's, which may gain new values
    runtimes: list[str]
    nvidia_hook: str
    cdi_kind: str
    annotation_prefixes: list[str]
    injection_keys: list[str]  # keys that only NVIDIA's runtime can honour
    accepts_mounts: bool
    disable_require: bool
    hardened: bool  # the toolkit ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers
    config_without_hardening: str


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
