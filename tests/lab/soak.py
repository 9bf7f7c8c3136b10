"""`make soak`: a day in production, in which no exclusive GPU may ever be in two containers."""

import argparse
import random
import sys
import time
from collections import Counter

from swarmhook.runtime import paths

from ..support import gpus
from . import supplies
from .host import wait_for
from .swarm import Swarm, hosts

CARDS = {"a": [gpus.rtx3080(0)], "b": [gpus.t4(0), gpus.t4(1), gpus.l4(2)], "c": [gpus.t4(0, "c"), gpus.l4(1, "c")]}
SLOTS = 3  # of each L4
# Each service's kind, and the most replicas that fit beside the others.
SERVICES = {
    "train": ("gpu_t4", 2),
    "flaky": ("gpu_t4", 1),
    "render": ("gpu_rtx3080", 1),
    "infer": ("gpu_l4", 2 * SLOTS),
}

# Each task holds a kernel lock on one of its GPU's places for as long as it lives, so that
# an overlap is caught however short it is, and whatever Docker believes.
WITNESS = r"""
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char path[64];
    glob_t gpus;
    if (glob("/dev/nvidia[0-9]*", 0, NULL, &gpus) || gpus.gl_pathc != 1) return creat("/witness/wrong-gpus", 0644), 2;
    for (int place = 0; place < atoi(argv[1]); place++) {
        snprintf(path, sizeof path, "/witness/lock-%s-%d", gpus.gl_pathv[0] + 5, place);
        if (flock(creat(path, 0644), LOCK_EX | LOCK_NB) != 0) continue;
        sleep(access("/witness/calm", F_OK) == 0 ? 86400 : atoi(argv[2]));
        return 1;
    }
    return creat("/witness/overlap", 0644), 2;
}
"""


class Day:
    def __init__(self, nodes, seed):
        self.random = random.Random(seed)
        self.nodes = nodes
        for node in nodes:
            node.install_swarmhook()
            node.install_toolkit()
            node.run("swarmhook configure" + (f" --share gpu_l4={SLOTS}" if node.name != "a" else ""))
            node.run("mkdir /run/witness && cc -static -x c -o /run/witness/witness -", WITNESS)
        self.configs = {node: node.read(paths.CONFIG) + "\n" for node in nodes}
        self.swarm = Swarm(nodes)
        self.replicas = {name: most for name, (_, most) in SERVICES.items()}
        for name, (kind, most) in SERVICES.items():
            command = f"/witness/witness {SLOTS if kind == 'gpu_l4' else 1} {3 if name == 'flaky' else 86400}"
            options = (
                f"--replicas {most} --mount type=bind,src=/run/witness,dst=/witness --update-failure-action continue"
            )
            self.swarm.service(name, f"{kind}=1", options=options, command=command)

    def scale(self):
        name = self.random.choice(list(SERVICES))
        replicas = self.random.randint(0, SERVICES[name][1])
        if not self.swarm.manager.attempt(f"docker service scale -d {name}={replicas}").returncode:
            self.replicas[name] = replicas

    def update(self):
        self.swarm.manager.attempt(
            f"docker service update -d --force --no-resolve-image {self.random.choice(list(SERVICES))}"
        )

    def kill_a_task(self):
        self.random.choice(self.nodes).attempt("docker ps -q | head -n 1 | xargs -r docker kill")

    def kill_a_daemon(self):
        node = self.random.choice(self.nodes)
        node.run("kill -9 $(cat /run/docker.pid)")
        self.swarm.restart(node)

    def restart_the_manager(self):
        self.swarm.restart(self.swarm.manager)

    def break_the_settings(self):
        self.random.choice(self.nodes).write(paths.CONFIG, "swarm-resources = [unfinished\n")

    def mend_the_settings(self):
        for node, config in self.configs.items():
            node.write(paths.CONFIG, config)

    def check(self):
        for node in self.nodes:
            assert not node.attempt("ls /run/witness | grep -E 'overlap|wrong'").stdout, (
                f"GPUs went wrong on {node.name}"
            )

    def live(self, seconds):
        """Every kind of event happens at least once, however short the day."""
        deck = [self.scale, self.update] * 3 + [self.kill_a_task, self.kill_a_daemon, self.restart_the_manager]
        deck += [self.break_the_settings, self.mend_the_settings]
        happened, deadline = Counter(), time.monotonic() + seconds
        while not happened or time.monotonic() < deadline:
            for event in self.random.sample(deck, len(deck)):
                event()
                happened[event.__name__] += 1
                time.sleep(self.random.uniform(0.2, 2))
                self.check()
        return happened

    def settle(self):
        self.mend_the_settings()
        for node in self.nodes:
            node.run("touch /run/witness/calm")

        def has_converged():
            running = {name: sum(len(node.containers(name)) for node in self.nodes) for name in SERVICES}
            leased = [sorted(holder["container"] for holder in node.holders()) for node in self.nodes]
            return running == self.replicas and leased == [
                sorted(n.run("docker ps -q --no-trunc").split()) for n in self.nodes
            ]

        wait_for(has_converged, "every service to converge, with one lease to a container", seconds=300)
        self.check()
        self.swarm.clear()
        assert [node.holders() for node in self.nodes] == [[], [], []]


def soak(seconds, seed):
    with hosts(**CARDS) as nodes:
        day = Day(nodes, seed)
        happened = day.live(seconds)
        day.settle()
        return happened + Counter(f"logged as {event['event']}" for node in nodes for event in node.events())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    if reason := supplies.missing():
        sys.exit(reason)
    for what, times in sorted(soak(**vars(parser.parse_args())).items()):
        print(f"{times:6}  {what.replace('_', ' ')}")
    print("No exclusive GPU was shared, every service converged, and no lease is left.")
