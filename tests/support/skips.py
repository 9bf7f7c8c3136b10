"""The switch that turns skipped tests into failures."""

import os

VARIABLE = "SWARMHOOK_NO_SKIPS"
# A reason with these words stays a skip, because nothing that could be installed would let the test run.
CANNOT_BE_HAD = "cannot run here"


def is_forbidden(reason):
    return os.environ.get(VARIABLE, "0") not in ("", "0") and CANNOT_BE_HAD not in reason
