"""Compose's variables, as in ${NAME:-default}. A file is judged by its defaults, never by this shell's values."""

import re

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ESCAPED_DOLLAR = "$$"
# Innermost first: a default may hold another variable, but then not one with a default of its own.
_WITH_DEFAULT = re.compile(rf"\$\$|\$\{{{_NAME}:?-(?P<default>(?:[^{{}}]|\{{{_NAME}\}})*)\}}")
_REFERENCE = re.compile(rf"\$\$|\$\{{?(?P<name>{_NAME})")
_TOKEN = re.compile(r"\$\$|\$\{|\$(?=[A-Za-z_])|\}")
_AS_DOCKER_READS = re.compile(
    rf"\$\$|\$\{{{_NAME}(?::?[-?][^}}]*)?\}}|\$(?P<bare>{_NAME})(?P<dash>:?[-?])?|(?P<stray>\$\{{[^}}]{{0,40}}\}}?|\$\S?)"
)
_DEEPEST = 8


def with_defaults(text: str) -> str:
    """Each variable that has a default is replaced by it. The others stay as they are written."""
    for _ in range(_DEEPEST):
        if "${" not in text:
            break
        text = _WITH_DEFAULT.sub(_default_in, text)
    return text


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(found["name"] for found in _REFERENCE.finditer(text) if found["name"]))


def stray_dollars_in(text: str) -> list[str]:
    """Each dollar sign that begins nothing that a stack knows, with the little that follows it."""
    return [found["stray"] for found in _AS_DOCKER_READS.finditer(text) if found["stray"]]


def names_before_a_dash_in(text: str) -> list[str]:
    """Compose reads $NAME-text as a variable and some text. A stack reads it as ${NAME-text}."""
    return [found["bare"] for found in _AS_DOCKER_READS.finditer(text) if found["dash"]]


def nested_in(text: str) -> list[str]:
    """Each ${...} that has another variable inside it."""
    found = []
    depth = start = 0
    is_nested = False
    for token in _TOKEN.finditer(text):
        if token[0] == "${" and not depth:
            depth, start, is_nested = 1, token.start(), False
        elif token[0] in ("${", "$") and depth:
            depth, is_nested = depth + (token[0] == "${"), True
        elif token[0] == "}" and depth:
            depth -= 1
            if is_nested and not depth:
                found.append(text[start : token.end()])
    return found


def flattened(nested: str) -> str:
    """The outer variable, with the innermost default if there is one."""
    name, default = (names_in(nested) or ["NAME"])[0], with_defaults(nested)
    return f"${{{name}}}" if names_in(default) else f"${{{name}:-{default}}}"


def _default_in(found: re.Match[str]) -> str:
    return _ESCAPED_DOLLAR if found["default"] is None else found["default"]
