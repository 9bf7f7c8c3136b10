"""GPU hours through the real monitor, on the real clock."""

import json
import shutil

from swarmhook.base import paths

from ..monitor.conftest import start_monitor as start_monitor
from ..monitor.conftest import until
from ..monitor.conftest import watched as watched

ONE = "DOCKER_RESOURCE_GPU_T4=1"


def rows(watched):
    output = watched.machine.cli("usage", "--json").stdout
    return {row["name"]: row for row in json.loads(output)["rows"]} if output else {}


def start(watched, name):
    bundle = watched.machine.docker_bundle(name, ONE)
    assert watched.machine.create_from(bundle).status == 0
    return bundle


def test_one_pass_counts_and_samples(watched):
    start(watched, "job")
    watched.machine.set_facts("0 busy 70")

    watched.once()

    assert rows(watched)["job"]["mean_utilisation"] == 70
    assert watched.report.cards[0].holders[0].idle_seconds == 0


def test_one_pass_leaves_the_counting_to_a_monitor_that_runs(watched, start_monitor):
    start_monitor()
    until(watched.machine.path(paths.USAGE + "/open.json").exists)

    watched.once()

    gaps = json.loads(watched.machine.cli("usage", "--json").stdout)["gaps"]
    assert [gap["cause"] for gap in gaps] == ["new"]


def test_a_lease_with_no_file_counts_too(watched):
    (start(watched, "older") / "init.pid").write_text("1")
    shutil.rmtree(watched.machine.path(paths.LEASES))

    watched.once()

    assert list(rows(watched)) == ["older"]


def test_no_job_slips_by_while_docker_hangs(watched, start_monitor):
    start_monitor()
    watched.docker.replies["/containers/json"] = None
    start(watched, "first")
    tally = watched.machine.path(paths.USAGE + "/open.json")
    until(lambda: tally.exists() and "first" in tally.read_text())

    bundle = start(watched, "short")
    until(lambda: "short" in tally.read_text())
    shutil.rmtree(bundle)

    until(lambda: "short" not in tally.read_text())
    assert set(rows(watched)) == {"first", "short"}
