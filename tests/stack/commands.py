"""The two stack commands, as their tests call them."""

import json

from ruamel.yaml import YAML


def check(machine, source):
    result = machine.cli("stack", "check", "--json", "-", input=source)
    problems = json.loads(result.stdout)["problems"]
    assert result.exit_code == any(problem["level"] == "error" for problem in problems)
    return [f"{p['line']} {p['level']} {p['message']}; {p['fix']}" for p in problems]


def assert_begin_with(found, expected):
    assert [line[: len(start)] for line, start in zip(found, expected, strict=False)] == expected, found
    assert len(found) == len(expected), found


def convert(machine, source, *flags):
    return machine.cli("stack", "convert", "-", "--kind", "gpu_t4", *flags, input=source)


def services_in(result):
    assert result.exit_code == 0, result.stderr
    return YAML(typ="safe", pure=True).load(result.stdout)["services"]


def t4s_in(result):
    """What each service reserves, in the file's order."""
    counts = []
    for definition in services_in(result).values():
        reservations = definition.get("deploy", {}).get("resources", {}).get("reservations", {})
        specs = [item["discrete_resource_spec"] for item in reservations.get("generic_resources", [])]
        counts.append({spec["kind"]: spec["value"] for spec in specs}.get("gpu_t4"))
    return counts
