"""Versioned JSON, as swarmhook stores it and sends it between nodes. A dataclass declares each format.

A later release may add fields under the same number, and a reader skips those that it does not know.
"""

import base64
import dataclasses
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar, get_origin

import cattrs
import cattrs.cols
import cattrs.gen

from swarmhook.base import fastjson, files, limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief

T = TypeVar("T")

# As a field's metadata, for what is true only in the process that learnt it.
NOT_STORED = {"not stored": True}
_LOCK_SECONDS = 30


class Damaged(SwarmhookError):
    pass


class TooNew(SwarmhookError):
    pass


def strict_converter(longest_text: int | None = None, numbers: range = range(-(2**64), 2**64)) -> cattrs.Converter:
    """By itself cattrs would turn any value into the type that is asked for."""
    converter = cattrs.Converter(omit_if_default=True)

    def checked(value: Any, *types: type) -> Any:
        if type(value) not in types or (int in types and not numbers.start <= value < numbers.stop):
            raise ValueError(value)
        return value

    def list_reader(list_type: type) -> Callable[[object, type], Any]:
        read_items = cattrs.cols.list_structure_factory(list_type, converter)
        return lambda value, _type: read_items(checked(value, list), list_type)

    def omitted(shape: type) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(shape) if field.metadata == NOT_STORED]
        return dict.fromkeys(names, cattrs.gen.override(omit=True))

    converter.register_structure_hook(str, lambda value, _type: checked(value, str)[:longest_text])
    converter.register_structure_hook(int, lambda value, _type: int(checked(value, int, float)))
    converter.register_structure_hook(float, lambda value, _type: checked(value, int, float))
    converter.register_structure_hook(bool, lambda value, _type: checked(value, bool))
    converter.register_structure_hook(bytes, lambda value, _type: base64.b64decode(value, validate=True))
    converter.register_unstructure_hook(bytes, lambda value: base64.b64encode(value).decode())
    converter.register_structure_hook_factory(_is_list, list_reader)
    converter.register_structure_hook_factory(
        dataclasses.is_dataclass, lambda shape: cattrs.gen.make_dict_structure_fn(shape, converter, **omitted(shape))
    )
    converter.register_unstructure_hook_factory(
        dataclasses.is_dataclass,
        lambda shape: cattrs.gen.make_dict_unstructure_fn(shape, converter, True, **omitted(shape)),
    )
    return converter


def _is_list(wanted: object) -> bool:
    return get_origin(wanted) is list


_LOCAL = strict_converter()


@dataclass
class Format(Generic[T]):
    shape: type[T]
    _: KW_ONLY
    fix: str = ""  # for data that is damaged
    version: int = 1
    opens_later_versions: bool = False  # for what must hold even after a downgrade
    indent: int | None = None
    converter: cattrs.Converter = _LOCAL

    def encode(self, value: T) -> bytes:
        document = {"format": self.version, **self.converter.unstructure(value)}
        separators = None if self.indent else (",", ":")
        return json.dumps(document, indent=self.indent, separators=separators).encode() + b"\n"

    def decode(self, data: bytes, name: str) -> T:
        try:
            document = fastjson.loads(data)
        except (ValueError, RecursionError):
            raise Damaged(f"{name} is not valid JSON", self.fix) from None
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is not int or version < 1:
            raise Damaged(f"{name} has no format number", self.fix)
        if version > self.version and not self.opens_later_versions:
            raise too_new(name, version, self.version)
        try:
            return self.converter.structure(document, self.shape)
        except cattrs.BaseValidationError as error:
            raise Damaged(f"{name} is not valid: {brief(cattrs.transform_error(error)[0])}", self.fix) from None


def too_new(name: str, version: int, ours: int) -> TooNew:
    message = f"{name} has format {brief(str(version))}, and this release reads format {ours}"
    return TooNew(message, "upgrade swarmhook on this machine")


@dataclass
class Stored(Format[T]):
    path: str
    _: KW_ONLY
    limit: int = limits.STATE_FILE
    is_private: bool = False
    outlasts_a_full_disk: bool = False  # it is then kept in memory, and so holds until the reboot

    def sources(self, root: str) -> list[str]:
        """The first of these that exists counts."""
        return [root + path for path in ([self._in_memory] if self.outlasts_a_full_disk else []) + [self.path]]

    def load(self, root: str) -> T | None:
        for path in self.sources(root):
            if (data := files.read_if_present(path, self.limit)) is not None:
                return self.decode(data, path)
        return None

    def load_if_sound(self, root: str) -> T | None:
        with suppress(SwarmhookError):
            return self.load(root)
        return None

    def save(self, root: str, value: T) -> None:
        data = self.encode(value)
        if len(data) > self.limit:
            raise limits.too_large(root + self.path, self.limit)
        try:
            self._write(root + self.path, data)
        except SwarmhookError:
            if not self.outlasts_a_full_disk:
                raise
            self._write(root + self._in_memory, data)
        else:
            if self.outlasts_a_full_disk:
                files.remove(root + self._in_memory)

    def lock(self, root: str) -> files.Lock:
        """Held from reading the file to writing it."""
        return files.Lock(f"{root}{self._in_memory}.lock", _LOCK_SECONDS)

    def is_only_in_memory(self, root: str) -> bool:
        return self.outlasts_a_full_disk and os.path.exists(root + self._in_memory)

    def move_to_disk(self, root: str) -> None:
        """Once there is room again."""
        if self.is_only_in_memory(root):
            with self.lock(root), suppress(SwarmhookError):
                self._write(root + self.path, files.read(root + self._in_memory, self.limit))
                files.remove(root + self._in_memory)

    @property
    def _in_memory(self) -> str:
        return f"{paths.RUN}/{os.path.basename(self.path)}"

    def _write(self, path: str, data: bytes) -> None:
        try:
            files.make_folder(os.path.dirname(path), 0o700 if self.is_private else 0o755)
        except OSError as error:
            raise files.write_error(path, error) from error
        files.replace(path, data, 0o600 if self.is_private else 0o644, durable=True)
