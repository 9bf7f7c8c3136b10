"""An inventory from saved `nvidia-smi` output: its `-L` listing, a CSV query, or the XML of `-q -x`."""

import csv
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted

from .gpus import Gpu, Inventory

QUERY = "nvidia-smi --query-gpu=index,name,uuid,memory.total,mig.mode.current --format=csv"
LONGEST_LINE = 64 * 1024  # the header of a query for every field has about 10,000 characters

_FIX = f"save the output of '{QUERY}', or with MIG that of 'nvidia-smi -L'"
_LIST_SLICES = "save the output of 'nvidia-smi -L', which alone gives the UUIDs of its slices"
_LONGEST_LISTED_GPU = 4096
_CARD = re.compile(r"GPU (?P<index>\d{1,4}) ?: ?(?P<name>.+?) ?\( ?UUID ?: ?(?P<uuid>\S+?) ?\)", re.I | re.A)
_SLICE = re.compile(
    r"MIG (?:(?P<profile>\S+) )?Device (?P<index>\d{1,4}) ?: ?\( ?UUID ?: ?(?P<uuid>\S+?) ?\)", re.I | re.A
)
_UUID = re.compile(r"(GPU-|MIG-|MIG-GPU-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:/\d+/\d+)?)", re.I | re.A)
_MEMORY = re.compile(r"(\d{1,9})(?:\.0+)? ?(?:MiB)?", re.I | re.A)
# A copy from a terminal has the command above the output, and perhaps the next prompt below it.
_PROMPT = re.compile(r"(\(\S+\) )?(\[\S+@\S+ [^]]*\]|\S+@[^\s:]+:\S*|PS \S+)[$#>]( |$)|(sudo )?nvidia-smi(\.exe)? -")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_UNKNOWN = re.compile(r"|n/?a|\[[a-z/ ]*\]", re.I)
_SWITCH_WORDS = ("enabled", "disabled", "default", "active", "not active")
_SUPPORTS_MIG = re.compile(r"\b(A30|[AH][18]00|G?H200?|G?B[123]00)\b|RTX PRO [56]000", re.I)
_COLUMNS = {
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "driver_version": "driver",
    "memory_total": "memory",
    "memory_reserved": "reserved",
    "mig_mode_current": "mig",
}


class _Line(NamedTuple):
    where: str
    text: str


def parse(text: str, name: str) -> Inventory:
    if "<nvidia_smi_log" in text:
        inventory = _xml_report(text, name)
    elif re.search(r"^\| NVIDIA-SMI \d|^=+NVSMI LOG=", text, re.M):
        raise SwarmhookError(f"{name} holds nvidia-smi's report for people, which swarmhook does not read", _FIX)
    elif re.search(r"\(\s{0,9}UUID", text, re.I):
        inventory = _listing(_lines(text, name))
    else:
        inventory = _table(_lines(text, name))

    if not inventory.gpus:
        raise SwarmhookError(f"{name} lists no GPU", _FIX)
    times_named = Counter([gpu.uuid for gpu in inventory.gpus] + [gpu.index for gpu in inventory.gpus])
    repeated = [value for value, times in times_named.items() if times > 1]
    if repeated:
        raise SwarmhookError(f"{name} lists GPU {repeated[0]} twice", "give the output of one run on one node")
    return inventory


def _lines(text: str, name: str) -> list[_Line]:
    """Without blank lines, comments, prompts and colours."""
    lines = []
    for number, line in enumerate(_COLOUR.sub("", text).splitlines(), 1):
        where = f"{name} line {number}"
        if len(line) > LONGEST_LINE:
            raise SwarmhookError(f"{where} is longer than the limit of {LONGEST_LINE} characters", _FIX)
        if "\0" in line:
            raise SwarmhookError(f"{where} is not text", _FIX)
        is_blank = not line.strip(" \t,;\xa0")
        is_remark = line.lstrip().startswith(("#", "$ ", "sep=", "```")) or _PROMPT.match(line[:200].strip())
        if not is_blank and not is_remark:
            lines.append(_Line(where, line))
    return lines


def _listing(lines: list[_Line]) -> Inventory:
    gpus: list[Gpu] = []
    last_card = -1
    for where, raw in lines:
        line = " ".join(raw.split())[:_LONGEST_LISTED_GPU]
        if found := _CARD.fullmatch(line):
            last_card = len(gpus)
            gpus.append(Gpu(_uuid(found["uuid"], where), found["name"], str(int(found["index"]))))
        elif (found := _SLICE.fullmatch(line)) and gpus:
            gpus[last_card] = replace(gpus[last_card], mig_mode=True)
            gpus.append(_listed_slice(found, gpus[last_card], where))
        else:
            raise SwarmhookError(f"{where}: {quoted(line)} is not a GPU", _FIX)
    return Inventory(gpus)


