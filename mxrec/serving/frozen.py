"""A table that stands still, in stock ops: sorted ids, a binary search and a gather.

Both arrays are variables, so they go into the variables file and not the graph, which is capped at
2 GB. Unlike a hash table, they need no initializer and no second copy when the model is loaded.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.checkpoint import signals
from mxrec.distributed import world
from mxrec.lookup.reader import Read, clip_rows
from mxrec.runtime import checks, compat, tensors
from mxrec.specs.contents import Contents
from mxrec.table.shards import shard_of
from mxrec.table.table import InnerTable

_CHUNK_BYTES = 2**22
_RUN_BYTES = 2**28


def variable_names(table_name: str) -> tuple[str, str]:
    return f"mxrec_{table_name}/ids", f"mxrec_{table_name}/rows"


def is_export(prefix: str) -> bool:
    """Whether a checkpoint is the variables of an Estimator's export with tables."""
    names = (name for name, _ in tf.train.list_variables(prefix))
    return any(re.fullmatch(variable_names("[^/]+")[0], name) for name in names)


class FrozenTable:
    """The variables of one table, as `arrange` fills them.

    For a table of `n` rows, `ids` has the greatest int64 after its `n`, so that a search always
    ends on an entry; and `rows` has the default row and a row of zeros after its `n`.
    """

    def __init__(self, table: InnerTable, make: Callable[[tf.DType, list[Any], str], Any]) -> None:
        """`make(dtype, shape, name)` gives a variable, whose first axis has no fixed length."""
        self._max_norm = table.spec.max_norm
        of_ids, of_rows = variable_names(table.spec.name)
        self.ids = make(tf.int64, [None], of_ids)
        self.rows = make(tf.float32, [None, table.spec.dimension], of_rows)

    def read(self, read: Read) -> tf.Tensor:
        """The result of a read that is not training."""
        known = self.ids.read_value()
        size = tf.size(known) - 1
        places = tf.searchsorted(known, read.ids)
        places = compat.where(tf.equal(tf.gather(known, places), read.ids), places, size)
        if read.counts is not None:
            places = compat.where(read.counts > 0, places, size + 1)
        if read.padding_id is not None:
            places = compat.where(tf.equal(read.ids, read.padding_id), size + 1, places)
        rows = self.rows.sparse_read(places)
        if self._max_norm is not None:
            rows = clip_rows(rows, self._max_norm)
        if read.weights is not None:
            rows = rows * read.weights[:, None]
        if read.splits is None:
            return rows
        bags = tf.ragged.row_splits_to_segment_ids(read.splits)
        return tf.unsorted_segment_sum(rows, bags, tf.size(read.splits) - 1)


def fed_variable(
    dtype: tf.DType, shape: Any, name: str, use_resource: bool = True, **options: Any
) -> Any:
    """A variable of a session's graph, for `fill` to give its value."""
    value = tf.placeholder(dtype, shape, f"{name}_value")
    return tf.Variable(
        value, False, name=name, use_resource=use_resource, shape=value.shape, **options
    )


def fill(sess: tf.Session, values: Iterable[tuple[Any, np.ndarray]]) -> None:
    """Initializes fed variables. Small ones share a run, as each run prunes the whole graph."""
    initializers: list[tf.Operation] = []
    feeds, size = {}, 0
    for variable, value in values:
        initializers.append(variable.initializer)
        feeds[variable.initializer.inputs[1]] = value
        size += np.asarray(value).nbytes
        if size > _RUN_BYTES:
            sess.run(initializers, feeds)
            initializers, feeds, size = [], {}, 0
    sess.run(initializers, feeds)


def _chunk_rows(table: InnerTable) -> int:
    return _CHUNK_BYTES // (4 * table.spec.dimension + 8)


def write_shard(table: InnerTable, contents: Contents, folder: Path) -> None:
    """Leaves this rank's ids and rows in a folder, where `merge_shards` finds them."""
    contents.warn_if_never_filled("an export")
    shard, _ = shard_of(table)
    if shard != world.communicator().rank:  # A copy of rank 0's.
        return
    ids, rows = (folder / f"{shard}.{column}" for column in ("ids", "rows"))
    with contents.snapshot() as snapshot, ids.open("wb") as of_ids, rows.open("wb") as of_rows:
        for chunk in snapshot.rows(_chunk_rows(table)):
            signals.safe_point()
            of_ids.write(chunk["ids"].data)
            of_rows.write(chunk["values"].data)


def merge_shards(table: InnerTable, folder: Path) -> Sequence[np.ndarray]:
    """The values of a `FrozenTable`'s `ids` and `rows`."""
    dim, step = table.spec.dimension, _chunk_rows(table)
    shards = range(shard_of(table)[1])

    def chunks() -> Iterator[np.ndarray]:
        for shard in shards:
            with (folder / f"{shard}.rows").open("rb") as file:
                while file.peek(1):
                    yield np.frombuffer(file.read(4 * dim * step), np.float32).reshape(-1, dim)

    ids = np.concatenate([np.fromfile(str(folder / f"{shard}.ids"), np.int64) for shard in shards])
    return arrange(table, ids, chunks())


def arrange(
    table: InnerTable, ids: np.ndarray, chunks: Iterable[np.ndarray]
) -> Sequence[np.ndarray]:
    """The values of a `FrozenTable`'s `ids` and `rows`, given rows in the order of `ids`."""
    order = np.argsort(ids)
    places = np.empty_like(order)
    places[order] = np.arange(len(ids))
    rows = tensors.aligned((len(ids) + 2, table.spec.dimension), np.float32)
    rows[-2], rows[-1] = table.spec.default_value, 0.0
    for chunk in chunks:
        rows[places[: len(chunk)]] = chunk
        places = places[len(chunk) :]
    return np.append(ids[order], np.int64(checks.INT64_MAX)), rows
