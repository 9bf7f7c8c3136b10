import pytest

from swarmhook.base import paths
from swarmhook.cli import resolve


@pytest.fixture
def faulty(machine, monkeypatch):
    monkeypatch.setattr(resolve, "preview", lambda root, bundle: 1 / 0)
    return machine


def test_an_unexpected_failure_is_one_line_that_says_where_its_traceback_is(faulty):
    result = faulty.cli("resolve", "x")
    assert result.exit_code == 1 and result.stderr.count("\n") == 1
    assert "ZeroDivisionError" in result.stderr and str(faulty.path(paths.TRACEBACKS)) in result.stderr
    assert "Traceback" in faulty.read(paths.TRACEBACKS)
    assert faulty.path(paths.TRACEBACKS).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("line", ["--debug resolve x", "resolve x --debug", "stack check --debug /absent"])
def test_debug_shows_the_traceback_wherever_it_is_typed(faulty, line):
    assert "Traceback (most recent call last)" in faulty.cli(*line.split()).stderr
