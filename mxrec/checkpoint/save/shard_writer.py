"""Writes one table's shard of this rank, or those of all parameter servers.

Of the copies of a "DP" table, rank 0's is stored.
"""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any, Callable

from mxrec.checkpoint.coordination import collective
from mxrec.embedding.table.shards import shard_numbers, shard_of
from mxrec.embedding.table.table import InnerTable
from mxrec.format import erasure, files, listing, manifest
from mxrec.format.arrays import chunks_of
from mxrec.format.contents import Chunk, Contents, Snapshot
from mxrec.format.folder import Folder
from mxrec.format.header import Header
from mxrec.format.manifest import Save
from mxrec.io import overlap, progress
from mxrec.runtime.ranks import lockstep

_LOG = logging.getLogger("mxrec")


class Writer:
    """Either `write_everywhere` alone, or `fix_everywhere` and later that. Then `commit`."""

    def __init__(
        self,
        folder: Folder,
        this: Save,
        number: int,
        live: tuple[InnerTable, Contents],
        *,
        incremental: bool,
        paired: bool,
    ) -> None:
        self._folder, self._this, self._number = folder, this, number
        self._table, self._contents = live
        self._incremental, self._paired = incremental, paired
        self._own, self._parts = shard_numbers(self._table), shard_of(self._table)[1]
        self._snapshot: Snapshot | None = None  # That of `fix_everywhere`.
        self._written: list[Snapshot] = []
        self._fixed: dict[str, Any] | None = None
        self._paths: list[str] = []

    def fix_everywhere(self, reserve: Callable[[int], bool]) -> bool:
        """Takes a copy-on-write snapshot, if every rank can `reserve` the bytes of a copy.

        A table with rows on a disk gets none, since that could bring them all into memory.
        """
        if self._table.spec.ssd_vocabulary_size:
            return False

        def fix(base: str) -> dict[str, Any]:
            self._snapshot = None
            if base and erasure.is_replacing(self._folder):  # It would be gone before the write.
                base = ""
            with self._contents.snapshot(base) as snapshot:
                arrays = Header.of(snapshot, self._table.spec.dimension).arrays()
                fits = reserve(sum(layout.nbytes for layout in arrays.values()))
                if fits:
                    self._snapshot = snapshot.detach()
            return {"base": base if snapshot.incremental else "", "fits": fits}

        shards = self._with_one_base("fixing", lambda base: [fix(base)])
        self._fixed = shards[0]
        return all(shard["fits"] for shard in shards)

    def write_everywhere(self) -> dict[str, Any]:
        """The table's entry in the manifest."""
        if self._fixed is None:
            shards = self._with_one_base("writing", self._write_live)
        else:
            shards = self._on_all_ranks("writing", self._write_fixed)
        base = Save.named(shards[0]["base"]) if shards[0]["base"] else None
        spec, entries = self._table.spec, [shard["entry"] for shard in shards]
        return manifest.table_entry(spec.name, base, entries, manifest.recorded_options(spec))

    def commit(self) -> None:
        for snapshot in self._written:
            snapshot.commit(self._this.base_name())

    def _with_one_base(self, action: str, take: Callable[[str], list[Any]]) -> list[Any]:
        """A table is a delta only if all its shards have one base."""
        shards = self._on_all_ranks(action, lambda: take(self._usable_base()))
        if len({shard["base"] for shard in shards}) > 1:
            shards = self._on_all_ranks(action, lambda: take(""))
        return shards

    def _on_all_ranks(self, action: str, work: Callable[[], list[Any]]) -> list[Any]:
        """`work` gives an item for each of its shards. This gives those of all shards."""
        stored = self._parts > 1 or lockstep.is_first()
        name = f'save: {action} table "{self._table.spec.name}"'
        return [each for own in collective.together(name, work if stored else list) for each in own]

    def _write_live(self, base: str) -> list[dict[str, Any]]:
        while self._paths:  # Of a delta that the other ranks could not match.
            self._folder.fs.discard_unsent(self._paths[-1])
            self._folder.fs.remove(self._paths.pop())
        self._written, shards = [], []
        for part, contents in zip(self._own, self._contents.shards()):
            with contents.snapshot(base) as snapshot:
                entry = self._stream(snapshot, part, shown=lockstep.is_first())
            self._written.append(snapshot)
            shards.append({"base": base if snapshot.incremental else "", "entry": entry})
        overlap.for_each(self._paths, self._folder.fs.sync)  # Training has the table back by now.
        return shards

    def _write_fixed(self) -> list[dict[str, Any]]:
        assert self._snapshot is not None and self._fixed is not None
        base = self._fixed["base"]
        if base and not Folder(self._folder.path).holds(Save.named(base)):
            raise RuntimeError(
                f"{self._table.about}another job has removed the step that its delta rests on "
                f"from {self._folder.path}; give each job a folder of its own"
            )
        entry = self._stream(self._snapshot, self._own[0], shown=False)
        overlap.for_each(self._paths, self._folder.fs.sync)
        self._written = [self._snapshot]
        return [{"base": base, "entry": entry}]

    def release(self) -> None:
        """Frees what `detach` has copied."""
        if self._snapshot is not None:
            self._snapshot.close()

    def _usable_base(self) -> str:
        """The shard's base, if it is an earlier step in this folder and its chain is all there."""
        name = self._contents.base() if self._incremental else ""
        base, folder = Save.named(name) if name else None, self._folder
        try:
            if base is None or base.step >= self._this.step or not folder.holds(base):
                return ""
            if self._paired and not folder.fs.exists(folder.kept_path(base)):
                return ""  # Another saver's, whose max_to_keep knows nothing of pairs.
            for part in self._own:
                listing.check_chain(folder, base, self._table.spec.name, part, self._parts)
        except ValueError as error:
            _LOG.warning("%sit is saved whole, as its base is broken: %s", self._table.about, error)
            return ""
        return name

    def _stream(self, snapshot: Snapshot, part: int, shown: bool) -> dict[str, Any]:
        """Writes the arrays, and gives the shard's entry in the manifest."""
        header = Header.of(snapshot, self._table.spec.dimension)
        layouts = header.arrays()
        total = sum(layout.nbytes for layout in layouts.values())
        with contextlib.ExitStack() as stack:
            writers = {}
            for name, layout in layouts.items():
                path = os.path.join(
                    self._folder.step_folder(self._this.step),
                    self._this.array_name(self._number, part, name),
                )
                writers[name] = files.ArrayWriter(path, layout)
                stack.callback(writers[name].close)
                self._paths.append(path)
            action = f"saving {self._table.spec.name}"
            advance = stack.enter_context(progress.bar(action, total, shown))

            def write(chunk: Chunk) -> None:
                names = sorted(chunk, key=lambda name: -chunk[name].nbytes)
                overlap.for_each(names, lambda name: writers[name].append(chunk[name]), threads=2)
                advance(sum(array.nbytes for array in chunk.values()))

            overlap.write_behind(chunks_of(snapshot, header), write)
        checksums = {name: writer.checksum() for name, writer in writers.items()}
        return manifest.shard_entry(header, checksums)
