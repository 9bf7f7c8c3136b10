"""A cluster in plain values, which does with the queue's decisions what swarm and the nodes would."""

import itertools
from dataclasses import replace

from swarmhook.jobs import queue, service
from swarmhook.jobs.job import jobs_in
from swarmhook.jobs.record import Need, Record, RunEnd
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Report
from swarmhook.swarm import state

from ..support import api

MODELS = {"t4": ("Tesla T4", 15360), "l4": ("NVIDIA L4", 23034), "a100": ("NVIDIA A100 80GB PCIe", 81920)}
TEMPLATE = {"ContainerSpec": {"Image": "cuda", "Labels": {}, "StopGracePeriod": 10**10}, "Resources": {}}


def cards(model, number, kind="", slots=1, slot_mib=0):
    name, mib = MODELS[model]
    kinds = [kind or f"gpu_{model}"]
    return [Card("", "ready", "", name, "", mib, kinds, slots, slot_mib, free_slots=slots) for _ in range(number)]


class Cluster:
    def __init__(self, **cards_by_node):
        self.cards = cards_by_node
        self.network_mounts = {}
        self.services, self.tasks = {}, []
        self._clock = itertools.count(1)

    def _stamp(self):
        second = next(self._clock)
        return f"2026-01-01T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}Z"

    def submit(self, name, gpus=1, owner="ann", priority="normal", passed=0, seconds=0, **need):
        record = Record(owner, Need(gpus, **need), priority, seconds, passed=passed)
        self.services[name] = {"ID": name, "CreatedAt": self._stamp(), "Spec": service.new(name, record, TEMPLATE)}

    def add_service(self, name, wants, on=None, **more):
        self.services[name] = api.service(name, wants, **more)
        self._add_task(self.services[name], 1, on, wants)

    def _add_task(self, of, slot, on, wants):
        task = {**api.task(of, slot, on, wants if on else {}), "ID": f"task{next(self._clock)}"}
        self.tasks.append(task)
        for kind, number in wants.items() if on else ():
            own = [card for card in self.cards[on] if kind in card.kinds]
            if own and own[0].slot_mib:
                card = min((card for card in own if card.free_slots >= number), key=lambda card: card.free_slots)
                self._hold(card, task, number)
            for _ in range(0 if not own or own[0].slot_mib else number):
                self._hold(next(card for card in own if card.free_slots), task, 1)  # fails if it is over capacity

    def _hold(self, card, task, slots):
        card.holders.append(Holder(task["ID"], task=task["ID"], slots=slots))
        card.free_slots -= slots

    def end(self, name):
        """Its containers end. A job that was stopped keeps its record, and anything else goes."""
        own = {task["ID"] for task in self.tasks if task["ServiceID"] == self.services[name]["ID"]}
        self.tasks = [task for task in self.tasks if task["ID"] not in own]
        for card in itertools.chain(*self.cards.values()):
            card.free_slots += sum(holder.slots for holder in card.holders if holder.task in own)
            card.holders = [holder for holder in card.holders if holder.task not in own]
        if name not in self.jobs or self.jobs[name].record.state != "waiting":
            del self.services[name]

    @property
    def raw_nodes(self):
        nodes = []
        for name, own in self.cards.items():
            kinds = dict.fromkeys(card.kinds[0] for card in own)
            nodes.append(api.node(name, {kind: sum(c.slots for c in own if kind in c.kinds) for kind in kinds}))
        return nodes

    @property
    def swarm(self):
        return state.build(self.raw_nodes, list(self.services.values()), self.tasks)

    @property
    def reports(self):
        return {
            f"id-{name}": Report(own, endings=[], unfinished_runs=[], network_mounts=self.network_mounts.get(name, []))
            for name, own in self.cards.items()
        }

    @property
    def jobs(self):
        return {job.name: job for job in jobs_in(self.swarm)[0]}

    def decide(self):
        swarm = self.swarm
        return queue.decision_for(swarm, queue.cluster_of(swarm, self.reports, 0), jobs_in(swarm)[0])

    def step(self):
        """Carries out one decision, and returns it."""
        decision, jobs, cluster = self.decide(), self.jobs, queue.cluster_of(self.swarm, self.reports, 0)

        def write(name, record):
            self.services[name]["Spec"] = service.with_record(jobs[name], record, cluster)

        for name, place in decision.admitted.items():
            write(name, service.admitted(jobs[name].record, place, set(), next(self._clock)))
            for slot, node in enumerate(place.nodes, 1):
                self._add_task(self.services[name], slot, node.removeprefix("id-"), {place.kind: place.units})
        for name in decision.stopped:
            record = jobs[name].record.requeued("it was stopped", 0)
            write(name, record.with_run(replace(record.last_run, end=RunEnd(0, "it was stopped", {}))))
            for task in (task for task in self.tasks if task["ServiceID"] == name):
                task["DesiredState"] = "shutdown"
        for name, passed in decision.passed.items():
            write(name, replace(jobs[name].record, passed=passed))
        return decision

    def start(self):
        """Where each job that starts now goes, as in "a gpu_t4=1"."""
        return {
            name: f"{'+'.join(node.removeprefix('id-') for node in place.nodes)} {place.kind}={place.units}"
            for name, place in self.step().admitted.items()
        }
