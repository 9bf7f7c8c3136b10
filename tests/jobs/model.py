"""A small model of swarm and its nodes, behind the calls of Docker's API that the queue makes.

It keeps the truth beside what it shows: when each command really began, and how it really ended.
"""

import copy
import itertools
import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from types import SimpleNamespace

import docker

from swarmhook.base.labels import JOB_LABEL, RUN_LABEL
from swarmhook.jobs import queue, service, storage
from swarmhook.jobs.record import Need, Record
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Ending, Report, run_key
from swarmhook.swarm import state

from ..support import api
from .cluster import TEMPLATE

KIND = "gpu_t4"
_HAS_ENDED = ("complete", "failed", "rejected", "shutdown")


class Crash(BaseException):
    """The leader's process ends between two writes."""


@dataclass
class Container:
    task: str
    job: str  # its name, or nothing for a service's
    run: str  # its key
    cards: int
    status: int | None = None
    was_stopped: bool = False
    was_given_up: bool = False  # swarm had marked its node down before anyone heard of its end


@dataclass
class Node:
    name: str
    cards: int
    is_connected: bool = True
    is_down: bool = False
    is_heard: bool = True  # its monitor and its relay work
    changed: float = 0
    start_error: str = ""
    state_after_an_error: str = "rejected"
    containers: list[Container] = field(default_factory=list)

    @property
    def id(self):
        return f"id-{self.name}"

    @property
    def running(self):
        return [each for each in self.containers if each.status is None]

    def report(self):
        holders = [each.task for each in self.running for _ in range(each.cards)]
        cards = [Card("", "ready", "", "Tesla T4", "", 15360, [KIND], 1, free_slots=1) for _ in range(self.cards)]
        for card, task in zip(cards, holders, strict=False):
            card.holders, card.free_slots = [Holder(task, task=task)], 0
        of_jobs = [each for each in self.containers if each.job]
        endings = [
            Ending(each.task, run=each.run, status=each.status, was_stopped=each.was_stopped, output_bytes=[0, 0])
            for each in of_jobs
            if each.status is not None
        ]
        unfinished = [each.run for each in of_jobs if each.status is None]
        return Report(cards, endings=endings, unfinished_runs=unfinished, interface=f"eth-{self.name}")


def _reply(status=200, text=""):
    return SimpleNamespace(ok=status < 400, status_code=status, text=text, json=lambda: {"message": text})


