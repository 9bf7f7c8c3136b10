"""The examples in config/ that need no lab, and `make demo`."""

import ast
import re

from swarmhook.base import paths
from swarmhook.node import settings

from .support.machine import NVD, REPOSITORY
from .tools import demo

CONFIG = REPOSITORY / "config"


def test_the_demo_ends_with_the_t4s_uuid(capsys):
    demo.main()
    t4 = re.search(r"Tesla T4, (GPU-[\w-]+)", (REPOSITORY / "config/inventories/t4-and-l4.csv").read_text())[1]
    shown = capsys.readouterr().out
    assert '+        "gpu_t4=1"' in shown and shown.endswith(f"\n{NVD}={t4}\n")


def test_the_example_settings_are_the_defaults_and_serve_a_task(node):
    defaults = settings.load(str(node.root)).runtime
    node.write(paths.CONFIG, (REPOSITORY / "config/config.toml").read_text())
    assert settings.load(str(node.root)).runtime == defaults
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [node.cards[2].uuid]


def test_the_mig_inventory_is_advertised_by_profile(machine):
    assert machine.cli("configure", "--gpus-from", REPOSITORY / "config/inventories/mig.txt").exit_code == 0
    assert [entry.partition("=")[0].removeprefix("gpu_a100_40gb") for entry in machine.offered] == [
        "_mig_3g_20gb",
        "_mig_1g_5gb",
        "_mig_1g_5gb",
        "",
    ]


def strings_in(source):
    """The text that code can use, one string a line: neither comments nor docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return "\n".join(value for value in constants if isinstance(value, str))


def uses(strings, example):
    folder = f"config/{example.parts[0]}"
    copies_the_folder = re.search(rf"{re.escape(folder)}(/\*)? ", strings)
    return bool(copies_the_folder) or (folder in strings and example.name in strings)


def test_the_code_of_some_test_uses_each_example():
    tests = [strings_in(path.read_text()) for path in (REPOSITORY / "tests").rglob("*.py")]
    examples = [path.relative_to(CONFIG) for path in CONFIG.rglob("*") if path.is_file()]
    assert [example for example in examples if not any(uses(strings, example) for strings in tests)] == []
