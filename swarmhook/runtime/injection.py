"""Putting the chosen GPUs into a container: from a CDI spec, or through NVIDIA's runtime."""

from __future__ import annotations

from swarmhook.base import paths, programs
from swarmhook.base.errors import SilentDriverError, SwarmhookError

from . import cdi, device_nodes, toolkit
from .container import Decision

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Snapshot

    from .container import Container

INSTALL_TOOLKIT = "install the NVIDIA Container Toolkit"
LOAD_UVM = "load its module and make the nodes with 'sudo nvidia-modprobe -u -c 0'"


class Injector:
    def __init__(self, edits: cdi.Edits | None, reason: str, cdi_problem: str = "") -> None:
        self.edits = edits  # None stands for NVIDIA's runtime
        self.reason = reason
        self.cdi_problem = cdi_problem


def choose_injector(gpus: list[str], snapshot: Snapshot, auxiliary: bool = False) -> Injector:
    """A current CDI spec is used unless the settings or the container need what only NVIDIA's runtime does."""
    inject = snapshot["settings"]["inject"]
    edits = None
    cdi_problem = ""
    try:
        edits = cdi.Edits(gpus, snapshot["cdi"])
    except cdi.NotCovered as error:
        cdi_problem = str(error)

    against_cdi = _against_cdi(snapshot, auxiliary) or cdi_problem
    if against_cdi and inject != "cdi" and programs.find(programs.NVIDIA_RUNTIME):
        return Injector(None, f"NVIDIA's runtime injects the GPUs, because {against_cdi}", cdi_problem)

    missing = f"{programs.NVIDIA_RUNTIME} is not installed"
    if inject == "nvidia":
        raise SwarmhookError(f'{paths.CONFIG} says inject = "nvidia" but {missing}', INSTALL_TOOLKIT)
    if not edits:
        why_not = 'inject = "cdi" allows no other way' if inject == "cdi" else missing
        has_toolkit = programs.find("nvidia-ctk", programs.NVIDIA_RUNTIME)
        fix = f"make a spec with '{cdi.GENERATE}'" if has_toolkit else INSTALL_TOOLKIT
        raise SwarmhookError(f"{cdi_problem}, and {why_not}", fix)
    return Injector(edits, f"the GPUs are injected from {', '.join(edits.files)}")


def _against_cdi(snapshot: Snapshot, auxiliary: bool) -> str:
    settings = snapshot["settings"]
    if settings["inject"] == "nvidia":
        return 'inject = "nvidia"'
    if settings["mode"] in ("legacy", "csv"):
        return f"config.toml asks for {settings['mode']} mode"
    if settings["injection_keys"] and settings["mode"] != "cdi":
        return f"config.toml sets {settings['injection_keys'][0]}, which a CDI spec on disk would ignore"
    if auxiliary:
        return "it asks for devices beside its GPUs"
    return ""


def inject(container: Container, gpus: list[str], snapshot: Snapshot) -> Decision:
    """Close every other way to a GPU, and open the way to these."""
    spec = container.spec
    auxiliary = toolkit.auxiliary_requests(container.env)
    keeps_auxiliary = bool(auxiliary) and toolkit.opts_out(container.env)
    injector = None if container.is_hook else choose_injector(gpus, snapshot, keeps_auxiliary)
    if not (injector and injector.edits) and snapshot["driver_state"] in ("silent", "hung"):
        raise SilentDriverError  # NVIDIA's runtime and its hook would wait for it for minutes
    toolkit.allow_only(spec, ",".join(gpus), snapshot["settings"], keeps_auxiliary)

    if not injector:
        decision = Decision("nvidia", "NVIDIA's hook injects the reserved GPUs", edited=True)
    else:
        device_nodes.remove_gpu_nodes(spec, snapshot["cdi"])
        decision = Decision("cdi" if injector.edits else "nvidia", injector.reason, edited=True)
        if injector.edits:
            toolkit.remove_nvidia_hook(spec)
            injector.edits.apply(spec)
        else:
            toolkit.hand_over(container, gpus, snapshot, injector.cdi_problem, decision)

    if auxiliary and not keeps_auxiliary:
        decision.warn(f"ignored {', '.join(auxiliary)}, which swarm cannot reserve; set {toolkit.OPT_OUT}=allow")
    if decision.route == "cdi" and not snapshot["driver"]:
        decision.warn("the driver did not answer, so the CDI spec and the image's needs were not fully checked")
    if lacks_uvm(snapshot) and not toolkit.has_nvidia_hook(spec) and snapshot["settings"]["mode"] != "legacy":
        decision.warn(f"this node has no {cdi.UVM}, so CUDA cannot start; {LOAD_UVM}")
    return decision


def lacks_uvm(snapshot: Snapshot) -> bool:
    """Whether /dev/nvidia-uvm is needed and missing. Jetsons and WSL2 do not need it."""
    present = snapshot["cdi"]["control_nodes"]
    return cdi.CONTROL in present and cdi.UVM not in present and not snapshot["is_jetson"]
