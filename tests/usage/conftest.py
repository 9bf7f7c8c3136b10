import os
import time
from unittest import mock

import pytest

from .support import Bed


@pytest.fixture
def bed(tmp_path):
    """With the monitor on, in a time zone one hour east of UTC, and with no waiting for the disk."""
    bed = Bed(tmp_path)
    with (
        mock.patch.dict(os.environ, TZ="XXX-1"),
        mock.patch("os.fsync"),
        bed.clocks(),
    ):
        time.tzset()
        bed.turn_on()
        yield bed
        bed.kill()
    time.tzset()
