"""An inventory from saved `nvidia-smi` output: its `-L` listing, or a CSV query."""

import csv
import re
from dataclasses import replace

from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError, quoted

from .gpus import Gpu, Inventory

_FIX = "save the output of 'nvidia-smi -L' or 'nvidia-smi --query-gpu=index,name,uuid,memory.total --format=csv'"
_LONGEST_LINE = 4096
_CARD = re.compile(r"GPU (\d{1,4}) ?: ?(.+?) ?\( ?UUID ?: ?(\S+?) ?\)", re.I | re.A)
_SLICE = re.compile(r"MIG (\S+) Device (\d{1,4}) ?: ?\( ?UUID ?: ?(\S+?) ?\)", re.I | re.A)
_UUID = re.compile(r"(GPU-|MIG-|MIG-GPU-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:/\d+/\d+)?)", re.I | re.A)
_MEMORY = re.compile(r"(\d{1,9})(?:\.0+)? ?(?:MiB)?", re.I | re.A)
_UNKNOWN = ("", "n/a", "na", "[n/a]", "[not supported]", "[insufficient permissions]")
_COLUMNS = {"gpu_name": "name", "gpu_uuid": "uuid", "driver_version": "driver", "memory_total": "memory"}

_Line = tuple[str, str]  # where it is, and what it says


def parse(text: str, name: str) -> Inventory:
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise SwarmhookError(f"{name} line {number} is not a line from nvidia-smi", _FIX)
        if line.strip(" \t,;\xa0") and not line.lstrip().startswith(("#", "$ ", "sep=")):
            lines.append((f"{name} line {number}", line))
    if not lines:
        raise SwarmhookError(f"{name} lists no GPU", _FIX)
    inventory = _listing(lines) if re.search(r"\(\s{0,9}UUID", text, re.I) else _table(lines)
    if not inventory.gpus:
        raise SwarmhookError(f"{name} lists no GPU", _FIX)
    for values in ([gpu.uuid for gpu in inventory.gpus], [gpu.index for gpu in inventory.gpus]):
        seen: set[str] = set()
        for value in values:
            if value in seen:
                raise SwarmhookError(f"{name} lists GPU {value} twice", "give the output of one run on one node")
            seen.add(value)
    return inventory


def _uuid(value: str, where: str) -> str:
    found = _UUID.fullmatch(value)
    if not found:
        raise SwarmhookError(f"{where}: {quoted(value)} is not a full GPU UUID", _FIX)
    return (found[1] or "").upper() + found[2].lower()


def _listing(lines: list[_Line]) -> Inventory:
    gpus: list[Gpu] = []
    last_card = -1
    for where, raw in lines:
        line = " ".join(raw.split())
        if found := _CARD.fullmatch(line):
            last_card = len(gpus)
            gpus.append(Gpu(_uuid(found[3], where), found[2], str(int(found[1]))))
        elif (found := _SLICE.fullmatch(line)) and gpus:
            card = gpus[last_card] = replace(gpus[last_card], mig_mode=True)
            index = f"{card.index}:{int(found[2])}"
            gpus.append(Gpu(_uuid(found[3], where), f"{card.name} MIG {found[1].lower()}", index, parent=card.uuid))
        else:
            raise SwarmhookError(f"{where}: {quoted(line)} is not a GPU", _FIX)
    return Inventory(gpus)


def _table(lines: list[_Line]) -> Inventory:
    delimiter = max(",;\t|", key=lines[-1][1].count)
    columns: list[str] = []
    gpus: list[Gpu] = []
    driver = ""
    for where, line in lines:
        row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
        cells = [" ".join(cell.split()) for cell in row]
        titles = ["_".join(re.findall(r"[a-z]+", re.sub(r"[\[(].*", "", cell.lower()))) for cell in cells]
        if "uuid" in titles or "gpu_uuid" in titles:
            columns = [_COLUMNS.get(title, title) for title in titles]
            continue
        if columns and any(cells[len(columns) :]):
            raise SwarmhookError(f"{where} has {len(cells)} values under {len(columns)} titles", _FIX)
        record = dict(zip(columns, cells, strict=False)) if columns else _guess_columns(cells)
        if not record.get("uuid") or not record.get("name"):
            raise SwarmhookError(f"{where}: {quoted(line)} lacks a GPU's name or UUID", _FIX)
        if record.get("mig_mode_current", "").lower() == "enabled":
            raise SwarmhookError(f"{where}: this card is in MIG mode", "use 'nvidia-smi -L', which lists its slices")
        index = ids.whole_number(record.get("index") or str(len(gpus)))
        if index is None:
            raise SwarmhookError(f"{where}: {quoted(record['index'])} is not an index", _FIX)
        memory = _memory(record.get("memory", ""), where)
        gpus.append(Gpu(_uuid(record["uuid"], where), record["name"], str(index), memory))
        driver = record.get("driver", "")
    return Inventory(gpus, driver if re.fullmatch(r"[0-9.]+", driver) else "")


def _guess_columns(cells: list[str]) -> dict[str, str]:
    """`--format=csv,noheader` leaves only the values' shapes to go by."""
    record: dict[str, str] = {}
    for cell in cells:
        number = ids.whole_number(cell)
        if _UUID.fullmatch(cell) or ids.looks_like_gpu(cell):
            record.setdefault("uuid", cell)
        elif number is not None and number < 256:
            record.setdefault("index", cell)
        elif _MEMORY.fullmatch(cell):
            record.setdefault("memory", cell)
        elif re.fullmatch(r"\d{3}(\.\d+)+", cell):
            record.setdefault("driver", cell)
        elif cell[:1].isalpha() and cell.lower() not in _UNKNOWN:
            record.setdefault("name", cell)
    return record


def _memory(value: str, where: str) -> int | None:
    if value.lower() in _UNKNOWN:
        return None
    found = _MEMORY.fullmatch(value)
    if not found:
        raise SwarmhookError(f"{where}: {quoted(value)} is not an amount of memory", "write it as in '15360 MiB'")
    return int(found[1]) or None
