"""The manifest of a step: which tables it has, what each rests on, and its attachments.

It holds no paths. A file's name is made of numbers, the save's token and plain words, so neither a
table's name nor an altered manifest can lead outside the step's folder.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from mxrec.config import checks
from mxrec.config.table_spec import TableSpec, check_name
from mxrec.format import files
from mxrec.format.arrays import ShardArrays
from mxrec.format.header import FORMAT, GROUPS, Header, check_format, mapping, word
from mxrec.io import paths

NAME = "manifest.json"
MOST_STEP = 2**32 - 1
# Keras's dense weights may be stored as a table of this name, in place of attachments.
KERAS_DENSE_TABLE = "keras.dense"

_HEX = "[0-9a-f]{16}"
_ARRAY = "|".join(rf"{group}\.{column}" for group in GROUPS for column in GROUPS[group])
_ATTACHMENT_NAME = "[a-z0-9_.-]{1,100}"
# The files of a save: its data, its second manifest, and those that are not finished. The first
# group of each is the token.
SAVED_FILE = re.compile(rf"({_HEX})\.(?:attachment\..+|[0-9]+\.[0-9]+\.(?:{_ARRAY})\.npy)")
PENDING_FILE = re.compile(rf"({_HEX})\.(?:.+\.)?pending")
KEPT_FILE = re.compile(rf"({_HEX})\.json")
_MOST_BYTES = 1 << 28


class Save(NamedTuple):
    """One call of `save`. The random token tells it from other saves of the same step."""

    step: int
    token: str

    def base_name(self) -> str:
        """The name by which a live table remembers it."""
        return f"{self.step}/{self.token}"

    @classmethod
    def named(cls, base_name: str) -> Save:
        step, token = base_name.split("/")
        return cls(int(step), token)

    def array_name(self, table: int, shard: int, array: str) -> str:
        return f"{self.token}.{table}.{shard}.{array}.npy"

    def attachment_name(self, name: str) -> str:
        return f"{self.token}.attachment.{name}"

    def pending_name(self) -> str:
        """The manifest's name until the step is complete."""
        return f"{self.token}.pending"

    def kept_name(self) -> str:
        """The name of a second manifest, which stays this save's if the step is saved again."""
        return f"{self.token}.json"


@dataclasses.dataclass(frozen=True)
class StoredShard(ShardArrays):
    header: Header
    arrays: dict[str, files.ArrayFile]

    def read(self, name: str, length: int) -> Iterator[np.ndarray]:
        return self.arrays[name].read(length)


@dataclasses.dataclass(frozen=True)
class StoredTable:
    """A table in one save: whole, or the changes since `base`.

    `options` has some arguments of the table that was saved, such as `capacity`, if the save has
    recorded them. They are only for people to read: a load goes by the live table's.
    """

    base: Save | None
    shards: list[StoredShard]
    options: dict[str, int] = dataclasses.field(default_factory=dict)

    def files(self) -> list[files.ArrayFile]:
        return [file for shard in self.shards for file in shard.arrays.values()]

    def entry(self, name: str) -> dict[str, Any]:
        """Its entry in a manifest."""
        shards = [
            shard_entry(shard.header, {array: f.checksum for array, f in shard.arrays.items()})
            for shard in self.shards
        ]
        return table_entry(name, self.base, shards, self.options)

    @property
    def dim(self) -> int:
        return self.shards[0].header.dim

    @property
    def size(self) -> int:
        return sum(shard.header.size for shard in self.shards)


@dataclasses.dataclass(frozen=True)
class Manifest:
    save: Save
    tables: dict[str, StoredTable]
    attachments: dict[str, files.Attachment] = dataclasses.field(default_factory=dict)

    @property
    def dense(self) -> str | None:
        """The kind of its dense weights, which is the first word of its attachments' names."""
        kinds = [name.partition(".")[0] for name in self.attachments]
        return min(kinds, default="keras" if KERAS_DENSE_TABLE in self.tables else None)

    def bases(self) -> set[Save]:
        """The saves that its deltas rest on."""
        return {table.base for table in self.tables.values() if table.base is not None}

    def attachment_entries(self) -> list[dict[str, Any]]:
        return [attachment_entry(n, f.nbytes, f.checksum) for n, f in self.attachments.items()]

    def encode(self) -> bytes:
        tables = [table.entry(name) for name, table in self.tables.items()]
        return encode(self.save, tables, self.attachment_entries())


def shard_entry(header: Header, checksums: dict[str, str]) -> dict[str, Any]:
    return {**header.to_json(), "checksums": checksums}


def table_entry(
    name: str,
    base: Save | None,
    shards: list[dict[str, Any]],
    options: dict[str, int] | None = None,
) -> dict[str, Any]:
    entry = {"name": name, "base": None if base is None else base._asdict(), "shards": shards}
    return {**entry, "options": options} if options else entry


