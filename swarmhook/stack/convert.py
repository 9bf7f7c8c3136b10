"""Compose's GPU syntax, turned into the generic_resources that a stack needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief, quoted
from swarmhook.formats.yaml_tree import Element

from . import sharing
from .editing import Editor
from .model import GENERIC_RESOURCES, VERSION_WITH_GENERIC_RESOURCES, Finding, Service, StackFile
from .rewrite import NEW_VERSION, rewrite
from .service_plan import Plan, notes_on, plan_for, unknown_numbers
from .shared_memory import VERSION_WITH_TMPFS_SIZE


@dataclass
class Converted:
    stack: StackFile
    kind: str  # empty where none was needed
    notes: list[Finding]  # by the lines of the original


class ConversionError(SwarmhookError):
    """Everything that stops a conversion, so that one more run is enough."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems[-1].message, problems[-1].fix)
        self.problems = problems


def convert(stack: StackFile, choose_kind: Callable[[], str], number_for_all: int | None = None) -> Converted:
    """`choose_kind` is called only if something needs a kind."""
    plans = [plan_for(service, number_for_all) for service in stack.services]
    problems = unknown_numbers(plans, number_for_all, stack.name)
    kind = ""
    if problems or any(plan.gpus for plan in plans):
        try:
            kind = choose_kind()
        except SwarmhookError as error:
            problems.append(error.problem)
    if problems:
        raise ConversionError(problems)

    notes = []
    for plan in plans:
        if plan.gpus and kind in plan.service.reserved:
            message = f"kept the {kind} that it already reserves"
            notes.append(plan.service.warning(plan.demands[0].line, message, ""))
            plan.gpus = 0
            plan.counted_demands = []
        notes += notes_on(plan)
    notes += sharing.notes(plans, kind)

    converted = _carry_out(stack, plans, kind)
    return Converted(converted.stack, kind, sorted(notes + converted.notes, key=lambda note: note.line))


def without_version(stack: StackFile) -> StackFile:
    """Docker then judges it by its newest format."""
    editor = Editor(stack.source)
    if entry := stack.root.find("version"):
        editor.remove(entry.owner, entry.key)
    return StackFile(editor.result(), stack.name)


def _carry_out(stack: StackFile, plans: list[Plan], kind: str) -> Converted:
    old_version = _version_to_raise(stack, plans)
    if not old_version and not any(plan.demands or plan.shm_bytes for plan in plans):
        return Converted(stack, kind, [])

    notes = []
    result = rewrite(stack, plans, kind, old_version)
    if result.disturbed:
        # The GPUs matter most. The rest can be done by hand, and a check of the result tells of /dev/shm.
        notes += [_unset_variable_note(plan, name) for plan in plans for name in plan.variables]
        plans = [replace(plan, variables={}, shm_bytes=None) for plan in plans]
        result = rewrite(stack, plans, kind, old_version)
    if result.disturbed:
        raise ConversionError(_repeated_keys(stack, stack.root) or [_anchors(stack, each) for each in result.disturbed])

    if old_version:
        raised = Problem(f"raised the version from {brief(old_version.text)} to {NEW_VERSION}")
        notes.append(Finding(old_version.line, "warning", "", raised))
    return Converted(result.stack, kind, notes)


def _version_to_raise(stack: StackFile, plans: list[Plan]) -> Element | None:
    if any(plan.shm_bytes for plan in plans):
        return stack.version_before(VERSION_WITH_TMPFS_SIZE)
    if any(plan.demands or plan.service.definition.find(*GENERIC_RESOURCES) for plan in plans):
        return stack.version_before(VERSION_WITH_GENERIC_RESOURCES)
    return None


def _repeated_keys(stack: StackFile, element: Element) -> list[Problem]:
    """Taking out the second of two equal keys would bring the first to life."""
    problems = []
    first_lines: dict[str, int] = {}
    for entry in element.own_entries:
        key = entry.key
        if key.text in first_lines and not entry.merged_maps:
            message = f"{quoted(key.text)} was already given in line {first_lines[key.text]}"
            problems.append(Problem(f"{stack.name} line {key.line}: {message}", "keep one of the two"))
        first_lines.setdefault(key.text, key.line)
    for child in element.children:
        problems += _repeated_keys(stack, child)
    return problems


def _anchors(stack: StackFile, service: Service) -> Problem:
    return Problem(
        f"{stack.name} line {service.definition.line}: {brief(service.name)} shares settings "
        "through anchors in a way that the conversion would disturb",
        "move the shared part to a top-level x- key, or write its generic_resources by hand",
    )


def _unset_variable_note(plan: Plan, name: str) -> Finding:
    message = f"could not set {name}, because of the file's anchors"
    fix = f"add {name}={plan.variables[name]} to its environment"
    return plan.service.warning(plan.demands[0].line, message, fix)
