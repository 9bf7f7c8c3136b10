"""Starting a real container for each kind, looking at what it got, and summing that up for a user to send us."""

import json
import os
import platform
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from swarmhook import __version__
from swarmhook.base import ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import brief, counted, quoted
from swarmhook.node.cards import Card
from swarmhook.runtime import cdi, injection
from swarmhook.runtime.allocator import Allocator, Holdings

from . import delivery
from .delivery import NEW_SPEC
from .facts import Facts, Skipped, fail, ok, skip
from .hardware import START_FABRIC_MANAGER

if TYPE_CHECKING:
    import docker


_SECONDS = 120
_CARD_NODE = re.compile(r"/dev/(nvidia\d+|dxg|nvgpu|nvhost-gpu)")
_OTHER_IMAGE = "use an image such as python:3-slim"
_FIX_ABOVE = "fix the failures above, then probe again"

# Each line of its output begins with a word that says what the line is. $1 is the CUDA trial.
_SCRIPT = """
echo nodes /dev/*
for node in /dev/nvidia*; do
    [ -c $node ] || continue
    case $( (: <$node) 2>&1) in *"not permitted"*) echo denied $node ;; esac
done
unset CUDA_VISIBLE_DEVICES
if python3 -c 'import ctypes' 2>/dev/null; then echo cuda "$(python3 -c "$1")"; fi
"""


@dataclass(frozen=True)
class Probed:
    """What the container saw."""

    nodes: list[str]
    denied: list[str]  # nodes that it has, and may not open
    cuda: Json | None  # what the trial printed: empty if it crashed, and None in an image without Python


def probe(facts: Facts, image: str) -> Iterator[Problem]:
    facts.local_info()
    facts.inventory()
    table = facts.node.table
    if not table.gpu_kinds:
        yield skip("no GPU kind is advertised")
    for kind in table.gpu_kinds:
        allocator = Allocator(table.rows, Holdings(facts.node.leases()))
        free = allocator.free_in(table.pools[ids.variable_of(kind)])
        if not free:
            yield skip(f"{kind} has no free GPU")
            continue
        candidates = [table.gpus[gpu] for gpu in ids.gpus_of(free)]
        if not candidates[0].slot_mib:  # a share by size goes where it fits best, whichever card is named
            candidates = candidates[:1]
        try:
            with facts.docker() as api:
                probed = read_output(_run(api, image, f"{ids.variable_of(kind)}={free[0]}"))
        except SwarmhookError as error:
            yield fail(f"{kind}: {error.problem.message}", error.problem.fix or _FIX_ABOVE)
            continue
        yield from judge(kind, candidates, probed, is_jetson=facts.snapshot["is_jetson"])


def read_output(output: str) -> Probed:
    lines = [line.partition(" ") for line in output.splitlines()]
    said: dict[str, list[str]] = {}
    for word, _, rest in lines:
        said.setdefault(word, []).append(rest)
    cuda = None
    if "cuda" in said:
        cuda = {}
        # The library may print lines of its own before the trial's.
        with suppress(ValueError):
            cuda = json.loads(output[output.rindex('{"step"') :].splitlines()[0])
    return Probed(" ".join(said.get("nodes", ())).split(), said.get("denied", []), cuda)


def judge(kind: str, candidates: list[Card], probed: Probed, *, is_jetson: bool = False) -> Iterator[Problem]:
    """The container should have got one of the candidates, and no other GPU."""
    cards = [node for node in probed.nodes if _CARD_NODE.fullmatch(node)]
    matches = [card for card in candidates if _is_all_of(cards, card)]
    if not matches:
        problem = f"the container got {' '.join(cards) or 'no GPU'} in place of /dev/nvidia{candidates[0].minor}"
        yield fail(f"{kind}: {problem}", "fix the failures above, and check the CDI spec or NVIDIA's runtime")
        return
    needs_control_nodes = not is_jetson and "/dev/dxg" not in cards
    if needs_control_nodes and cdi.CONTROL not in probed.nodes:
        yield fail(f"{kind}: the container got no {cdi.CONTROL}, so CUDA cannot start", NEW_SPEC)
    elif needs_control_nodes and cdi.UVM not in probed.nodes:
        yield fail(f"{kind}: the container got no {cdi.UVM}, so CUDA cannot start", injection.LOAD_UVM)
    elif probed.denied:
        yield fail(f"{kind}: the container has {' '.join(probed.denied)}, but may not open it", NEW_SPEC)
    else:
        yield ok(f"{kind}: the container got {cards[0]} ({matches[0].model}) alone")
        yield _judge_cuda(matches, probed.cuda).marked(check="cuda")


def _is_all_of(cards: list[str], card: Card) -> bool:
    """Under WSL2 and on a Jetson the driver tells no minor."""
    if card.minor is None:
        return bool(cards)
    return cards == [f"/dev/nvidia{card.minor}"]


