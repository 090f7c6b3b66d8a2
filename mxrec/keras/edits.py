"""The changes that a program has made to a model before `fit`, which resuming would undo.

A job that writes its first rows or weights by hand does so again each time that it is restarted.
Resuming undoes nothing then, as the checkpoint has been trained from those very numbers. So a
checkpoint keeps their fingerprints, and only other numbers are a change. A removal always is.
"""

from __future__ import annotations

import weakref
from typing import Any, Collection, NamedTuple

import numpy as np

from mxrec.checkpoint.coordination import collective
from mxrec.compat.keras import versions
from mxrec.embedding.table.shards import initialized_contents, shard_of
from mxrec.format.contents import Contents
from mxrec.format.files import checksum
from mxrec.io import signals
from mxrec.keras.holder import holders_in
from mxrec.keras.proxy import proxy_of

_CHUNK_VALUES = 2**20
_ODD = np.uint64(0x9E3779B97F4A7C15)

# By `id`, the layers that have been given weights.
_assigned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Edits(NamedTuple):
    """What has been done to a model, each in words for a message.

    Attributes:
      removed: for each table that has had `remove` or `clear` on any rank.
      written: by fingerprint, for each table and layer that has been upserted, assigned or loaded.
    """

    removed: list[str]
    written: dict[str, str]

    def refuse_undoing(self, fingerprints: Collection[str], folder: str) -> None:
        """`fingerprints` are those that the checkpoint's training has started from."""
        unknown = [change for key, change in self.written.items() if key not in fingerprints]
        for change in self.removed + unknown:
            raise RuntimeError(
                f"{change}, and fit would undo that by restoring the checkpoint in {folder}; call "
                "the callback's restore(model) before making the change, or use a new folder to "
                "train the model as it is"
            )


def note_assignment(layer: Any) -> None:
    _assigned[id(layer)] = layer


def made_to(model: Any) -> Edits:
    """It is collective, and reads the rows of each table that has been written."""
    tables = sorted((holder.inner for holder in holders_in(model)), key=lambda t: t.spec.name)
    live = list(zip(tables, initialized_contents(tables, None)))
    by_rank = collective.together(
        "checkpoint: looking for changes",
        lambda: [[t.was_removed_from, t.was_upserted or c.is_just_loaded()] for t, c in live],
    )
    edits = Edits([], {})
    for (table, contents), flags in zip(live, zip(*by_rank)):
        is_removed_from, is_written = map(any, zip(*flags))
        if is_removed_from:
            edits.removed.append(f"{table.about}the program has removed rows")
        if is_written:
            total = _fingerprint(contents, table.spec.dimension, shard_of(table)[1])
            key = f"{table.spec.name}:{total:016x}"
            edits.written[key] = f"{table.about}the program has written rows"
    # Every rank starts from rank 0's weights.
    edits.written.update(collective.on_first("checkpoint: hashing weights", lambda: _dense(model)))
    return edits


def forget(model: Any) -> None:
    """For a model that now equals a checkpoint."""
    for holder in holders_in(model):
        holder.inner.was_removed_from = holder.inner.was_upserted = False
    for layer in versions.sublayers(model):
        _assigned.pop(id(layer), None)


def _dense(model: Any) -> dict[str, str]:
    """A layer's name is no part of its fingerprints, as Keras may give it another next time."""
    written = {}
    for layer in versions.sublayers(model):
        for weight in layer.weights if id(layer) in _assigned else ():
            array = None if proxy_of(weight) else np.asarray(weight.numpy())
            if array is not None and array.dtype != object:
                change = f'layer "{layer.name}": the program has set its weights'
                written[checksum(array.tobytes())] = change
    return written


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
