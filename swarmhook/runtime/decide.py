"""From a spec to the edited spec and the program that goes next. Writes nothing."""

from __future__ import annotations

from . import cdi, handover, ids, paths, programs, requirements, routes
from .assign import assign
from .errors import SwarmhookError, counted
from .spec import environment, set_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .assign import Holdings
    from .resolver import Request
    from .shapes import Json, Snapshot

# In place of a runc verb: we are a prestart hook, and injecting is up to the hooks that follow.
PRESTART = "prestart"
INSTALL_TOOLKIT = "install the NVIDIA Container Toolkit"


class Decision:
    def __init__(self, route: str, reason: str, edited: bool = False) -> None:
        self.route = route  # "runc", "cdi" (then runc) or "nvidia"
        self.reason = reason
        self.edited = edited
        self.units: list[str] = []
        self.events: list[tuple[str, str]] = []
        self.extra_env: dict[str, str] = {}


def without_reservation(spec: Json, snapshot: Snapshot, verb: str) -> Decision:
    env, settings = environment(spec), snapshot["settings"]
    if not routes.asks_toolkit_for_gpus(spec, env, settings):
        return Decision("runc", "it reserves no GPU and asks NVIDIA's runtime for none")
    if snapshot["settings_error"]:
        raise SwarmhookError(*snapshot["settings_error"])

    used_gpus_flag = verb != PRESTART and routes.has_nvidia_hook(spec)
    if settings["unreserved"] == "deny" and not used_gpus_flag and not routes.opts_out(env):
        routes.allow_only(spec, "void", settings)
        return Decision("runc", 'it reserves no GPU, and unreserved = "deny" gives it none', edited=True)
    if verb == PRESTART or programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", "it reserves no GPU, so NVIDIA's runtime decides what it sees")
    if routes.opts_out(env):
        return _opted_out_through_cdi(spec, env, snapshot)
    return Decision("runc", "it reserves no GPU, and NVIDIA's runtime is not installed")


def _opted_out_through_cdi(spec: Json, env: dict[str, str], snapshot: Snapshot) -> Decision:
    """A monitoring service on a node without NVIDIA's runtime."""
    asked = env.get(routes.VISIBLE_DEVICES, "all")
    usable = [uuid for uuid, facts in snapshot["gpus"].items() if not facts["partitioned"]]
    gpus = usable if asked == "all" else ids.split_list(asked)
    edits, reason, _ = choose_injector(gpus, snapshot)
    if edits:
        routes.remove_nvidia_hook(spec)
        edits.apply(spec)
        set_environment(spec, {routes.VISIBLE_DEVICES: ",".join(gpus)})
    return Decision("cdi", f"it sets {routes.OPT_OUT}=allow, so {reason}", edited=True)


def with_reservation(
    spec: Json, requests: list[Request], holdings: Holdings, snapshot: Snapshot, root: str, verb: str
) -> Decision:
    env, settings = environment(spec), snapshot["settings"]
    assignment = assign(requests, snapshot["pools"], holdings)
    warnings = requirements.check(env, assignment.gpus, snapshot)
    tolerated_misses = bool(warnings)

    if len(assignment.gpus) < len(assignment.units):
        warnings.append(f"its {len(assignment.units)} slots are on {counted(len(assignment.gpus), 'GPU')}")

    visible = ",".join(assignment.gpus)
    auxiliary, keep_auxiliary = routes.auxiliary_requests(env), routes.opts_out(env)
    if auxiliary and not keep_auxiliary:
        warnings.append(f"ignored {', '.join(auxiliary)}, which swarm cannot reserve; set {routes.OPT_OUT}=allow")
    routes.allow_only(spec, visible, settings, keep_auxiliary)

    if verb == PRESTART:
        decision = Decision("nvidia", "NVIDIA's hook injects the reserved GPUs", edited=True)
    else:
        routes.remove_gpu_nodes(spec, snapshot["cdi"])
        decision = _inject(spec, assignment.gpus, snapshot, root, verb, bool(auxiliary) and keep_auxiliary)
        if decision.route == "nvidia" and verb != "create" and not routes.has_nvidia_hook(spec):
            warnings.append(f"NVIDIA's runtime injects nothing on '{verb}'; make a CDI spec with '{cdi.GENERATE}'")
        if decision.route == "cdi" and not snapshot["driver"]:
            warnings.append("NVML did not answer, so the CDI spec and the image's needs were not fully checked")

    # NVIDIA's own `swarm-resource` beats NVIDIA_VISIBLE_DEVICES, so both must say the same.
    changes = {variable: ",".join(ids.gpus_of(units)) for variable, units in assignment.by_variable.items()}
    if tolerated_misses and decision.route == "nvidia":
        changes[requirements.DISABLE] = "1"  # or its hook would refuse what we let start
    set_environment(spec, {**changes, routes.VISIBLE_DEVICES: visible})

    decision.units = assignment.units
    decision.events = [("reassigned", text) for text in assignment.reassignments]
    decision.events += [("warning", text) for text in warnings]
    return decision


def choose_injector(gpus: list[str], snapshot: Snapshot, auxiliary: bool = False) -> tuple[cdi.Edits | None, str, str]:
    """The CDI edits to apply, or None for NVIDIA's runtime; the reason; and what is wrong with CDI, if anything."""
    inject, mode = snapshot["settings"]["inject"], snapshot["settings"]["mode"]
    try:
        edits, problem = cdi.Edits(gpus, snapshot["cdi"]), ""
    except cdi.NotCovered as error:
        edits, problem = None, str(error)

    if inject == "nvidia":
        against_cdi = 'inject = "nvidia"'
    elif inject == "auto" and mode in ("legacy", "csv"):
        against_cdi = f"config.toml asks for {mode} mode"
    elif inject == "auto" and auxiliary:
        against_cdi = "it asks for devices beside its GPUs"
    else:
        against_cdi = problem
    if against_cdi and inject != "cdi" and programs.find(programs.NVIDIA_RUNTIME):
        return None, f"NVIDIA's runtime injects the GPUs, because {against_cdi}", problem

    missing = f"{programs.NVIDIA_RUNTIME} is not installed"
    if inject == "nvidia":
        raise SwarmhookError(f'{paths.CONFIG} says inject = "nvidia" but {missing}', INSTALL_TOOLKIT)
    if not edits:
        why_not = 'inject = "cdi" allows no other way' if inject == "cdi" else missing
        raise SwarmhookError(f"{problem}, and {why_not}", f"make a spec with '{cdi.GENERATE}'")
    return edits, f"the GPUs are injected from {', '.join(edits.files)}", ""


def _inject(spec: Json, gpus: list[str], snapshot: Snapshot, root: str, verb: str, auxiliary: bool) -> Decision:
    edits, reason, cdi_problem = choose_injector(gpus, snapshot, auxiliary)
    decision = Decision("cdi" if edits else "nvidia", reason, edited=True)
    if edits:
        routes.remove_nvidia_hook(spec)
        edits.apply(spec)
    else:
        decision.extra_env = handover.prepare(spec, gpus, root, snapshot["settings"], verb, cdi_problem)
    return decision