def _judge_cuda(devices: list[Card], trial: Json | None) -> Problem:
    """These messages go into the summary that users send, so they name no machine, image or UUID."""
    model = devices[0].model
    if trial is None:
        return skip(f"{model}: CUDA was not checked, since the image has no python3", _OTHER_IMAGE)
    if not trial:
        return fail(f"{model}: the CUDA trial crashed", "look for Xid errors in 'sudo dmesg'")
    if trial["error"] == "no glibc":
        return skip(f"{model}: CUDA was not checked, since NVIDIA's library needs an image with glibc", _OTHER_IMAGE)
    if trial["step"] == "load":
        return fail(f"{model}: libcuda.so.1 does not load in the container", NEW_SPEC)
    if trial["error"]:
        fix = "see whether CUDA starts outside a container, and look for Xid errors in 'sudo dmesg'"
        if trial["error"] == "CUDA_ERROR_SYSTEM_NOT_READY":
            fix = START_FABRIC_MANAGER
        return fail(f"{model}: {trial['step']} failed with {brief(trial['error'])}", fix)
    if trial["count"] != 1:
        return fail(f"{model}: CUDA sees {counted(trial['count'], 'GPU')}, and one was reserved", NEW_SPEC)
    if not any(trial["uuid"] in card.uuid.lower() for card in devices):
        return fail(f"{model}: CUDA sees another GPU than the one that was reserved", NEW_SPEC)
    major, rest = divmod(trial["version"], 1000)
    return ok(f"{model}: CUDA {major}.{rest // 10} started on the reserved GPU, and 1 MiB was written and read back")


def _run(api: "docker.APIClient", image: str, reservation: str) -> str:
    import docker

    api.timeout = _SECONDS
    trial = Path(__file__).with_name("cuda_trial.py").read_text()
    # The output is read back, which not every logging driver allows.
    host_config = api.create_host_config(network_mode="none", log_config={"Type": "json-file"})  # type: ignore[arg-type]
    try:
        container = api.create_container(
            image,
            entrypoint=["sh", "-c", _SCRIPT, "probe", trial],
            environment=[reservation],
            host_config=host_config,
        )["Id"]
    except docker.errors.NotFound:
        raise SwarmhookError(f"the image {quoted(image)} is not on this node", "fetch it with 'docker pull'") from None
    try:
        api.start(container)
        api.wait(container, timeout=_SECONDS)
        return api.logs(container, stderr=False).decode(errors="replace")
    finally:
        api.remove_container(container, force=True, v=True)


_UNKNOWN = "unknown"


def of_run(facts: Facts, findings: list[Problem]) -> dict[str, str]:
    inventory = facts.node.inventory
    info = facts.info() if facts.info.works else {}
    system = re.search(r'^PRETTY_NAME="?([^"\n]+)', facts.host_file("/etc/os-release"), re.M)
    kernel = re.match(r"[\d.]*", os.uname().release)  # a local build can have any suffix
    models = Counter(gpu.name for gpu in inventory.usable)
    not_ok = dict.fromkeys(f"{each.check} {each.level}" for each in findings if each.level != "ok")
    probes = Counter(each.level for each in findings if each.check == "probe")
    trials = dict.fromkeys(f"{each.level}: {each.message}" for each in findings if each.check == "cuda")
    return {
        "swarmhook": f"{__version__}, Python {platform.python_version()}",
        "system": f"{system[1] if system else _UNKNOWN}, Linux {kernel[0] if kernel else ''}, {os.uname().machine}",
        "gpus": ", ".join(f"{number} x {model}" for model, number in models.items()) or "none",
        "driver": f"{inventory.driver}, CUDA {inventory.cuda}" if inventory.driver else _UNKNOWN,
        "docker": str(info.get("ServerVersion", _UNKNOWN)),
        "cgroups": f"v{info.get('CgroupVersion')}, {info.get('CgroupDriver')}" if info else _UNKNOWN,
        "runc": _runc_version(),
        "toolkit": f"{_toolkit_version()}, {facts.node.settings.runtime['mode']} mode",
        "injection": _injection(facts),
        "checks": ", ".join(not_ok) or "all ok",
        "probe": ", ".join(f"{number} {status}" for status, number in probes.items()),
        "cuda": "; ".join(trials) or "not reached",
    }


def _runc_version() -> str:
    with suppress(SwarmhookError):
        return delivery.of_program("runc", "runc") or _UNKNOWN
    return _UNKNOWN


def _toolkit_version() -> str:
    with suppress(Skipped, SwarmhookError):
        return delivery.of_toolkit()
    return _UNKNOWN


def _injection(facts: Facts) -> str:
    if facts.node.settings.choices.hook:
        return "NVIDIA's hook"
    with suppress(Skipped, SwarmhookError):
        injector = injection.choose_injector([card.uuid for card in facts.ready], facts.snapshot)
        return "a CDI spec" if injector.edits else "NVIDIA's runtime"
    return _UNKNOWN
