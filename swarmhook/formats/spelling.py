"""What a misspelt name was meant to be."""

import difflib
from collections.abc import Iterable

_LOOSELY_ALIKE = 0.4  # low enough to lead from `gpu` to `gpu_rtx3080`


def nearest(name: str, candidates: Iterable[str], *, alike: float = _LOOSELY_ALIKE) -> str:
    """The likeliest meaning of a misspelt name, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates if candidate != name}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, alike)
    return by_lower_case[close[0]] if close else ""
