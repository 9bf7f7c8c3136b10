import fcntl
from contextlib import ExitStack
from pathlib import Path

import pytest

from ..support import skips
from ..support.cache import cached
from . import packages, supplies
from .swarm import Swarm, hosts

# Started first, in this order, so that no worker begins a long file when the others are nearly done.
LONGEST = ("test_fleet", "test_lost_work", "test_soak", "test_lasting_jobs", "test_upgrade", "test_packages")


def _is_in_the_lab(item):
    return Path(__file__).parent in item.path.parents


def _turn(item):
    if not _is_in_the_lab(item):
        return len(LONGEST) + 2
    if item.get_closest_marker("overlay"):
        return len(LONGEST) + 1
    return LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST)


def pytest_collection_modifyitems(items):
    for item in filter(_is_in_the_lab, items):
        item.add_marker(pytest.mark.lab)
    items.sort(key=_turn)


def require(*programs):
    if reason := supplies.missing(*programs):
        pytest.skip(reason)


class Lab(ExitStack):
    def __init__(self, engine=supplies.CURRENT):
        super().__init__()
        self._engine = engine

    def bare(self, cgroup_v1=False, **cards_by_name):
        require()
        if cgroup_v1 and not supplies.has_cgroup_v1():
            pytest.skip(f"{skips.CANNOT_BE_HAD}: a cgroup v1 node needs a machine that was booted with cgroup v1")
        return self.enter_context(hosts(cgroup_v1, self._engine, **cards_by_name))

    def nodes(self, configure="", cgroup_v1=False, **cards_by_name):
        """With swarmhook and the stand-in toolkit installed, and configured unless that is None."""
        nodes = self.bare(cgroup_v1, **cards_by_name)
        for node in nodes:
            node.install_swarmhook()
            node.install_toolkit()
            if configure is not None and node.cards:
                node.run(f"swarmhook configure {configure}")
        return nodes

    def swarm(self, configure="", managers=1, cgroup_v1=False, **cards_by_name):
        return Swarm(self.nodes(configure, cgroup_v1, **cards_by_name), managers)


@pytest.fixture(scope="session", autouse=True)
def nodes_see_temporary_folders(tmp_path_factory):
    supplies.VISIBLE.add(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module", autouse=True)
def overlay_networks_run_alone(request):
    """An overlay network makes VXLAN devices in the machine's kernel, so no other lab node runs meanwhile."""
    with (cached("turns", lambda _folder: None) / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("overlay") else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def deb():
    """The Debian package of this checkout."""
    require("dpkg-deb", "make")
    return packages.of_the_checkout()


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def swarm(module_swarm):
    """The module's own swarm, put back as it was after each test."""
    saved = "/etc/nvidia-container-runtime /etc/docker /run/cdi /etc/simulated-gpus* /usr/local/libexec/swarmhook"
    saved += " /var/lib/swarmhook/offer.json /run/swarmhook/offer.json"
    for node in module_swarm.nodes:
        node.run(f"tar -cPf /run/saved.tar --ignore-failed-read {saved}")
    yield module_swarm
    module_swarm.clear()
    for node in module_swarm.nodes:
        node.run(f"rm -rf {saved} /var/log/swarmhook /run/*.calls /run/swarmhook/snapshot; tar -xPf /run/saved.tar")
