"""Writes one step as a whole save in a new folder, with fewer rows or another width."""

from __future__ import annotations

import dataclasses
import os
import re
import secrets
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import xxhash

from mxrec.config import checks
from mxrec.format import files, manifest, prefixes, writing
from mxrec.format.contents import Chunk, Progress
from mxrec.format.folder import Folder
from mxrec.format.header import GROUPS, Header
from mxrec.format.keeping import Kept
from mxrec.format.manifest import Save
from mxrec.format.merging import Merged
from mxrec.format.offline import reading, shard_files, widths
from mxrec.format.offline.searching import Wanted
from mxrec.format.opening import Opened
from mxrec.io import paths, progress

_STATE_FILE = "checkpoint"
_BLOCK_BYTES = 1 << 23


class Changes(NamedTuple):
    keep_top: int | None = None
    min_count: int | None = None
    dim: int | None = None


class _Counted:
    """The rows that were used often enough, with the attribute and the method of `Merged`."""

    def __init__(self, rows: Any, least: int) -> None:
        self._rows, self._least = rows, least
        self.count = sum(len(chunk["ids"]) for chunk in self.chunks(["ids"]))

    def chunks(self, columns: Sequence[str], state_kind: object = None) -> Iterator[Chunk]:
        for chunk in self._rows.chunks(list(dict.fromkeys([*columns, "counts"])), state_kind):
            places = np.flatnonzero(chunk["counts"] >= self._least)
            if len(places):
                yield {name: chunk[name].take(places, axis=0) for name in columns if name in chunk}


class Converted:
    """One table of the new save. Making one chooses its rows.

    Attributes:
      rows: those that stay, from all shards.
      sizes: how many each shard has, once it has been written.
      mapper: if set, it gives rows their new width.
      share_kept: for narrower rows, the share of their sum of squares that is left.
    """

    def __init__(self, opened: Opened, name: str, changes: Changes) -> None:
        self.name, self.stored, self._changes = name, opened.manifest.tables[name], changes
        self._chain = [link.shards for link in opened.folder.chain(opened.manifest, name)]
        self.rows: Any = reading.stored_rows(opened, name)[0]
        if changes.min_count:
            self.rows = _Counted(self.rows, changes.min_count)
            if self.stored.size and not self.rows.count:
                raise ValueError(
                    f"{checks.about(name)}no row was used {changes.min_count:,} times, so none "
                    "would be left; lower --min-count, or choose other tables with --table"
                )
        if changes.keep_top is not None:
            self.rows = Kept(self.rows, changes.keep_top, "lfu")
        self.dim = changes.dim or self.stored.dim
        self.sizes: list[int] = []
        self.mapper: widths.Mapper | None = None
        self.share_kept: float | None = None

    def write(self, folder: Folder, save: Save, number: int) -> dict[str, Any]:
        """Gives its entry in the manifest."""
        shards, entries = len(self.stored.shards), []
        with progress.bar(f"converting {self.name}", self.rows.count, unit=" rows") as advance:
            for part in range(shards):
                groups = self._groups(part, shards)
                header = self._header(part, groups)
                chunks = self._chunks(header, groups, advance)
                checksums = shard_files.write(
                    folder, save, number, part, header.arrays(), chunks, lambda _: None
                )
                entries.append(manifest.shard_entry(header, checksums))
                self.sizes.append(header.size)
        options = dict(self.stored.options)
        if self.rows.count < self.stored.size:  # The rows are meant for a table of another size.
            options.pop("capacity", None)
        return manifest.table_entry(self.name, None, entries, options)

    def _groups(self, part: int, shards: int) -> dict[str, Any]:
        rows: Any = self.rows if shards == 1 else Merged(self._chain, "rows", part, shards)
        if shards > 1 and self._changes.min_count:
            rows = _Counted(rows, self._changes.min_count)
        if shards > 1 and isinstance(self.rows, Kept):
            rows = self.rows.among(rows)
        groups = {"rows": rows, "waiting": Merged(self._chain, "waiting", part, shards)}
        sums = Merged(self._chain[-1:], "accumulated", part, shards)
        if sums.count and self.mapper is None:
            groups["accumulated"] = _SumsOf(sums, rows)
        return groups

    def _header(self, part: int, groups: dict[str, Any]) -> Header:
        own, leading = self.stored.shards[part].header, reading.leading_header(self.stored)
        counters = {**own.progress.counters, "step": leading.progress.counters.get("step", 0)}
        moment = dataclasses.replace(
            leading.progress, counters=counters, latest_now=own.progress.latest_now
        )
        exact = leading.exact_state
        if self.mapper is not None:  # No optimizer's state fits the new columns.
            moment, exact = Progress({**counters, "step": 0}, moment.latest_now, "", ()), None
        lengths = {name: groups[name].count if name in groups else 0 for name in GROUPS}
        return Header(self.dim, lengths["rows"], moment, lengths, exact)

    def _chunks(self, header: Header, groups: dict[str, Any], advance: Any) -> Iterator[Chunk]:
        for group, source in groups.items():
            columns = [name for name in GROUPS[group] if name != "state" or header.state_kind[1]]
            for chunk in reading.row_chunks(source, header, columns):
                if group == "rows":
                    advance(len(chunk["ids"]))
                    if self.mapper is not None:
                        chunk = {**chunk, "values": self.mapper(chunk["values"])}
                yield {f"{group}.{name}": header.encode(name, chunk[name]) for name in columns}


