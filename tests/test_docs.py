"""The manual says what the code does."""

import json
import re

import click
import pytest

from swarmhook.base import limits
from swarmhook.cli.main import main
from swarmhook.configure import engine_labels
from swarmhook.doctor.checks import CHECKS
from swarmhook.node import choices
from swarmhook.nvidia.kinds import model_kind
from swarmhook.swarm.explain import REASONS

from .jobs.cluster import Cluster
from .support import api
from .support.machine import REPOSITORY
from .support.stacks import count_of

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def section(page, title):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", text, re.M | re.S)[1]


def rows(text):
    """The cells of each table row, below the headings."""
    lines = re.findall(r"^\| (.*) \|\n(?!\|---)", text, re.M)
    return [line.split(" | ") for line in lines]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def commands(group=main, name="swarmhook"):
    for word in group.list_commands(None):
        command = group.get_command(None, word)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} {word}")
        else:
            yield pytest.param(f"{name} {word}", command, id=f"{name} {word}")


@pytest.mark.parametrize(("name", "command"), [each for each in commands() if " job " not in each.id])
def test_each_command_has_its_flags_and_no_others(name, command):
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}
    own = {code.split()[0] for code in code_in(section("commands.md", name)) if code.startswith("--")}
    for flag, where, _ in rows(section("commands.md", "Commands")):
        if where == "every command" or name.removeprefix("swarmhook ") in code_in(where):
            own.add(code_in(flag)[0].split()[0])
    assert own == flags


def test_the_page_on_jobs_has_each_of_their_commands_and_options():
    page = (REPOSITORY / "docs/jobs.md").read_text()
    options = {code.split()[0] for row in rows(section("jobs.md", "Options")) for code in code_in(row[0])}
    jobs = main.get_command(None, "job").commands

    assert [name for name in jobs if f"job {name}" not in page] == []
    flags = {max(option.opts, key=len) for option in jobs["run"].params}
    assert options == {flag for flag in flags if flag[0] == "-"} - {"--debug"}


def test_each_setting_is_described():
    keys = [code_in(row[0])[0] for row in rows(section("settings.md", "[swarmhook]"))]
    assert sorted(keys) == sorted(choices.OUR_KEYS)


def test_each_check_is_described():
    checks = [name for row in rows(section("commands.md", "swarmhook doctor")) for name in code_in(row[0])]
    assert checks == [*CHECKS, "probe", "cuda"]


def test_the_kinds_and_labels_are_the_real_ones(node):
    assert all(f"`{model_kind(name)}`" == kind for name, kind in rows(section("settings.md", "Kinds")))
    described = section("settings.md", "Labels")
    assert ", ".join(map(str, engine_labels.MEMORY_STEPS_GB)) in described
    assert {code_in(row[0])[0] for row in rows(described)} <= {label.split("=")[0] for label in node.daemon["labels"]}


def test_the_limits_are_the_real_ones():
    units = {"MiB": limits.MIB, "KiB": limits.KIB}
    amounts = (row[1].replace(",", "").split() for row in rows(section("guarantees.md", "Limits")))
    actual = [value for name, value in vars(limits).items() if name.isupper() and name not in ("KIB", "MIB")]
    assert [int(number) * units.get(unit, 1) for number, unit in amounts] == actual


def test_each_guarantee_names_tests_that_exist():
    tests = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    named = [code_in(proofs) for _, proofs in rows(section("guarantees.md", "Guaranteed"))]
    assert named and all(named)
    assert [name for names in named for name in names if f"def {name}(" not in tests] == []


def test_each_metric_is_described(node):
    described = {name for row in rows(section("monitoring.md", "Metrics")) for name in code_in(row[0])}
    rules_and_panels = [REPOSITORY / "config/prometheus/alerts.yml", REPOSITORY / "config/grafana/dashboard.json"]
    used = {name for path in rules_and_panels for name in re.findall(r"swarmhook_(\w+)", path.read_text())}
    node.configure("--share", "6GB")
    holder = node.create("DOCKER_RESOURCE_GPU_T4=1")
    node.set_facts("0 busy 1")
    with api.serve(node.folder / "docker.sock", nodes=[api.node("a", {"gpu_t4": 1})]):
        node.cli("monitor", "--once", "--kernel-log", "/dev/null")
        printed = set(re.findall(r"^swarmhook_(\w+)", node.cli("metrics").stdout, re.M))

    assert holder.status == 0
    assert used <= described
    assert printed == described


def test_the_quoted_messages_exist():
    source = "".join(
        path.read_text() for path in (REPOSITORY / "swarmhook").rglob("*") if path.suffix in (".py", ".sh")
    )
    messages = [code_in(row[0])[0] for row in rows(section("troubleshooting.md", "From swarmhook"))]
    assert messages and [message for message in messages if message not in source] == []


def fields_in(value):
    """Every key, except in tables whose keys are the user's own names."""
    if isinstance(value, list):
        return {field for item in value for field in fields_in(item)}
    if not isinstance(value, dict) or any(re.search("gpu_[tl]4", key.lower()) for key in value):
        return set()
    return set(value) | fields_in(list(value.values()))


def test_each_json_field_is_described(node):
    for _ in range(2):
        node.create(f"DOCKER_RESOURCE_GPU_T4={node.cards[0].uuid}")
    service = api.service("s", {"gpu_t4": 1})
    tasks = [*(api.task(service, slot, "a", {"gpu_t4": "GPU-1"}) for slot in (1, 2)), api.task(service, 3)]
    arguments = {
        "configure": ["--share", "2", "--dry-run"],
        "doctor": [],
        "status": [],
        "explain": ["s"],
        "usage": [],
        "resolve": [node.bundle("DOCKER_RESOURCE_GPU_L4=1")],
        "stack check": ["-"],
        "slurm gres": [],
        "job ls": [],
        "job show": ["j"],
    }
    queued = Cluster()
    queued.submit("j")
    cluster = {
        "nodes": [api.node("a", {"gpu_t4": "GPU-1"})],
        "services": [service, queued.services["j"]],
        "services/j": queued.services["j"],
        "tasks": tasks,
    }
    node.set_facts("0 process 1 100")
    source = "".join(path.read_text() for path in (REPOSITORY / "swarmhook/cli").glob("*.py"))
    with api.serve(node.folder / "docker.sock", **cluster):
        node.cli("monitor", "--once", "--kernel-log", "/dev/null")
        for command, more in arguments.items():
            report = json.loads(node.cli(*command.split(), *more, "--json", input=count_of(0)).stdout)
            text = section("json.md", command) + (section("json.md", "job ls") if command == "job show" else "")
            names = (code for code in code_in(text) if re.fullmatch(r"\w[\w.[\]]*", code))
            described = {word for name in names for word in re.findall(r"\w+", name)}
            assert fields_in(report) <= described, command
            # Some fields appear only with a flag or in a state that this node is not in.
            assert [field for field in described - fields_in(report) if f'"{field}"' not in source] == [], command
    assert sorted(re.findall(r'`"([\w-]+)"`', section("json.md", "explain"))) == sorted(REASONS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
