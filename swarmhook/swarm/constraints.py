"""Swarm's placement constraints, evaluated as its scheduler does."""

import ipaddress
import re

from .state import Node, dig

_FIELDS = {
    "node.id": ("ID",),
    "node.hostname": ("Description", "Hostname"),
    "node.role": ("Spec", "Role"),
    "node.ip": ("Status", "Addr"),
    "node.platform.os": ("Description", "Platform", "OS"),
    "node.platform.arch": ("Description", "Platform", "Architecture"),
}
_LABELS = {"node.labels.": ("Spec", "Labels"), "engine.labels.": ("Description", "Engine", "Labels")}


def violation(constraint: str, node: Node) -> str:
    """What the node has that the constraint does not allow, or nothing."""
    key, operator, wanted = (*map(str.strip, re.split("(==|!=)", constraint, maxsplit=1)), "", "")[:3]
    actual = _value(key, node)
    if actual is None:
        return f"swarm knows no {key}"
    same = _same_address(actual, wanted) if key.lower() == "node.ip" else actual.lower() == wanted.lower()
    if same == (operator == "=="):
        return ""
    return f"it has {actual}" if actual else "it has no such label"


def _value(key: str, node: Node) -> str | None:
    if key.lower() in _FIELDS:
        return str(dig(node.raw, *_FIELDS[key.lower()]) or "")
    for prefix, path in _LABELS.items():
        if key.lower().startswith(prefix):
            return str(dig(node.raw, *path, key[len(prefix) :]) or "")
    return None


def _same_address(address: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
