"""JSON through the standard library's C parser, without the 10 ms that `import json` spends on `re`.

`_json` is private, so any surprise falls back to `json`, which also words the errors.
"""

from __future__ import annotations

from . import limits
from .errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def reject_constant(name: str) -> float:
    raise ValueError(f"{name} is not a JSON value")


class _ScannerOptions:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_float = float
    parse_int = int
    parse_constant = staticmethod(reject_constant)


def _make_scanner() -> Any:
    try:
        import _json

        return _json.make_scanner(_ScannerOptions)  # type: ignore[arg-type]
    except Exception:
        return None


# Made once, since a start on a busy node reads hundreds of leases.
_scanner = _make_scanner()


def loads(data: bytes) -> Any:
    """Raises ValueError or RecursionError."""
    text = data.removeprefix(b"\xef\xbb\xbf").decode()
    try:
        stripped = text.strip(" \t\r\n")
        value, end = _scanner(stripped, 0)
        if end == len(stripped):
            return value
    except Exception:
        pass
    import json

    return json.loads(text, parse_constant=reject_constant)


def dumps(value: object) -> bytes:
    try:
        import _json

        encode = _json.make_encoder(None, repr, _json.encode_basestring, None, ":", ",", False, False, False)
        text = "".join(encode(value, 0))
    except Exception:
        import json

        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    # A lone surrogate has no UTF-8 form, and its Python escape is also its JSON escape.
    return text.encode(errors="backslashreplace")


def parse_object(data: bytes, name: str, fix: str) -> dict[str, Any]:
    """Someone else's JSON object, within the nesting limit."""
    try:
        value = loads(data)
    except RecursionError:
        raise limits.too_deep(name) from None
    except ValueError as error:
        raise SwarmhookError(f"{name} is not valid JSON ({error})", fix) from None
    if not isinstance(value, dict):
        raise SwarmhookError(f"{name} is not a JSON object", fix)
    limits.check_nesting(value, name)
    return value
