"""The plain values that the create path works on. Import this only for type checking: it loads `typing`."""

from typing import Any, Literal, TypedDict

Json = dict[str, Any]
Unreserved = Literal["allow", "open", "deny", "deny-all"]
Inject = Literal["auto", "cdi", "nvidia"]
State = Literal["ready", "excluded", "cordoned", "failed", "partitioned"]
# "slow": it answers, but not in the time that a start can wait. "silent": it is either slow or hung.
DriverState = Literal["answers", "slow", "silent", "hung", "missing"]
# How a card reaches a container: as an NVIDIA GPU, as the device nodes that its name lists, or by a CDI spec.
Delivery = Literal["nvidia", "paths", "cdi"]
Route = Literal["runc", "cdi", "nvidia"]  # "cdi" goes on to runc too
Event = Literal[
    "reassigned", "refused", "warning", "denied", "cordoned", "uncordoned", "evicted", "failed", "recovered", "xid"
]


class RuntimeSettings(TypedDict):
    gpu_variables: list[str]  # under either swarm key
    nvidia_variables: list[str]  # those of them that NVIDIA's runtime reads too
    unreserved: Unreserved
    has_open_cards: bool  # --gpus and --device take a lease, on cards that no reservation is on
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


class CardRow(TypedDict):
    """One row of the table of cards: the part of a `node.cards.Card` that the create path needs."""

    uuid: str
    delivery: Delivery
    index: str
    model: str
    parent: str
    minor: int | None
    memory_mib: int | None
    brand: str
    arch: str
    slots: int
    slot_mib: int
    links: dict[str, int]
    state: State
    reason: str


class Pool(TypedDict):
    """The cards behind one variable, whatever their state."""

    kind: str
    is_of_gpus: bool
    slots: dict[str, list[int]]  # by UUID; an empty list stands for the whole device
    slot_mib: int
    missing: int  # the units that swarm counts beyond these


class CdiDevice(TypedDict):
    file: str
    edits: Json


class CdiIndex(TypedDict):
    devices: dict[str, CdiDevice]  # by UUID
    common: dict[str, Json]  # spec-wide edits, by file
    problems: dict[str, str]  # why a GPU has no usable device, by UUID
    broken: list[str]  # why a file is not used
    control_nodes: dict[str, str]  # those that the host has: each one's host path, by its path in a container


class MemoryLimits(TypedDict):
    hook: list[str]  # the toolkit's command that sets a limit, or empty if none is to be set
    obstacle: str  # why limits were asked for and cannot be set


class Snapshot(TypedDict):
    stamps: Json
    built: float
    settings: RuntimeSettings
    settings_error: list[str]  # a Problem's message and fix, or empty
    table_error: list[str]  # the same for the cordons and failures, which only reservations depend on
    driver_state: DriverState
    driver: str
    cuda: str
    is_jetson: bool
    cards: dict[str, CardRow]  # by UUID, or by a device's name
    pools: dict[str, Pool]  # by variable
    gpu_variables: list[str]  # those that are listed, and the one for any GPU
    other_resources: list[str]  # variables of advertised resources that are not GPUs
    cdi: CdiIndex  # NVIDIA's specs
    device_cdi: CdiIndex  # those of other vendors
    memory_limits: MemoryLimits
    docker_socket: str
    docker_pid: int  # 0 while Docker is stopped
    nvidia_was_default: bool  # before swarmhook became the default runtime


class _LeaseOptions(TypedDict, total=False):
    is_open: bool  # it came by --gpus or --device, and others that did may share its cards
    docker_pid: int  # of the dockerd that ran when it was written


class Lease(_LeaseOptions):
    format: int
    container: str
    bundle: str
    inode: int
    process: list[int]  # pid and start time, or empty
    units: list[str]
    since: int
    memory_mib: int  # 0 unless its slots have a size
