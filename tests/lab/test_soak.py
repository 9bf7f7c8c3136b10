from .conftest import require
from .soak import soak


def test_a_short_day_in_production():
    require()
    happened = soak(seconds=45, seed=1)
    assert all(happened[event] for event in ("kill_a_daemon", "restart_the_manager", "break_the_settings", "scale"))