def recorded_options(spec: TableSpec) -> dict[str, int]:
    """What a save records of a table's arguments, for `mxrec inspect`."""
    names = ("capacity", "min_used_times", "max_cold_secs")
    return {name: getattr(spec, name) for name in names if getattr(spec, name)}


def attachment_entry(name: str, size: int, checksum: str) -> dict[str, Any]:
    name = word("an attachment's name", name, _ATTACHMENT_NAME)
    return {"name": name, "size": size, "checksum": checksum}


def _canonical(stored: dict[str, Any]) -> bytes:
    return json.dumps(stored, sort_keys=True, separators=(",", ":")).encode()


def encode(
    save: Save, tables: Sequence[dict[str, Any]], attachments: Sequence[dict[str, Any]] = ()
) -> bytes:
    shards = [shard for table in tables for shard in table["shards"]]
    version = max((shard.get("format", FORMAT) for shard in shards), default=FORMAT)
    stored = {"format": version, **save._asdict(), "tables": tables}
    if attachments:
        stored["attachments"] = attachments
    return json.dumps({**stored, "checksum": files.checksum(_canonical(stored))}).encode() + b"\n"


def read(path: str, step: int) -> Manifest:
    """Raises `ValueError`, naming the file, unless it is a sound manifest of that step."""
    size = files.size_of(path)
    if size > _MOST_BYTES:
        raise ValueError(f"{path} is damaged: it has {size} bytes, which is too many")
    data = paths.file_system(path).read(path)
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: it is not JSON ({error})") from None
    check_format(path, stored)
    try:
        if stored.pop("checksum", None) != files.checksum(_canonical(stored)):
            raise ValueError("its checksum does not match what it says")
        manifest = _parse(os.path.dirname(path), stored)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if manifest.save.step != step:
        raise ValueError(f"{path} belongs to step {manifest.save.step}; its folder was renamed")
    return manifest


def token_of(path: str, step: int, tokens: set[str]) -> str:
    """The token of a step's manifest, given those of the files beside it.

    Every save asks this of every step, so the usual answer is found without reading it all.
    """
    if len(tokens) == 1 and files.size_of(path):
        (token,) = tokens
        if token.encode() in paths.file_system(path).read(path, 128):
            return token
    return read(path, step).save.token


def parse_save(what: str, stored: Any) -> Save:
    stored = mapping(what, stored)
    step = checks.integer(f"the step of {what}", stored.get("step"), 0, MOST_STEP)
    return Save(step, word(f"the token of {what}", stored.get("token"), _HEX))


def _entries(what: str, value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value:
        raise checks.refuse(what, "a non-empty list", value)
    return [mapping(f"each of {what}", entry) for entry in value]


def _parse(folder: str, stored: dict[str, Any]) -> Manifest:
    save = parse_save("the save", stored)
    attachments = {}
    for entry in _entries("attachments", stored["attachments"]) if "attachments" in stored else ():
        name = word("an attachment's name", entry.get("name"), _ATTACHMENT_NAME)
        attachments[name] = files.Attachment(
            os.path.join(folder, save.attachment_name(name)),
            checks.integer(f"the size of {name}", entry.get("size"), 0, checks.INT64_MAX),
            word(f"the checksum of {name}", entry.get("checksum"), _HEX),
        )
    tables, listed = {}, stored.get("tables")
    for number, entry in enumerate(
        [] if attachments and listed == [] else _entries("tables", listed)
    ):
        name = check_name(entry.get("name"))
        if name in tables:
            raise ValueError(f'it has two tables named "{name}"')
        base = None if entry.get("base") is None else parse_save("a base", entry["base"])
        if base is not None and base.step >= save.step:
            raise checks.refuse("a base", f"a step before {save.step}", base.step)
        shards = [
            _shard(folder, save, number, shard, stored)
            for shard, stored in enumerate(_entries("shards", entry.get("shards")))
        ]
        if len({shard.header.dim for shard in shards}) > 1:
            raise ValueError(f'the shards of "{name}" differ in dimension')
        options = {
            word("an option's name", key, "[a-z_]{1,64}"): checks.integer(key, value, 1, 2**64 - 1)
            for key, value in mapping("options", entry.get("options", {})).items()
        }
        tables[name] = StoredTable(base, shards, options)
    return Manifest(save, tables, attachments)


def _shard(folder: str, save: Save, table: int, shard: int, entry: dict[str, Any]) -> StoredShard:
    header = Header.from_json(entry)
    checksums = mapping("checksums", entry.get("checksums"))
    arrays = {
        name: files.ArrayFile(
            os.path.join(folder, save.array_name(table, shard, name)),
            layout,
            word(f"the checksum of {name}", checksums.get(name), _HEX),
        )
        for name, layout in header.arrays().items()
    }
    return StoredShard(header, arrays)