class Swarm:
    base_url, api_version = "", "1"

    def __init__(self, **cards_by_name):
        self.machines = {name: Node(name, cards) for name, cards in cards_by_name.items()}
        self.now = 1_800_000_000.0
        self.writes_left = None  # before the leader crashes
        self.memory = queue.Memory()
        self.stored, self.all_tasks, self.all_configs = {}, [], {}
        self._numbers = itertools.count(1)

    def _stamp(self, moment=None):
        self.now += 0.001
        return datetime.fromtimestamp(moment or self.now, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    # Docker's API

    def info(self):
        return {"SystemTime": self._stamp()}

    def nodes(self, _filters=None):
        return [
            {**api.node(each.name, {KIND: each.cards}, "down" if each.is_down else "ready"), "UpdatedAt": stamp}
            for each in self.machines.values()
            for stamp in [self._stamp(each.changed)]
        ]

    def services(self):
        return copy.deepcopy(list(self.stored.values()))

    def tasks(self, filters=None):
        return copy.deepcopy(
            [each for each in self.all_tasks if not filters or each["ServiceID"] == filters["service"]]
        )

    def inspect_service(self, name):
        for raw in self.stored.values():
            if raw["Spec"]["Name"] == name:
                return copy.deepcopy(raw)
        raise docker.errors.NotFound(name)

    def configs(self, filters):
        return [each for name, each in self.all_configs.items() if filters.get("name", name) == name]

    def remove_config(self, name):
        self._count_a_write()
        self.all_configs.pop(name, None)

    def post(self, url, json, params=None, **_more):
        self._count_a_write()
        path, spec = url.split("/")[2:], _as_json(json)
        if path[0] == "configs":
            if self.all_configs.setdefault(spec["Name"], {"ID": spec["Name"], "Spec": spec})["Spec"] is not spec:
                return _reply(409)
        elif path[1] == "create":
            service_id = f"s{next(self._numbers)}"
            self.stored[service_id] = {"ID": service_id, "Version": {"Index": 0}, "CreatedAt": self._stamp()}
            self._store(self.stored[service_id], spec)
        elif path[1] not in self.stored:
            return _reply(404)
        elif self.stored[path[1]]["Version"]["Index"] != params["version"]:
            return _reply(500, "update out of sequence")
        else:
            self._store(self.stored[path[1]], spec)
        return _reply()

    def delete(self, url, **_more):
        self._count_a_write()
        return _reply(200 if self.stored.pop(url.rpartition("/")[2], None) else 404)

    def _store(self, raw, spec):
        raw.update(Spec=spec, Version={"Index": raw["Version"]["Index"] + 1}, UpdatedAt=self._stamp())

    def _count_a_write(self):
        if self.writes_left == 0:
            self.writes_left = None
            raise Crash
        if self.writes_left:
            self.writes_left -= 1

    # What swarm does by itself

    def orchestrate(self):
        for task in self.all_tasks:
            raw = self.stored.get(task["ServiceID"])
            if not raw or task["Slot"] > raw["Spec"]["Mode"]["Replicated"]["Replicas"]:
                self._update(task, desired="remove")
        for raw in self.stored.values():
            for slot in range(1, raw["Spec"]["Mode"]["Replicated"]["Replicas"] + 1):
                own = [task for task in self.tasks_of(raw["ID"]) if task["Slot"] == slot]
                own = [task for task in own if task["DesiredState"] != "remove"]
                if not own or own[-1]["Spec"] != raw["Spec"]["TaskTemplate"]:
                    for task in own:
                        self._update(task, desired="shutdown")
                    self._add_task(raw, slot)
        for task in self.all_tasks:
            if task["Status"]["State"] == "pending" and task["DesiredState"] == "running":
                self._place(task)
        self.all_tasks = [task for task in self.all_tasks if task["DesiredState"] != "remove" or _holds(task)]

    def tasks_of(self, service_id):
        return [task for task in self.all_tasks if task["ServiceID"] == service_id]

    def _add_task(self, raw, slot):
        task = {"ID": f"t{next(self._numbers)}", "ServiceID": raw["ID"], "Slot": slot, "CreatedAt": self._stamp()}
        task |= {"Spec": copy.deepcopy(raw["Spec"]["TaskTemplate"]), "Status": {"State": "pending"}}
        self.all_tasks.append({**task, "DesiredState": "running", "UpdatedAt": task["CreatedAt"]})

    def _update(self, task, desired=None, **status):
        before = task["DesiredState"], dict(task["Status"])
        task["DesiredState"] = desired or task["DesiredState"]
        task["Status"].update(status)
        if task["Status"]["State"] in _HAS_ENDED and task["DesiredState"] == "running":
            task["DesiredState"] = "shutdown"
        if before != (task["DesiredState"], task["Status"]):
            task["UpdatedAt"] = self._stamp()

    def _place(self, task):
        placement = task["Spec"].get("Placement", {})
        for node in self.machines.values():
            here = [each for each in self.all_tasks if each.get("NodeID") == node.id and _holds(each)]
            is_allowed = all((rule.split("=")[-1] == node.id) == ("==" in rule) for rule in placement["Constraints"])
            has_a_sibling = placement.get("MaxReplicas") and any(
                each["ServiceID"] == task["ServiceID"] for each in here
            )
            if is_allowed and not node.is_down and not has_a_sibling and sum(map(_cards, [task, *here])) <= node.cards:
                task.update(NodeID=node.id, GenericResources=[api.named_resource(KIND, _cards(task))])
                self._update(task, State="assigned", Err="")
                return
        self._update(task, Err="no suitable node")

    def run_agent(self, node):
        """It starts and stops what it is told to, and says what has become of each task."""
        if not node.is_connected:
            return
        if node.is_down:
            node.is_down, node.changed = False, self.now
        for task in [each for each in self.all_tasks if each.get("NodeID") == node.id and _holds(each)]:
            container = next((each for each in node.containers if each.task == task["ID"]), None)
            if container and container.status is not None:
                error = f"task: non-zero exit ({container.status})" if container.status else ""
                shown = {"ContainerID": container.task, "ExitCode": container.status}
                self._update(task, State="failed" if error else "complete", Err=error, ContainerStatus=shown)
            elif task["DesiredState"] != "running":
                if container:
                    container.status, container.was_stopped = 0, True  # as a job that saves its work does
                self._update(task, State="shutdown")
            elif not container:
                self._start(node, task)

    def _start(self, node, task):
        labels = task["Spec"]["ContainerSpec"]["Labels"]
        key = run_key(task["ServiceID"], labels.get(RUN_LABEL))
        error = node.start_error
        if JOB_LABEL in labels and any(each.run == key for each in node.containers):
            error = "starting container failed: swarmhook: this run has already started here"
        if error:
            self._update(task, State=node.state_after_an_error, Err=error)
            return
        node.containers.append(Container(task["ID"], labels.get(JOB_LABEL, ""), key, _cards(task)))
        self._update(task, State="running", ContainerStatus={"ContainerID": task["ID"]})

    def give_up(self, node):
        if node.is_connected or node.is_down:
            return
        node.is_down, node.changed = True, self.now
        for task in (each for each in self.all_tasks if each.get("NodeID") == node.id and _holds(each)):
            self._update(task, desired="shutdown" if task["DesiredState"] == "running" else None)
        for container in node.containers:
            container.was_given_up = True

    def reap(self):
        """As under a task history limit of 1."""
        latest = {(task["ServiceID"], task["Slot"]): task for task in self.all_tasks}
        self.all_tasks = [task for task in self.all_tasks if _holds(task) or task in latest.values()]

    # What people and the leader do

    def submit(self, name, gpus=1, nodes=1, image="cuda", **more):
        template = {**TEMPLATE, "ContainerSpec": {**TEMPLATE["ContainerSpec"], "Image": image}}
        storage.submit(self, service.new(name, Record("ann", Need(gpus, nodes=nodes), **more), template), None)

    def add_service(self, name):
        spec = api.service(name, {KIND: 1})["Spec"]
        spec["TaskTemplate"] |= {"ContainerSpec": {"Labels": {}}, "Placement": {"Constraints": []}}
        self.post("/v1/services/create", spec)

    def edit_by_hand(self, name, edit):
        raw = self.inspect_service(name)
        edit(raw["Spec"])
        self._store(self.stored[raw["ID"]], raw["Spec"])

    def view(self):
        heard = [node for node in self.machines.values() if node.is_connected and node.is_heard]
        return state.fetch(self), {node.id: node.report() for node in heard}, self.now

    def attend(self, view=None):
        swarm, reports, now = view or self.view()
        _, problems = queue.attend(self, swarm, reports, self.memory, now)
        assert not problems

    def pass_time(self, seconds=5, rounds=3):
        """With everything that works doing its part."""
        for _ in range(rounds):
            self.now += seconds / rounds
            self.attend()
            self.orchestrate()
            for node in self.machines.values():
                self.run_agent(node)

    def job(self, name):
        return storage.find(self, name)

    def containers_of(self, name):
        return [each for node in self.machines.values() for each in node.containers if each.job == name]


def _as_json(value):
    return json.loads(json.dumps(value))


def _holds(task):
    return task["Status"]["State"] in ("assigned", "preparing", "running")


def _cards(task):
    reserved = task["Spec"]["Resources"].get("Reservations", {}).get("GenericResources", ())
    return sum(each["DiscreteResourceSpec"]["Value"] for each in reserved)
