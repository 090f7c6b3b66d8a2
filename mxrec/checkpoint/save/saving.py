"""One save, on all ranks: evicts, writes each shard, and publishes the step."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import secrets
import weakref
from concurrent.futures import Future
from typing import Any, Collection, Sequence

import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import collective, ordering_lock, sharing
from mxrec.checkpoint.dense.interface import DenseWriter
from mxrec.checkpoint.save import evicting
from mxrec.checkpoint.save.shard_writer import Writer
from mxrec.format import writing
from mxrec.format.folder import Folder
from mxrec.format.manifest import Save
from mxrec.runtime import native, state
from mxrec.runtime.ranks import lockstep

_LOG = logging.getLogger("mxrec")

_warned_of_disk: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Saving:
    """What a save was asked to do. Its methods are collective, and need the ordering lock.

    Attributes:
      evicted: the names of the tables that it may evict from.
    """

    tables: evicting.Live
    folder: Folder
    step: int
    dense: DenseWriter
    incremental: bool
    evicted: Collection[str]
    evict_just_loaded: bool
    max_to_keep: int | None
    wait: bool

    def run(self) -> Future[None] | None:
        if self.dense.paired and not self.tables:
            collective.on_first("save: writing variables", self.dense.write_alone)
            return None
        self.dense.check_replicas()
        this = Save(self.step, collective.on_first("save: naming it", lambda: secrets.token_hex(8)))
        # A server's rows come through the session, which the program may close. No worker waits.
        if not self.wait and not any(table.servers for table, _ in self.tables):
            return self._start(this)
        self._store(this, None)
        return None if self.wait else ordering_lock.finished()

    def _start(self, this: Save) -> Future[None]:
        """Returns once the contents are fixed, or once they are written if memory is short."""
        collective.together("save: connecting", lambda: self.folder.fs.connect(self.folder.path))
        self._evict()
        writers, needed = self._writers(this), 0

        def reserve(size: int) -> bool:
            nonlocal needed
            needed += size
            try:
                native.core.require_memory(needed * state.current().local_size)
            except tf.errors.ResourceExhaustedError:
                return False
            return True

        with contextlib.ExitStack() as stack:
            for writer in writers:
                stack.callback(writer.release)
            if all(writer.fix_everywhere(reserve) for writer in writers):
                future = ordering_lock.in_background(lambda: self._store(this, writers))
                stack.pop_all()
                return future
        on_disk = [table for table, _ in self.tables if table.spec.ssd_vocabulary_size]
        if on_disk:
            if lockstep.is_first() and on_disk[0] not in _warned_of_disk:
                _warned_of_disk.add(on_disk[0])
                _LOG.warning(
                    "%sit has rows on a disk, which are not copied into memory, so training waits "
                    "while a step is written; save deltas to shorten the wait",
                    on_disk[0].about,
                )
        elif lockstep.is_first():
            _LOG.warning(
                "there is not enough free memory for a copy of %s, so training waits while it is "
                "written; save deltas, or free some memory",
                self.folder.describe(self.step),
            )
        dataclasses.replace(self, evicted=(), wait=True).run()
        return ordering_lock.finished()

    def _evict(self) -> None:
        chosen = [live for live in self.tables if live[0].spec.name in self.evicted]
        evicting.evict(chosen, unless_just_loaded=not self.evict_just_loaded)

    def _writers(self, this: Save) -> list[Writer]:
        options = {"incremental": self.incremental, "paired": self.dense.paired}
        return [
            Writer(self.folder, this, number, live, **options)
            for number, live in enumerate(self.tables)
        ]

    def _store(self, this: Save, fixed: Sequence[Writer] | None) -> None:
        folder, dense = self.folder, self.dense
        plan = writing.Plan(
            this,
            tables={table.spec.name for table, _ in self.tables},
            dense=dense.kind,
            paired=dense.paired,
            max_to_keep=self.max_to_keep,
            prune_pairs=dense.prune_pairs,
        )
        with contextlib.ExitStack() as stack:
            writers = fixed or self._writers(this)
            for writer in writers:
                stack.callback(writer.release)
            own_files = os.path.join(folder.step_folder(this.step), this.token)
            stack.callback(folder.fs.discard_unsent, own_files)
            entries: list[dict[str, Any]] = []
            attachments: list[dict[str, Any]] = []

            def begin() -> None:
                timeout_secs = state.current().config.timeout_secs
                stack.enter_context(writing.saving(folder, plan, timeout_secs, dense.after_pruning))
                stack.callback(dense.remove_leftovers)
                attachments.extend(dense.write(folder, this))

            def publish() -> None:
                writing.publish(folder, plan, entries, attachments, lambda: dense.pair(this))

            collective.on_first("save: preparing the folder", begin)
            pending = folder.pending_path(this)
            collective.together("save: finding the folder", lambda: sharing.require(pending))
            if fixed is None:
                self._evict()
            for writer in writers:
                entries.append(writer.write_everywhere())
                writer.release()
            collective.on_first("save: publishing the step", publish)
            for writer in writers:
                writer.commit()
        if dense.paired:  # No rank may read the pair while rank 0 collects garbage.
            collective.together("save: ending", lambda: None)
