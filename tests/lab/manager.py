"""A manager's view of a lab swarm, and reports written in place of a monitor's."""

import json
import secrets
from dataclasses import replace

import docker

from swarmhook.node import reports
from swarmhook.swarm import relay, state

from .host import wait_for

REPORT = f"{reports.FOLDER}/{reports.FILE_NAME}"


def api_of(node):
    return docker.APIClient(f"unix:///proc/{node.pid}/root/run/docker.sock", timeout=60)


def view(swarm):
    with api_of(swarm.manager) as api:
        return state.fetch(api)


def tasks_of(swarm, service):
    return [task for task in view(swarm).tasks if task.service.name == service]


def wait_for_running(swarm, service, number=1):
    def running():
        tasks = [task for task in tasks_of(swarm, service) if task.is_running]
        return tasks if len(tasks) == number else None

    return wait_for(running, f"{number} of {service} to run")


def wait_for_waiting(swarm, service, number=1):
    """Until swarm has tried to place that many of its tasks, and could not."""

    def count():
        return sum(task.is_waiting and bool(task.error) for task in tasks_of(swarm, service))

    wait_for(lambda: count() == number, f"{number} of {service} to wait")


def readings(swarm):
    with api_of(swarm.manager) as api:
        return {reading.node.name: reading for reading in relay.read(api, state.fetch(api))}


def wait_for_reading(swarm, node, condition):
    def look():
        reading = readings(swarm)[node.name]
        return reading.condition == condition and reading

    return wait_for(look, f"{node.name} to be {condition}")


def put_file(node, path, content):
    node.run(f"mkdir -p {reports.FOLDER} && cat >{path}.new && mv {path}.new {path}", content)


def put_report(node, report, age=0, clock_error=0):
    now = reports.stamped(report)
    stamped = replace(now, written=now.written - age + clock_error, uptime=now.uptime - age)
    put_file(node, REPORT, reports.encode(stamped).decode())


def publish(swarm, node, report):
    """Returns once the relay has carried this very report."""
    mark = secrets.token_hex(4)
    put_report(node, replace(report, driver=mark))

    def has_arrived():
        found = readings(swarm)[node.name].report
        return found and found.driver == mark

    wait_for(has_arrived, f"the report of {node.name}")


def update_node(swarm, node):
    swarm.manager.run(f"docker node update --label-add touched={secrets.token_hex(4)} {node.name}")


def node_versions(swarm):
    return json.dumps({node.name: node.raw["Version"] for node in view(swarm).nodes})