def _listed_slice(found: re.Match[str], card: Gpu, where: str) -> Gpu:
    number = int(found["index"])
    if not found["profile"]:
        raise SwarmhookError(
            f"{where}: the profile of MIG device {number} is missing, as early drivers left it out",
            f"write it in, as in 'MIG 1g.5gb Device {number}', or run configure on the node without --gpus-from",
        )
    name = f"{card.name} MIG {found['profile'].lower()}"
    return Gpu(_uuid(found["uuid"], where), name, f"{card.index}:{number}", parent=card.uuid)


def _table(lines: list[_Line]) -> Inventory:
    if not lines:
        return Inventory([])
    delimiter = max(",;\t|", key=lines[-1].text.count)
    columns: list[str] = []
    gpus: list[Gpu] = []
    driver = ""
    for where, line in lines:
        row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
        cells = [" ".join(cell.split()) for cell in row]
        if "uuid" in line.lower() and "uuid" in map(_column, cells):
            columns = [_column(cell) for cell in cells]
            continue
        if columns and any(cells[len(columns) :]):
            raise SwarmhookError(f"{where} has {len(cells)} values under {len(columns)} titles", _FIX)
        record = dict(zip(columns, cells, strict=False)) if columns else _guess_columns(cells, where)
        if not record.get("uuid") or not record.get("name"):
            raise SwarmhookError(f"{where}: {quoted(line)} lacks a GPU's name or UUID", _FIX)
        gpus.append(_whole_card(record, len(gpus), where))
        driver = record.get("driver", "")
    return Inventory(gpus, _version(driver))


def _column(title: str) -> str:
    """As in "memory" for "memory.total [MiB]" and for "Memory Total (MiB)"."""
    without_unit = re.sub(r"[\[(].*", "", title.lower())
    words = "_".join(re.findall(r"[a-z]+", without_unit))
    return _COLUMNS.get(words, words)


def _guess_columns(cells: list[str], where: str) -> dict[str, str]:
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
        elif cell[:1].isalpha() and not _UNKNOWN.fullmatch(cell) and cell.lower() not in _SWITCH_WORDS:
            record.setdefault("name", cell)
    if "enabled" in map(str.lower, cells) and _SUPPORTS_MIG.search(record.get("name", "")):
        raise SwarmhookError(f"{where}: with no header, 'Enabled' may mean that this card is in MIG mode", _FIX)
    return record


def _xml_report(text: str, name: str) -> Inventory:
    # Starting at the root skips the prompt, and the DOCTYPE with any entities that it defines.
    start = text.index("<nvidia_smi_log")
    body, closing_tag, _ = text[start:].rpartition("</nvidia_smi_log>")
    try:
        report = ElementTree.fromstring("\n" * text.count("\n", 0, start) + body + closing_tag)
    except (ElementTree.ParseError, ValueError) as error:
        fix = "save the whole output of one run of 'nvidia-smi -q -x'"
        raise SwarmhookError(f"{name} is not complete XML ({error})", fix) from None

    def text_at(parent: ElementTree.Element, path: str) -> str:
        return " ".join(parent.findtext(path, "").split())

    gpus = []
    for place, element in enumerate(report.findall("gpu")):
        where = f"{name}, GPU {place}"
        record = {
            "uuid": text_at(element, "uuid"),
            "name": text_at(element, "product_name"),
            "memory": text_at(element, "fb_memory_usage/total"),
            "reserved": text_at(element, "fb_memory_usage/reserved"),
            "mig": text_at(element, "mig_mode/current_mig"),
        }
        if _UNKNOWN.fullmatch(record["name"]):
            raise SwarmhookError(f"{where} has no product name", _FIX)
        minor = ids.whole_number(text_at(element, "minor_number"))
        gpus.append(replace(_whole_card(record, place, where), minor=minor))
    return Inventory(gpus, _version(text_at(report, "driver_version")), _version(text_at(report, "cuda_version")))


def _whole_card(record: dict[str, str], place: int, where: str) -> Gpu:
    if record.get("mig", "").lower() == "enabled":
        raise SwarmhookError(f"{where}: this card is in MIG mode", _LIST_SLICES)
    index = ids.whole_number(record.get("index") or str(place))
    if index is None:
        raise SwarmhookError(f"{where}: {quoted(record['index'])} is not a GPU's index", _FIX)
    total, reserved = (_memory(record.get(column, ""), where) for column in ("memory", "reserved"))
    return Gpu(_uuid(record["uuid"], where), record["name"], str(index), total, reserved_mib=reserved or 0)


def _uuid(value: str, where: str) -> str:
    found = _UUID.fullmatch(value)
    if not found:
        raise SwarmhookError(f"{where}: {quoted(value)} is not a full GPU UUID", _FIX)
    prefix, digits = found.groups("")
    return prefix.upper() + digits.lower()


def _memory(value: str, where: str) -> int | None:
    if _UNKNOWN.fullmatch(value):
        return None
    found = _MEMORY.fullmatch(value)
    if not found:
        raise SwarmhookError(f"{where}: {quoted(value)} is not an amount of memory", "write it as in '15360 MiB'")
    return int(found[1]) or None


def _version(value: str) -> str:
    return value if re.fullmatch(r"[0-9.]+", value) else ""
