"""Printing. All text passes through `printable`, so names and labels cannot drive the terminal."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import click

from swarmhook.base.words import printable

# A quoted command stays on one line, so that it can be copied.
_WORD = re.compile(r"(?:(?<!\w)'[^']*'(?!\w)|\S)+")
_NARROWEST_COLUMN = 20
_NARROWEST_NOTES = 30
_DEEPEST_NOTES = 12
_LEAD_COLOURS = {"error: ": "red", "warning: ": "yellow"}


@dataclass(frozen=True)
class Row:
    cells: list[str]
    notes: list[str]  # the last column, one under another
    colour: str = ""


def width() -> int:
    return max(shutil.get_terminal_size((80, 24)).columns, 40)


def paint(text: str, colour: str) -> str:
    return text if os.environ.get("NO_COLOR") or not colour else click.style(text, fg=colour)


def wrap(text: str, columns: int) -> list[str]:
    text = printable(text)
    if len(text) <= columns:
        return [text]
    lines = [""]
    for word in _WORD.findall(text):
        if lines[-1] and len(lines[-1]) + 1 + len(word) > columns:
            lines.append("")
        lines[-1] += f" {word}" if lines[-1] else word
    return lines


def hanging(lead: str, text: str, *, colour: str = "") -> list[str]:
    """Wrapped text after a lead, with later lines indented to match. One too long for that moves left."""
    lead = printable(lead)
    first, *rest = wrap(text, max(width() - len(lead), _NARROWEST_COLUMN))
    later = [" " * max(min(len(lead), width() - len(line)), 2) + line for line in rest]
    return [(paint(lead, colour) + first).rstrip(), *later]


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns. Nothing is cut: the last column wraps, under the row if there is no room beside it."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)][:-1]
    room = width() - sum(widths)
    lines = []
    for *leading, last in cells:
        lead = "".join(map(str.ljust, leading, widths))
        if len(last) <= room:
            lines.append((lead + last).rstrip())
        elif room >= _NARROWEST_COLUMN:
            lines += hanging(lead, last)
        else:
            lines += [lead.rstrip(), *hanging("    ", last)]
    return lines


def table_with_notes(rows: list[Row]) -> list[str]:
    """The first row has the titles. Where too little room is left beside the cells, the notes go under their row."""
    cells = [[printable(cell) for cell in row.cells] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    longest_note = max(len(note) for row in rows for note in row.notes)
    fit_beside = width() - sum(widths) >= min(longest_note, _NARROWEST_NOTES)
    indent = sum(widths) if fit_beside else min(widths[0], _DEEPEST_NOTES)

    lines = []
    for row, texts in zip(rows, cells, strict=True):
        lead = "".join(map(str.ljust, texts, widths))
        notes = [line for note in row.notes for line in _wrap_note(note, width() - indent)]
        if fit_beside and notes:
            lines.append((paint(lead, row.colour) + notes.pop(0)).rstrip())
        else:
            lines.append(paint(lead.rstrip(), row.colour))
        if row is not rows[0]:
            lines += [" " * indent + note for note in notes]
    return lines


def _wrap_note(note: str, columns: int) -> list[str]:
    """Later lines are indented, so that each note is seen to begin."""
    if len(printable(note)) <= columns:
        return [printable(note)]
    first, *rest = wrap(note, columns - 2)
    return [first, *(f"  {line}" for line in rest)]


def show(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def show_json(value: object) -> None:
    click.echo(json.dumps(value))


def tell(text: str, lead: str = "") -> None:
    """To stderr, on one line, so that it can be searched for."""
    click.echo(paint(lead, _LEAD_COLOURS.get(lead, "")) + printable(text), err=True)