class _SumsOf:
    """The accumulated gradients of the rows that stay. They are no more than a few batches have."""

    def __init__(self, sums: Merged, rows: Any) -> None:
        summed = Wanted(np.concatenate([chunk["ids"] for chunk in sums.chunks(["ids"])]))
        staying = [chunk["ids"][summed.among(chunk["ids"])] for chunk in rows.chunks(["ids"])]
        self._sums, self._staying = sums, Wanted(np.concatenate([summed.ids[:0], *staying]))
        self.count = len(self._staying.ids)

    def chunks(self, columns: Sequence[str], state_kind: object = None) -> Iterator[Chunk]:
        for chunk in self._sums.chunks(columns):
            stays = self._staying.among(chunk["ids"])
            yield {name: array[stays] for name, array in chunk.items()}


def _change_widths(tables: Sequence[Converted]) -> None:
    """Tables of one width get the same axes, so that products of their rows keep their meaning."""
    for old in {table.stored.dim for table in tables if table.dim != table.stored.dim}:
        alike = [table for table in tables if table.stored.dim == old != table.dim]
        moments = {
            table.name: widths.second_moments(table.name, table.rows, old) for table in alike
        }
        axes = widths.principal_axes(moments, min(alike[0].dim, old))
        for table in alike:
            if table.dim > old:
                table.mapper = widths.widening(table.name, moments[table.name], table.dim)
            else:
                table.mapper = widths.narrowing(axes)
                table.share_kept = widths.share_kept(moments[table.name], axes)


def _copy(source: str, target: str) -> str:
    """Copies a file between any two places, and gives its checksum."""
    size, fs = files.size_of(source), paths.file_system(target)
    digest = xxhash.xxh3_64()
    fs.remove(target)
    try:
        with paths.file_system(source).open(source, size) as reader, fs.create(target) as raw:
            for block in iter(lambda: reader.read(_BLOCK_BYTES), b""):
                digest.update(block)
                rest = memoryview(block)
                while rest:
                    rest = rest[raw.write(rest) or 0 :]
        fs.sync(target)
    finally:
        fs.discard_unsent(target)
    return digest.hexdigest()


class _Variables:
    """The checkpoints of TensorFlow's that go with a save, by the names of their prefixes."""

    def __init__(self, opened: Opened) -> None:
        self._folder, self.names = opened.folder, []
        self._files = self._folder.fs.names_in(self._folder.path)
        for name in sorted(n[: -len(".index")] for n in self._files if n.endswith(".index")):
            try:
                step, path = prefixes.tables_of(os.path.join(self._folder.path, name)) or (-1, "")
                if (
                    step == opened.step
                    and self._folder.read(path, step).save == opened.manifest.save
                ):
                    self.names.append(name)
            except ValueError:  # It has been replaced or damaged, and so goes with no save.
                continue

    def copy(self, folder: Folder, save: Save) -> None:
        for name in self.names:
            pattern = rf"{re.escape(name)}\.(index|meta|data-[0-9]+-of-[0-9]+)"
            own = [each for each in self._files if re.fullmatch(pattern, each)]
            # The pointer comes before the index, which makes the checkpoint exist.
            checksum = prefixes.index_checksum(os.path.join(self._folder.path, name))
            pointer = prefixes.pointer_path(os.path.join(folder.path, name), checksum)
            writing.write_whole(folder, save, pointer, prefixes.encode_pointer(save))
            for each in sorted(own, key=lambda each: each.endswith(".index")):
                _copy(os.path.join(self._folder.path, each), os.path.join(folder.path, each))
        # The hook finds its own variables by their step, and savers find theirs by this file.
        listed = [name for name in self.names if not name.startswith("mxrec-dense-")]
        if listed and _STATE_FILE in self._files:
            raw = os.fsencode(listed[-1])
            text = re.sub(rb"[^\w.-]", lambda found: b"\\%03o" % found[0][0], raw).decode()
            state = f'model_checkpoint_path: "{text}"\nall_model_checkpoint_paths: "{text}"\n'
            writing.write_whole(
                folder, save, os.path.join(folder.path, _STATE_FILE), state.encode()
            )


def convert(
    opened: Opened, folder: Folder, names: Sequence[str], changes: Changes
) -> tuple[list[Converted], list[str]]:
    """Changes the named tables, or all. Gives every table, and the names of the dense weights."""
    stored = opened.manifest
    for name in names:
        opened.folder.table(stored, name)
    _require_new(folder)
    chosen = set(names or stored.tables) - {manifest.KERAS_DENSE_TABLE}
    tables = [Converted(opened, n, changes if n in chosen else Changes()) for n in stored.tables]
    _change_widths(tables)
    save, variables = Save(opened.step, secrets.token_hex(8)), _Variables(opened)
    plan = writing.Plan(save, set(stored.tables), stored.dense, paired=bool(variables.names))
    with shard_files.saving(folder, plan):
        _require_new(folder)
        entries = [table.write(folder, save, number) for number, table in enumerate(tables)]
        for name, file in stored.attachments.items():
            path = os.path.join(folder.step_folder(save.step), save.attachment_name(name))
            file.check(_copy(file.path, path))
        attached = stored.attachment_entries()
        writing.publish(folder, plan, entries, attached, lambda: variables.copy(folder, save))
    return tables, [*stored.attachments, *variables.names]


def _require_new(folder: Folder) -> None:
    if folder.steps():
        raise ValueError(f"{folder.path} has a checkpoint already; pass a new folder")
    if folder.fs.exists(os.path.join(folder.path, _STATE_FILE)) and not folder.begun_steps():
        raise ValueError(f"{folder.path} has one of TensorFlow's checkpoints; pass a new folder")
