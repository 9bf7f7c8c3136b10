import json

import tomlkit

from swarmhook.base import paths


def config(machine):
    return tomlkit.parse(machine.read(paths.CONFIG)).unwrap()


def settle(machine, *arguments):
    """Configure, and check that neither a bare run nor the same run changes anything more."""
    result = machine.configure(*arguments)
    machine.configure("--check")
    machine.configure("--check", *arguments)
    return result.stderr


def under(kind, *uuids):
    return [f"{kind}={uuid}" for uuid in uuids]


def advertise(machine, *entries):
    """As an operator would, by hand."""
    present = machine.daemon if machine.path(paths.DAEMON_JSON).exists() else {}
    machine.write(paths.DAEMON_JSON, json.dumps({**present, "node-generic-resources": entries}, indent=4))


def report(machine, *arguments, status=0):
    return json.loads(machine.configure("--json", *arguments, status=status).stdout)
