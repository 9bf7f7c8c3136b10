"""The open book on disk, and the lock that lets one process keep it."""

import json
import os

import cattrs

from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

from . import ledger
from .book import Book

FILE = ledger.FOLDER + "/open.json"
FORMAT = 1
SIZE_LIMIT = 256 * limits.MIB
_LOCK = paths.RUN + "/usage.lock"

_converter = cattrs.Converter(omit_if_default=True)


class Damaged(SwarmhookError):
    pass


def load(root: str) -> Book | None:
    path = root + FILE
    data = files.read_if_present(path, SIZE_LIMIT)
    if data is None:
        return None
    try:
        document = json.loads(data)
        if document["format"] > FORMAT:
            raise ledger.too_new(path, document["format"])
        return _converter.structure(document, Book)
    except (ValueError, TypeError, KeyError, RecursionError, cattrs.BaseValidationError) as error:
        raise Damaged(f"{path} is damaged", "restart swarmhook-monitor, which begins it afresh") from error


def save(root: str, book: Book) -> None:
    ledger.make_folder(root)
    data = json.dumps({"format": FORMAT, **_converter.unstructure(book)}, separators=(",", ":"))
    files.replace(root + FILE, data.encode(), mode=0o600, durable=True)


def lock(root: str, seconds: float) -> files.Lock:
    return files.Lock(root + _LOCK, seconds)


def is_being_kept(root: str) -> bool:
    if not os.path.exists(root + _LOCK):
        return False
    try:
        with lock(root, 0):
            return False
    except SwarmhookError:
        return True
