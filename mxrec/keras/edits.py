"""The changes that a program has made to tables before `fit`, which resuming would undo.

A job that writes its first rows by hand does so again each time that it is restarted. Resuming
undoes nothing then, as the checkpoint has been trained from those very rows. So a checkpoint keeps
their fingerprints, and only other rows count as a change. A removal always does.
"""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence

import numpy as np

from mxrec.checkpoint.coordination import collective
from mxrec.config import checks
from mxrec.embedding.table.shards import initialized_contents, shard_of
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format.contents import Contents
from mxrec.io import signals

_CHUNK_VALUES = 2**20
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Edits(NamedTuple):
    """What has been done to a model's tables on any rank.

    Attributes:
      removed: the names of the tables that have had `remove` or `clear`.
      written: `NAME:FINGERPRINT` for each table that has been upserted, assigned or loaded.
    """

    removed: list[str]
    written: list[str]

    def refuse_undoing(self, first_rows: Collection[str], folder: str) -> None:
        """`first_rows` is the `written` that the checkpoint's training has started from."""
        changed = [(name, "removed") for name in self.removed]
        changed += [(e.rpartition(":")[0], "written") for e in self.written if e not in first_rows]
        for name, how in changed:
            raise RuntimeError(
                f"{checks.about(name)}the program has {how} rows, and fit would undo that by "
                f"restoring the checkpoint in {folder}; call the callback's restore(model) before "
                "making the change, or use a new folder to train the model as it is"
            )


def made_to(tables: Sequence[StaticEmbTable]) -> Edits:
    """It is collective, and reads the rows of each table that has been written."""
    inner = [inner_of(table) for table in tables]
    live = list(zip(inner, initialized_contents(inner, None)))
    by_rank = collective.together(
        "checkpoint: looking for changes",
        lambda: [[t.was_removed_from, t.was_upserted or c.is_just_loaded()] for t, c in live],
    )
    edits = Edits([], [])
    for (table, contents), flags in zip(live, zip(*by_rank)):
        is_removed_from, is_written = map(any, zip(*flags))
        if is_removed_from:
            edits.removed.append(table.spec.name)
        if is_written:
            total = _fingerprint(contents, table.spec.dimension, shard_of(table)[1])
            edits.written.append(f"{table.spec.name}:{total:016x}")
    return edits


def forget(tables: Sequence[StaticEmbTable]) -> None:
    """For tables that now equal a checkpoint's."""
    for table in map(inner_of, tables):
        table.was_removed_from = table.was_upserted = False


def _fingerprint(contents: Contents, dim: int, shards: int) -> int:
    """A sum of the rows' hashes, so that neither their order nor the number of ranks matters."""
    factors = _mixed(np.arange(1, dim + 1, dtype=np.uint64)) | np.uint64(1)

    def own() -> int:
        total = 0
        with signals.deferred(), contents.snapshot() as snapshot:
            for chunk in snapshot.rows(_CHUNK_VALUES // dim):
                signals.safe_point()
                of_values = (chunk["values"].view(np.uint32) * factors).sum(axis=1)
                total += int(_mixed(_mixed(chunk["ids"].view(np.uint64)) + of_values).sum())
        return total % 2**64

    return sum(collective.together("checkpoint: hashing rows", own)[:shards]) % 2**64


def _mixed(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = (numbers + _ODD) * _ODD
        numbers ^= numbers >> np.uint64(32)
    return numbers
