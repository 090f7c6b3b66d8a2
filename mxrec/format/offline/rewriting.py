"""Works out what a save becomes without some ids, and writes the files of that.

The result is a new save of the same step, with a token of its own. So nobody takes it for the old
one: a trainer whose table rests on that saves whole, and a follower sends the whole table. It also
means that every delta on a replaced save is replaced, whichever table it is of.

The token follows from the old one and from the places of the entries that go, never from the ids.
So a run that follows a killed one makes the same saves, and finds those that are there already.
"""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Iterator, NamedTuple

import numpy as np
import xxhash

from mxrec.format import manifest
from mxrec.format.arrays import chunk_length
from mxrec.format.contents import Chunk
from mxrec.format.folder import Folder
from mxrec.format.header import GROUPS, Header
from mxrec.format.manifest import Manifest, Save, StoredShard, StoredTable
from mxrec.format.offline import shard_files
from mxrec.format.offline.searching import Wanted, within
from mxrec.io import client, overlap
from mxrec.io.progress import Advance


class Cut(NamedTuple):
    """What a shard loses: by group, the places of entries, and the header that it then has."""

    places: dict[str, np.ndarray]
    header: Header

    def is_changed(self, array: str) -> bool:
        return array.partition(".")[0] in self.places


class Change(NamedTuple):
    """A save that has to be replaced.

    Attributes:
      bases: for each table, what its new entry rests on.
      cuts: for each shard of the table, what it loses. It is empty if the save lacks the table.
    """

    old: Manifest
    new: Save
    bases: dict[str, Save | None]
    cuts: list[Cut]

    @property
    def nbytes(self) -> int:
        """Those that it has to write."""
        arrays = ((cut, *array) for cut in self.cuts for array in cut.header.arrays().items())
        return sum(layout.nbytes for cut, name, layout in arrays if cut.is_changed(name))


class Rewriter:
    """Takes ids out of one table. It must be shown each save after those that it rests on.

    Attributes:
      changes: for each save that it has seen, what becomes of it, or None if it can stay.
      found: for each wanted id, whether any save has named it.
    """

    def __init__(self, folder: Folder, name: str, wanted: Wanted) -> None:
        self._folder, self._name, self._wanted = folder, name, wanted
        self.changes: dict[Save, Change | None] = {}
        self.found = np.zeros(len(wanted.ids), bool)
        self._have_rows: dict[Save | None, np.ndarray] = {}  # A bit for each wanted id.

    def bytes_to_search(self, stored: Manifest) -> int:
        if stored.save in self.changes or self._name not in stored.tables:
            return 0
        return 8 * sum(sum(s.header.lengths.values()) for s in stored.tables[self._name].shards)

    def search(self, stored: Manifest, advance: Advance) -> Change | None:
        if stored.save not in self.changes:
            table = stored.tables.get(self._name)
            cuts = self._cuts(stored.save, table, advance) if table else []
            self.changes[stored.save] = self._change(stored, cuts)
        return self.changes[stored.save]

    def _cuts(self, save: Save, table: StoredTable, advance: Advance) -> list[Cut]:
        wanted = self._wanted
        hits = [{g: wanted.hits(shard, g, advance) for g in GROUPS} for shard in table.shards]
        has_row = np.zeros(len(wanted.ids), bool)
        if table.base in self._have_rows:
            has_row[:] = np.unpackbits(self._have_rows[table.base])[: len(has_row)]
        for group in ("removed_rows", "rows"):
            for of_shard in hits:
                has_row[wanted.numbers(of_shard[group].ids)] = group == "rows"
        self._have_rows[save] = np.packbits(has_row)
        # A delta's size counts the rows of its bases too.
        lost = np.bincount(wanted.ids[has_row] % len(hits), minlength=len(hits)).tolist()
        cuts = []
        for shard, of_shard, count in zip(table.shards, hits, lost):
            for each in of_shard.values():
                self.found[wanted.numbers(each.ids)] = True
            old = shard.header
            lengths = {group: old.lengths[group] - len(of_shard[group].ids) for group in GROUPS}
            size = lengths["rows"] if table.base is None else max(old.size - count, 0)
            places = {group: each.places for group, each in of_shard.items() if len(each.ids)}
            cuts.append(Cut(places, dataclasses.replace(old, size=size, lengths=lengths)))
        return cuts

    def _change(self, stored: Manifest, cuts: list[Cut]) -> Change | None:
        bases = {name: self._successor(table.base) for name, table in stored.tables.items()}
        rests_as_before = all(bases[name] == table.base for name, table in stored.tables.items())
        if rests_as_before and not any(cut.places for cut in cuts):
            return None
        headers = [cut.header.to_json() for cut in cuts]
        digest = xxhash.xxh3_64(json.dumps([stored.save, self._name, bases, headers]).encode())
        for places in (places for cut in cuts for places in cut.places.values()):
            digest.update(places.astype("<i8").tobytes())
        new = Save(stored.save.step, digest.hexdigest())
        self.changes[new] = None
        return Change(stored, new, bases, cuts)

    def _successor(self, save: Save | None) -> Save | None:
        change = None if save is None else self.changes.get(save)
        return save if change is None else change.new

    def write(self, change: Change, advance: Advance) -> bytes:
        """Stores the new save's files, and gives its manifest. Files that stay are not read."""
        folder, new, copies = self._folder, change.new, []
        tables = []
        for number, (name, table) in enumerate(change.old.tables.items()):
            shards = []
            for part, shard in enumerate(table.shards):
                cut = change.cuts[part] if name == self._name else Cut({}, shard.header)
                layouts = {a: of for a, of in cut.header.arrays().items() if cut.is_changed(a)}
                chunks = _remaining(shard, cut)
                checksums = shard_files.write(folder, new, number, part, layouts, chunks, advance)
                for array, file in shard.arrays.items():
                    if not cut.is_changed(array):
                        checksums[array] = file.checksum
                        path = shard_files.array_path(folder, new, number, part, array)
                        copies.append((file, path))
                shards.append(manifest.shard_entry(cut.header, checksums))
            tables.append(manifest.table_entry(name, change.bases[name], shards, table.options))
        attached: list[tuple[Any, str]] = [
            (file, os.path.join(folder.step_folder(new.step), new.attachment_name(name)))
            for name, file in change.old.attachments.items()
        ]

        def copy(pair: tuple[Any, str]) -> None:
            pair[0].check_size()
            folder.fs.copy(pair[0].path, pair[1])

        overlap.for_each([*copies, *attached], copy, client.REQUESTS)
        return manifest.encode(new, tables, change.old.attachment_entries())


def _remaining(shard: StoredShard, cut: Cut) -> Iterator[Chunk]:
    """The arrays of the groups that lose entries, bit for bit as they are stored."""
    for name in filter(cut.is_changed, shard.arrays):
        group, _, column = name.partition(".")
        start = 0
        for array in shard.read(name, chunk_length(shard.header, group, [column])):
            going = within(cut.places[group], start, len(array))
            start += len(array)
            if len(going):
                array = array.take(np.delete(np.arange(len(array)), going), axis=0)
            yield {name: array}
