"""The cost of starting containers and reading input: whole-process medians, as ratios within one run."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
import timeit
import tracemalloc
from functools import partial
from itertools import combinations

from swarmhook.base import ids, paths
from swarmhook.runtime.leases import LeaseBook
from swarmhook.runtime.requests import Request
from swarmhook.runtime.topology import NVLINK_SCORE

from ..support import api, gpus, inputs
from ..support.machine import CUDA_IMAGE, SCRIPTS, Machine, sample_spec
from ..support.tables import allocate, device, pool

LIBRARIES = 60  # about what a real driver's CDI spec mounts
HEALTH_CHECKS = 10
CARDS = [gpus.t4(minor) for minor in range(4)]
FETCH = "import docker; api = docker.from_env().api; api.info(); api.nodes(); api.services(); api.tasks()"


class Call:
    def __init__(self, command, env, before=lambda: None, status=0):
        self.command, self.env, self.before, self.status = list(map(str, command)), env, before, status

    def milliseconds(self):
        self.before()
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        start = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(self.command[0], self.command, self.env, file_actions=quiet), 0)
        elapsed = time.perf_counter() - start
        assert os.waitstatus_to_exitcode(status) == self.status, self.command
        return elapsed * 1000

    def peak_megabytes(self):
        self.before()
        # Through sh, since a child of this process would inherit its peak.
        report = "import resource; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        script = f'"$@" && exec "$0" -c "{report}"'
        return int(subprocess.check_output(["sh", "-c", script, sys.executable, *self.command], env=self.env)) / 1024


def medians(calls, rounds):
    """The calls take turns, so that a busy moment costs them all alike. The first turn warms the caches."""
    samples = [{name: call.milliseconds() for name, call in calls.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


class Node(Machine):
    def __init__(self, folder, cards, *choices):
        super().__init__(folder)
        self.plug(cards)
        (self.bin / "runc").unlink()
        shutil.copy(shutil.which("true"), self.bin / "runc")
        spec = self.cdi_spec()
        libraries = [f"/usr/lib64/libsample{number}.so.{gpus.DRIVER}" for number in range(LIBRARIES)]
        for library in libraries:
            self.write(library, "")
        spec["containerEdits"]["mounts"] = [
            {"hostPath": str(self.path(name)), "containerPath": name, "options": ["ro", "rbind"]} for name in libraries
        ]
        self.add_cdi_spec(spec)
        # NVIDIA's runtime does not follow the links that stand for device nodes, so it needs their numbers.
        for edits in (spec["containerEdits"], *(entry["containerEdits"] for entry in spec["devices"])):
            for node in edits["deviceNodes"]:
                numbers = os.stat(node["hostPath"]).st_rdev
                node.update(type="c", major=os.major(numbers), minor=os.minor(numbers))
        self.add_cdi_spec(spec)
        self.configure(*choices)

    def call(self, verb, *env, kilobytes=10, runtime=None, runtime_env=None):
        bundle = self.bundle()
        spec = sample_spec(*env)
        names = [f"system_call_{number:05}" for number in range(kilobytes * 50)]
        spec["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": names, "action": "x"}]}
        text = json.dumps(spec, separators=(",", ":"))
        command = self.create_command(bundle, verb)
        command = command if verb == "create" else [*command[:-3], bundle.name]
        env = {**self.env, **(runtime_env or {})}
        return Call([runtime or command[0], *command[1:]], env, lambda: (bundle / "config.json").write_text(text))

    def peer_settings(self, mode):
        self.write(
            f"/peer/{mode}/nvidia-container-runtime/config.toml",
            f'[nvidia-container-runtime]\nmode = "{mode}"\n'
            f'[nvidia-container-runtime.modes.cdi]\nspec-dirs = ["{self.path("/etc/cdi")}"]\n',
        )
        return {"XDG_CONFIG_HOME": str(self.path(f"/peer/{mode}"))}


def row(what, ratio, target=None, detail=""):
    verdict = "" if target is None else f"target {target:.2f}  {'met' if ratio <= target else 'MISSED'}"
    print(f"  {what:<42}{ratio:6.2f}  {detail:<20}{verdict}".rstrip())
    return target is None or ratio <= target


def compare(times, what, ours, theirs, target=None):
    return row(what, times[ours] / times[theirs], target, f"{times[ours]:.1f} / {times[theirs]:.1f} ms")


def _node_of_small_slots(folder):
    cards = [gpus.card("NVIDIA H200", 141 * 1024, minor) for minor in range(8)]
    node = Node(folder, cards, "--share", "1GB")
    for number in range(200):
        first = number // 8 * 4
        units = [ids.unit_of(cards[number % 8].uuid, slot) for slot in range(first, first + 4)]
        _lease(node, units, memory_mib=4096)
    return node


def _lease(node, units, memory_mib=0):
    """This process stands in for the dockerd that a create looks for behind each lease."""
    LeaseBook(str(node.root)).take(str(node.bundle()), "other", units, memory_mib=memory_mib, docker_pid=os.getpid())


def topology_figures():
    """In one process, since it is too little to see in the time of a whole one."""
    cards = [str(number) for number in range(16)]
    chance = random.Random(1)
    links = {card: {} for card in cards}
    for one, other in combinations(cards, 2):
        links[one][other] = links[other][one] = chance.choice([10, 20, 50, NVLINK_SCORE])
    tables = [[device(card, links=links[card]) for card in cards], [device(card) for card in cards]]

    def milliseconds(number, devices):
        choose = partial(allocate, [Request("X", [], number)], {"X": pool(cards)}, devices)
        return statistics.median(timeit.repeat(choose, number=1, repeat=51)) * 1000

    added = max(milliseconds(number, tables[0]) - milliseconds(number, tables[1]) for number in range(1, 17))
    print("Choosing by links among 16 GPUs, in ms added at the worst request size")
    yield row("the choice", added, 3)


def runtime_figures(folder, peer):
    idle, busy = Node(folder / "idle", CARDS), Node(folder / "busy", CARDS, "--share", "64")
    for number in range(200):
        _lease(busy, [f"{CARDS[number % 4].uuid}::{number // 4}"])
    reserved = "DOCKER_RESOURCE_GPU_T4=1"
    calls = {
        "python": Call([sys.executable, "-I", "-S", "-c", "pass"], idle.env),
        "gpu": idle.call("create", *CUDA_IMAGE, reserved),
        "leases": busy.call("create", *CUDA_IMAGE, reserved),
        "sized": _node_of_small_slots(folder / "sized").call("create", *CUDA_IMAGE, "DOCKER_RESOURCE_GPU_H200=6"),
        "plain": idle.call("create"),
        "unreserved": idle.call("create", *CUDA_IMAGE),
        "click": Call([sys.executable, "-c", "import click"], idle.env),
        "version": Call([SCRIPTS / "swarmhook", "--version"], idle.env),
        "other": idle.call("start"),
    }
    for mode in ("auto", "cdi") if peer else ():
        theirs = {"runtime": peer, "runtime_env": idle.peer_settings(mode)}
        calls[f"{mode} gpu"] = idle.call("create", f"NVIDIA_VISIBLE_DEVICES={CARDS[0].uuid}", **theirs)
        calls[f"{mode} plain"], calls[f"{mode} other"] = idle.call("create", **theirs), idle.call("start", **theirs)
    times = medians(calls, 100)

    print("Against an empty Python")
    yield compare(times, "create, with a GPU", "gpu", "python", 2.3)
    yield compare(times, "create, with a GPU and 200 live leases", "leases", "python", 2.7)
    yield compare(times, "the same, on 8 H200s in slots of 1 GB", "sized", "python", 2.8)
    yield compare(times, "create, no GPU (starts no Python)", "plain", "python")
    yield compare(times, "start, exec, kill, delete (no Python)", "other", "python")
    print("Against other things")
    yield compare(times, "a CUDA image that is denied, a GPU create", "unreserved", "gpu", 1.05)
    yield compare(times, "swarmhook --version, importing click", "version", "click", 1.5)
    if peer:
        print("Against NVIDIA's runtime in its default mode")
        yield compare(times, "create, with a GPU", "gpu", "auto gpu", 1 / 3)
        yield compare(times, "create, with a GPU and 200 live leases", "leases", "auto gpu", 1 / 3)
        yield compare(times, "create, no GPU", "plain", "auto plain", 0.6)
        yield compare(times, "start, exec, kill, delete", "other", "auto other", 0.6)
        print("Against NVIDIA's runtime with a static CDI spec")
        later_calls = HEALTH_CHECKS + 4  # start, kill, and two deletes
        times.update({f"{p}life": times[f"{p}gpu"] + later_calls * times[f"{p}other"] for p in ("", "cdi ")})
        yield compare(times, "create, with a GPU", "gpu", "cdi gpu")
        yield compare(times, f"a task's life with {HEALTH_CHECKS} health checks", "life", "cdi life", 0.75)
    print("Peak memory in MB")
    yield row("create, with a GPU and 200 live leases", calls["leases"].peak_megabytes(), 20)
    rebuilding = idle.call("create", reserved)
    idle.path(paths.SNAPSHOT).unlink()
    yield row("the child that rebuilds the snapshot", rebuilding.peak_megabytes())


def growth_figures(folder):
    small, large = (
        Node(folder / "7", gpus.partitioned_a100s(1, range(7))),
        Node(folder / "56", gpus.partitioned_a100s(8, range(7))),
    )
    count = "DOCKER_RESOURCE_GPU_A100_40GB_MIG_1G_5GB=1"
    calls = {"small": small.call("create", count, kilobytes=125), "large": large.call("create", count, kilobytes=1000)}
    print("Growth with 8 times the input")
    yield compare(medians(calls, 20), "create, 56 MIG devices and a 1 MB spec", "large", "small", 8)

    print("Growth with 10 times the usual input: time, and memory")
    for name, (make, parse) in inputs.READERS.items():
        texts = make(1), make(10)
        rounds = [[_cost(parse, text) for text in texts] for _ in range(9)]
        usual, tenfold = (statistics.median(times) for times in zip(*rounds, strict=True))
        memory = _peak(parse, texts[1]) / _peak(parse, texts[0])
        size = len(texts[1]) / len(texts[0])
        yield row(name, tenfold / usual, 1.5 * size, f"memory {memory:.1f}")


def _cost(parse, text):
    start = time.perf_counter()
    parse(text)
    return time.perf_counter() - start


def _peak(parse, text):
    tracemalloc.start()
    parse(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def cluster_figures(folder):
    machine = Node(folder / "manager", [gpus.t4(0)])
    replies = {name: json.dumps(reply).encode() for name, reply in api.large_cluster(1000).items()}
    with api.serve(machine.folder / "docker.sock", **replies):
        calls = {
            "fetch": Call([sys.executable, "-c", FETCH], machine.env),
            "status": Call([SCRIPTS / "swarmhook", "status"], machine.env),
            "explain": Call([SCRIPTS / "swarmhook", "explain", "s9"], machine.env, status=1),
        }
        times = medians(calls, 7)
    print("1,000 nodes and 10,000 tasks, against fetching and parsing the replies")
    yield compare(times, "status", "status", "fetch", 3)
    yield compare(times, "explain", "explain", "fetch", 3)
