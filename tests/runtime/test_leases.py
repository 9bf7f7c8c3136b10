import json
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from swarmhook.base import events, files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.runtime import snapshot
from swarmhook.runtime.container import Container
from swarmhook.runtime.leases import LeaseBook
from swarmhook.runtime.requests import Request

from ..support import gpus
from ..support.tables import allocate, device, pool

POOLS = {"WHOLE": ["a", "b", "c"], "SHARED": ["c::0", "d::0", "c::1", "d::1"]}
NAMES = st.sampled_from("pqrst")


def clash(one, other):
    return one == other or one == other.partition("::")[0] or other == one.partition("::")[0]


class LeaseBookModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = tempfile.mkdtemp()
        self.book = LeaseBook(self.root)
        self.held = {}

    def teardown(self):
        shutil.rmtree(self.root)

    def is_free(self, unit):
        return not any(clash(unit, other) for units in self.held.values() for other in units)

    @rule(name=NAMES, kind=st.sampled_from(list(POOLS)), by_count=st.booleans(), data=st.data())
    def start(self, name, kind, by_count, data):
        self.stop(name)
        bundle, offered = f"{self.root}/{name}", POOLS[kind]
        os.mkdir(bundle)
        named = data.draw(st.lists(st.sampled_from(offered), min_size=1, max_size=2, unique=True))
        request = Request(kind, [], len(named)) if by_count else Request(kind, named)
        free = [unit for unit in offered if self.is_free(unit)]
        with self.book.lock():
            holdings = self.book.holdings_of_others(Container(self.root, name, bundle, {}), snapshot.empty())
            units = allocate([request], {kind: pool(POOLS[kind])}, map(device, "abcd"), holdings)
            if units is None:
                assert len(free) < len(named)
                self.stop(name)
                return
            self.book.take(bundle, name, units)
        assert len(units) == len(named) and set(units) <= set(free)
        assert set(request.units) & set(free) <= set(units)
        self.held[name] = units

    @rule(name=NAMES)
    def stop(self, name):
        shutil.rmtree(f"{self.root}/{name}", ignore_errors=True)
        self.held.pop(name, None)

    @rule(name=st.sampled_from(["0-0.json", "0-0.json.77.new"]), junk=st.binary(max_size=20))
    def litter(self, name, junk):
        files.make_folder(self.root + paths.LEASES)
        Path(self.root + paths.LEASES, name).write_bytes(junk)

    @invariant()
    def the_book_is_the_model(self):
        assert {lease["container"]: lease["units"] for lease in self.book.live()} == self.held

    @invariant()
    def nothing_has_two_holders(self):
        assert not any(clash(x, y) for one, other in combinations(self.held.values(), 2) for x in one for y in other)


TestLeaseBook = LeaseBookModel.TestCase
TestLeaseBook.settings = settings(max_examples=60, stateful_step_count=30)


def test_two_hundred_creates_racing_for_eight_gpus(driver):
    driver.plug([gpus.t4(minor) for minor in range(8)])
    driver.configure()
    asks = ["1", driver.cards[0].uuid] * 100
    with ThreadPoolExecutor(min(4 * os.cpu_count(), 32)) as pool:
        outcomes = list(pool.map(driver.create_from, [driver.bundle(f"DOCKER_RESOURCE_GPU_T4={ask}") for ask in asks]))
    winners = [outcome.visible[0] for outcome in outcomes if outcome.status == 0]
    assert sorted(winners) == sorted(card.uuid for card in driver.cards)
    assert all("held by container" in outcome.refusal for outcome in outcomes if outcome.status)


@pytest.mark.parametrize("junk", [b"", b"[]", b'{"units": 7}', b"\xff" * 9, b"[" * 9999])
def test_a_corrupt_lease_blocks_no_one(node, junk):
    first = node.create("DOCKER_RESOURCE_GPU_L4=1")
    (lease,) = node.path(paths.LEASES).iterdir()
    lease.write_bytes(junk)
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == first.visible
    assert "corrupt lease" in node.read(paths.EVENTS)


