"""`make bench`. docs/performance.md gives the method."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

from ..lab import supplies
from ..lab.swarm import hosts
from ..support import gpus
from ..support.machine import REPOSITORY
from . import bench, bench_jobs, bench_monitor, bench_reports, bench_usage

PARTS = ("create", "growth", "cluster", "news", "jobs", "monitor", "usage")


def create_figures_on_a_lab_node(peer):
    """Most of the peer's time goes into searching the system's libraries, so the driver has to be among them."""
    if reason := supplies.missing():
        sys.exit(f"--nvidia-runtime runs on the lab, and {reason}")
    supplies.VISIBLE.add(Path(peer).parent)
    with hosts(bench=bench.CARDS) as (node,):
        command = [sys.executable, "-m", __spec__.name, "--on-lab-node", "--nvidia-runtime", peer, "create"]
        done = node.attempt(f"ldconfig; cd {shlex.quote(str(REPOSITORY))} && {shlex.join(command)}", seconds=1800)
    print(done.stdout + done.stderr, end="")
    return [done.returncode == 0]


def figures(part, folder, arguments):
    """Whether each target of this part was met."""
    peer = arguments.nvidia_runtime
    if part == "create" and peer and not arguments.on_lab_node:
        return create_figures_on_a_lab_node(peer)
    if part == "create":
        return [*bench.runtime_figures(folder, peer), *bench.topology_figures()]
    if part == "growth":
        return [*bench.growth_figures(folder)]
    if part == "cluster":
        return [*bench.cluster_figures(folder), *bench_reports.growth_figures(folder), *bench_reports.lab_figures()]
    if part == "news":
        return [*bench_reports.news_figures()]
    if part == "jobs":
        return [*bench_jobs.decision_figures(), *bench_jobs.lab_figures()]
    if part == "monitor":
        return [*bench_monitor.monitor_figures(folder)]
    return [*bench_usage.usage_figures(folder)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--nvidia-runtime", type=os.path.abspath, metavar="PATH")
    parser.add_argument("--on-lab-node", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not gpus.nvml_folder():
        sys.exit("the benchmark needs a C compiler for the stand-in NVML")
    if not arguments.on_lab_node:
        print(f"Python {sys.version.split()[0]}, {os.cpu_count()} processors")
    met = []
    # Bundles and leases live on a tmpfs on a real node too.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if _runs_programs("/dev/shm") else None) as name:
        for part in arguments.parts or PARTS:
            met += figures(part, Path(name), arguments)
    sys.exit(0 if all(met) else 1)


def _runs_programs(folder):
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC


if __name__ == "__main__":
    main()
