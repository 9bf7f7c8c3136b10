"""Swarm's placement constraints, evaluated as its scheduler does."""

import ipaddress
import re
from dataclasses import dataclass

from swarmhook.engine.client import dig

from .state import Node

_FORM = re.compile(r"(.*?)(==|!=)(.*)", re.DOTALL)
_FIELDS = {
    "node.id": ("ID",),
    "node.hostname": ("Description", "Hostname"),
    "node.role": ("Spec", "Role"),
    "node.ip": ("Status", "Addr"),
    "node.platform.os": ("Description", "Platform", "OS"),
    "node.platform.arch": ("Description", "Platform", "Architecture"),
}
_LABELS = {"node.labels.": ("Spec", "Labels"), "engine.labels.": ("Description", "Engine", "Labels")}


@dataclass(frozen=True)
class Constraint:
    key: str
    must_equal: bool
    value: str


def parse(text: str) -> Constraint | None:
    match = _FORM.fullmatch(text)
    if not match:
        return None
    return Constraint(key=match[1].strip(), must_equal=match[2] == "==", value=match[3].strip())


def allow(texts: list[str], node: Node) -> bool:
    return not any(violation(text, node) for text in texts)


def violation(text: str, node: Node) -> str:
    """What the node has that the constraint does not allow, or nothing."""
    constraint = parse(text)
    if constraint is None:
        return "it has neither == nor !="
    actual = value_on(node, constraint.key)
    if actual is None:
        return f"swarm knows no {constraint.key}"
    if constraint.key.lower() == "node.ip":
        is_equal = _is_in_network(actual, constraint.value)
    else:
        is_equal = actual.lower() == constraint.value.lower()
    if is_equal == constraint.must_equal:
        return ""
    return f"it has {actual}" if actual else "it has no such label"


def value_on(node: Node, key: str) -> str | None:
    """None for a key that swarm does not know. Only the name of a label is case-sensitive."""
    if key.lower() in _FIELDS:
        return str(dig(node.raw, *_FIELDS[key.lower()]) or "")
    for prefix, path in _LABELS.items():
        if key.lower().startswith(prefix):
            return str(dig(node.raw, *path, key[len(prefix) :]) or "")
    return None


def _is_in_network(address: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