def test_a_lease_with_a_pid_ends_with_the_process(tmp_path):
    book = LeaseBook(str(tmp_path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        book.take(str(tmp_path), "c", ["a"], process.pid)
        assert len(book.live()) == 1
    assert book.live() == []


def test_waiting_for_a_stuck_lock_ends(tmp_path):
    with (
        files.Lock(f"{tmp_path}/x", 1),
        pytest.raises(SwarmhookError, match="has held"),
        files.Lock(f"{tmp_path}/x", 0.05),
    ):
        pass


def test_the_log_stays_within_two_files(tmp_path):
    for number in range(2000):
        events.record(str(tmp_path), "refused", "c", f"{number} {'x' * 1000}\n")
    sizes = [path.stat().st_size for path in Path(f"{tmp_path}{paths.EVENTS}").parent.iterdir()]
    assert len(sizes) == 2 and max(sizes) < events.FILE_LIMIT + 4096
    assert events.recent(str(tmp_path), 1)[0]["message"] == f"1999 {'x' * 1000}\\n"


def test_a_lease_on_many_units_is_read_whole(tmp_path):
    units = [f"{gpus.t4(0).uuid}::{slot}" for slot in range(256)]
    LeaseBook(str(tmp_path)).take(str(tmp_path), "c", units)
    assert [lease["units"] for lease in LeaseBook(str(tmp_path)).live()] == [units]


def lease_file(tmp_path, **changes):
    book = LeaseBook(str(tmp_path))
    book.take(str(tmp_path), "c", ["a"])
    (path,) = Path(f"{tmp_path}{paths.LEASES}").iterdir()
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return book, path


def test_a_lease_says_who_holds_what_since_when(tmp_path):
    before = int(time.time())
    (lease,) = lease_file(tmp_path)[0].live()
    assert before <= lease.pop("since") <= time.time()
    place = {"bundle": str(tmp_path), "inode": tmp_path.stat().st_ino, "process": []}
    assert lease == {"format": 1, "container": "c", "units": ["a"], "memory_mib": 0, **place}


@pytest.mark.parametrize(
    ("changes", "is_corrupt"),
    [({"inode": 1}, False), ({"bundle": "\0"}, False), ({"process": [1, -1]}, False), ({"units": [7]}, True)],
)
def test_only_a_sweep_deletes_a_dead_lease_and_only_a_corrupt_one_is_logged(tmp_path, changes, is_corrupt):
    book, path = lease_file(tmp_path, **changes)
    assert book.live() == [] and path.exists()
    assert book.live(sweep=True) == [] and not path.exists()
    logged = [(event["event"], event["container"], event["message"]) for event in events.recent(str(tmp_path), 5)]
    assert logged == ([("warning", "", f"dropped the corrupt lease {path}")] if is_corrupt else [])


@pytest.mark.parametrize(("since", "shown"), [(-1, 0), (253_402_300_799, 253_402_300_799), (253_402_300_800, 0)])
def test_a_lease_from_an_impossible_time_still_holds(tmp_path, since, shown):
    (lease,) = lease_file(tmp_path, since=since)[0].live()
    assert (lease["units"], lease["since"]) == (["a"], shown)


def test_a_lease_from_before_sizes_promises_no_memory(tmp_path):
    book, path = lease_file(tmp_path)
    path.write_text(path.read_text().replace(', "memory_mib": 0', ""))
    assert "memory_mib" not in path.read_text() and [lease["memory_mib"] for lease in book.live()] == [0]


def test_neither_an_unfinished_lease_nor_a_pipe_counts(tmp_path):
    book, path = lease_file(tmp_path)
    path.rename(f"{path}.7.new")
    os.mkfifo(path)
    assert book.live() == []


def test_the_book_takes_the_lock_that_the_first_release_takes(tmp_path):
    with LeaseBook(str(tmp_path)).lock(), pytest.raises(SwarmhookError, match="another swarmhook process"):
        files.Lock(f"{tmp_path}/run/swarmhook/leases.lock", 0).__enter__()


def test_a_lease_whose_bundle_may_not_be_looked_at_counts(tmp_path, monkeypatch):
    book, _ = lease_file(tmp_path)

    def refuse(path):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", refuse)
        assert len(book.live()) == 1


def test_a_process_is_known_by_when_it_started(tmp_path):
    program = shutil.copy(shutil.which("cat"), tmp_path / "a) b")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        LeaseBook(str(tmp_path)).take(str(tmp_path), "c", ["a"], process.pid)
        ((pid, ticks),) = (lease["process"] for lease in LeaseBook(str(tmp_path)).live())
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    assert pid == process.pid and ticks > 0 and -1 < age < 120


def test_release_gives_a_lease_back_even_after_its_bundle(tmp_path):
    book, _ = lease_file(tmp_path)
    book.release(f"{tmp_path}/gone")
    assert len(book.live()) == 1
    book.release(str(tmp_path))
    assert book.live() == []


@pytest.mark.parametrize("read_only", [False, True])
def test_the_book_counts_others_with_or_without_a_lease_and_never_its_own_container(tmp_path, read_only):
    facts = snapshot.empty()
    facts.update(cards={card: device(card) for card in "abc"}, pools={"X": pool("abc")}, gpu_variables=["X"])
    bundles = tmp_path / "bundles"
    for name, env in (("own", "X=a"), ("unleased", "X=b"), ("leased", "X=a"), ("plain", "Y=1"), ("ended", "X=a")):
        (bundles / name).mkdir(parents=True)
        (bundles / name / "config.json").write_text(json.dumps({"process": {"env": [env]}}))
        (bundles / name / "init.pid").write_text("1")
    for name, unit in (("own", "a"), ("leased", "c"), ("ended", "a")):
        LeaseBook(str(tmp_path)).take(f"{bundles}/{name}", name, [unit])
    shutil.rmtree(bundles / "ended")

    def state():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    before = state()
    book = LeaseBook(str(tmp_path), read_only=read_only)
    own = Container(str(tmp_path), "own", f"{bundles}/own", {})
    for _ in range(2):
        with book.lock():
            holdings = book.holdings_of_others(own, facts)
        assert [holdings.blockers(card) for card in "abc"] == [[], ["unleased"], ["leased"]]
    book.take(own.bundle, "own", ["a"], memory_mib=7)
    if read_only:
        assert state() == before
        return
    assert sorted((lease["container"], lease["memory_mib"]) for lease in book.live()) == [
        ("leased", 0),
        ("own", 7),
        ("unleased", 0),
    ]
    assert len(list(Path(f"{tmp_path}{paths.LEASES}").iterdir())) == 3

    # A container that was seen to have no GPU is not read again, until other variables count as reservations.
    (bundles / "plain/config.json").write_text(json.dumps({"process": {"env": ["X=a"]}}))
    (bundles / "later").mkdir()
    (bundles / "later/init.pid").write_text("1")
    assert [book.holdings_of_others(own, facts).blockers("a") for _ in range(2)] == [[], []]
    facts["gpu_variables"] = ["X", "Z"]
    assert book.holdings_of_others(own, facts).blockers("a") == ["plain"]
