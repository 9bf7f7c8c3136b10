"""The record of what Docker failed to start with, in format 1. Never edit the sample."""

from pathlib import Path

from swarmhook.configure import rejected

SAMPLE = Path(__file__).with_name("rejected-1") / "rejected.json"


def test_it_still_holds_a_value_back(machine):
    machine.write(rejected.PATH, SAMPLE.read_bytes())
    assert "give default-runtime in" in machine.configure(status=1).stderr
